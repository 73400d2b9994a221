// TensorRT plugins around the launcher, for TensorRT 10.3 to 11. Nothing here links against TensorRT.
// reid_fast/runtime/backends/tensorrt/swap.py puts their nodes into a graph, with inputs in the launcher's order.
#include <NvInferRuntime.h>

#include <cstring>
#include <new>

#include "launcher.h"

using namespace nvinfer1;

namespace {

enum Operation { kNca, kMda, kResizeConcat, kResizeAdd };
constexpr char const* kNames[] = {"ReidNca", "ReidMda", "ReidResizeConcat", "ReidResizeAdd"};
constexpr int kNcaClassToken = 3, kMdaFlags = 3;  // places among the inputs

int32_t side(PluginTensorDesc const& tensor, int axis) { return static_cast<int32_t>(tensor.dims.d[axis]); }

class Plugin : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  Plugin(Operation operation, int32_t channels) : operation_(operation), channels_(channels) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(operation_, channels_); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  char const* getPluginName() const noexcept override { return kNames[operation_]; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldsToSerialize() noexcept override { return &fields_; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs, int32_t) const noexcept override {
    outputs[0] = inputs[0];
    return 0;
  }

  int32_t getOutputShapes(DimsExprs const* inputs, int32_t, DimsExprs const*, int32_t, DimsExprs* outputs, int32_t,
                          IExprBuilder& builder) noexcept override {
    outputs[0] = inputs[operation_ == kNca ? kNcaClassToken : operation_ == kResizeConcat ? 1 : 0];
    if (operation_ == kResizeConcat) {
      outputs[0].d[3] = builder.operation(DimensionOperation::kSUM, *inputs[1].d[3], *builder.constant(channels_));
    }
    return 0;
  }

  bool supportsFormatCombination(int32_t place, DynamicPluginTensorDesc const* tensors, int32_t,
                                 int32_t) noexcept override {
    PluginTensorDesc const& tensor = tensors[place].desc;
    if (tensor.format != TensorFormat::kLINEAR) return false;
    if (operation_ == kMda && place == kMdaFlags) return tensor.type == DataType::kINT32;
    return (tensor.type == DataType::kFLOAT || tensor.type == DataType::kHALF) && tensor.type == tensors[0].desc.type;
  }

  int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t count, DynamicPluginTensorDesc const*,
                          int32_t) noexcept override {
    return accept(count);
  }
  int32_t onShapeChange(PluginTensorDesc const*, int32_t count, PluginTensorDesc const*, int32_t) noexcept override {
    return accept(count);
  }

  size_t getWorkspaceSize(DynamicPluginTensorDesc const* inputs, int32_t, DynamicPluginTensorDesc const*,
                          int32_t) const noexcept override {
    return operation_ == kNca ? reid_nca_workspace(inputs[0].max.d[0], inputs[0].max.d[1]) : 0;
  }

  int32_t enqueue(PluginTensorDesc const* shapes, PluginTensorDesc const*, void const* const* in, void* const* out,
                  void* workspace, cudaStream_t stream) noexcept override {
    ReidType const type = shapes[0].type == DataType::kHALF ? kReidFloat16 : kReidFloat32;
    int32_t const B = side(shapes[0], 0);
    if (operation_ == kNca) {
      return reid_nca(type, in[0], in[1], in[2], in[3], in[4], out[0], workspace, B, side(shapes[0], 1),
                      side(shapes[0], 2), stream);
    }
    if (operation_ == kMda) {
      auto const* flags = static_cast<int32_t const*>(in[kMdaFlags]);
      return reid_mda(type, in[0], in[1], in[2], flags, out[0], B, side(shapes[0], 1), stream);
    }
    ReidMap maps[3];
    for (int k = 0; k < inputs_; ++k) maps[k] = {in[k], side(shapes[k], 1), side(shapes[k], 2), side(shapes[k], 3)};
    if (operation_ == kResizeConcat) return reid_resize_concat(type, &maps[0], &maps[1], channels_, out[0], B, stream);
    return reid_resize_add(type, &maps[0], &maps[1], inputs_ == 3 ? &maps[2] : nullptr, out[0], B, stream);
  }

 private:
  // enqueue is not told how many inputs there are. TensorRT calls onShapeChange before it, on the same object.
  int32_t accept(int32_t count) {
    constexpr int32_t kFewest[] = {5, 4, 2, 2}, kMost[] = {5, 4, 2, 3};
    if (count < kFewest[operation_] || count > kMost[operation_]) return -1;
    inputs_ = count;
    return 0;
  }

  Operation operation_;
  int32_t channels_;
  int32_t inputs_ = 2;
  PluginField field_{"channels", &channels_, PluginFieldType::kINT32, 1};
  PluginFieldCollection fields_{1, &field_};
};

class Creator : public IPluginCreatorV3One {
 public:
  explicit Creator(Operation operation) : operation_(operation), fields_{operation == kResizeConcat, &field_} {}

  char const* getPluginName() const noexcept override { return kNames[operation_]; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldNames() noexcept override { return &fields_; }

  IPluginV3* createPlugin(char const*, PluginFieldCollection const* given, TensorRTPhase) noexcept override {
    int32_t channels = 0;  // little-endian, so this also reads the parser's 64-bit integers
    for (int32_t k = 0; given && k < given->nbFields; ++k) {
      PluginField const& field = given->fields[k];
      if (field.data && !std::strcmp(field.name, "channels")) std::memcpy(&channels, field.data, sizeof channels);
    }
    if (operation_ == kResizeConcat && channels < 1) return nullptr;
    return new (std::nothrow) Plugin(operation_, channels);
  }

 private:
  Operation operation_;
  PluginField field_{"channels", nullptr, PluginFieldType::kINT32, 1};
  PluginFieldCollection fields_;
};

}  // namespace

// The two entry points that IPluginRegistry::loadLibrary looks for.
REID_API void setLoggerFinder(ILoggerFinder*) {}

REID_API IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static Creator nca{kNca}, mda{kMda}, concat{kResizeConcat}, add{kResizeAdd};
  static IPluginCreatorInterface* const creators[] = {&nca, &mda, &concat, &add};
  count = 4;
  return creators;
}
