#include "launcher.h"

#include <dlfcn.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>

namespace {

struct Image {
  char const* name;
  char const* entry;
  int arch;
  bool is_ptx;
  unsigned threads, shared;
  int rows, columns;  // the tile that one program covers
  char const* data;
};

#include "images.inc"

// The argument lists below are those of reid_fast/kernels/aot.py: each variant's `arguments`.
static_assert(kImageAbi == 1, "These kernels come from another version of reid-fast. Build the bundle again.");

// From cuda.h.
constexpr int kNotInitialized = 3, kNoBinaryForGpu = 209;
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;

template <typename... Arguments>
struct DriverCall {
  int (*function)(Arguments...);

  explicit DriverCall(char const* name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    function = library ? reinterpret_cast<decltype(function)>(dlsym(library, name)) : nullptr;
  }
  int operator()(Arguments... arguments) const { return function ? function(arguments...) : kNotInitialized; }
};

struct Kernel {
  Image const* image;
  void* function;
};

constexpr int kAlignment = 16;  // of a pointer in bytes, and of a count of channels

// Whether the kernels with wide loads can take these tensors. Every stride is a multiple of a count of channels.
bool are_aligned(std::initializer_list<void const*> pointers, std::initializer_list<int32_t> channels) {
  auto const pointer_is = [](void const* pointer) { return reinterpret_cast<uintptr_t>(pointer) % kAlignment == 0; };
  auto const count_is = [](int32_t count) { return count % kAlignment == 0; };
  return std::all_of(pointers.begin(), pointers.end(), pointer_is) &&
         std::all_of(channels.begin(), channels.end(), count_is);
}

bool has_image(std::string const& name) {
  return std::any_of(std::begin(kImages), std::end(kImages), [&](Image const& image) { return image.name == name; });
}

// Loads a kernel once per context: the cubin for this very chip, or else PTX, which the driver compiles.
int find(std::string name, ReidType type, bool aligned, Kernel& kernel) {
  static DriverCall<void*, unsigned long long*> const context_id{"cuCtxGetId"};
  static DriverCall<int*> const get_device{"cuCtxGetDevice"};
  static DriverCall<int*, int, int> const get_attribute{"cuDeviceGetAttribute"};
  static DriverCall<void**, void const*> const load_module{"cuModuleLoadData"};
  static DriverCall<void**, void*, char const*> const get_function{"cuModuleGetFunction"};
  static std::mutex mutex;
  static std::map<std::pair<unsigned long long, std::string>, Kernel> loaded;

  name += type == kReidFloat16 ? "_fp16" : "_fp32";
  if (aligned && has_image(name + "_aligned")) name += "_aligned";
  unsigned long long context = 0;
  if (int error = context_id(nullptr, &context)) return error;
  std::lock_guard<std::mutex> const lock(mutex);
  if (auto known = loaded.find({context, name}); known != loaded.end()) {
    kernel = known->second;
    return 0;
  }

  int device = 0, major = 0, minor = 0;
  if (int error = get_device(&device)) return error;
  if (int error = get_attribute(&major, kCapabilityMajor, device)) return error;
  if (int error = get_attribute(&minor, kCapabilityMinor, device)) return error;
  int const arch = 10 * major + minor;
  int error = kNoBinaryForGpu;
  for (bool ptx : {false, true}) {
    for (Image const& image : kImages) {
      if (image.name != name || image.is_ptx != ptx || (ptx ? image.arch > arch : image.arch != arch)) continue;
      void* module = nullptr;
      if ((error = load_module(&module, image.data))) continue;
      if ((error = get_function(&kernel.function, module, image.entry))) return error;
      kernel.image = &image;
      loaded[{context, name}] = kernel;
      return 0;
    }
  }
  return error;
}

template <typename... Arguments>
int launch(Kernel const& kernel, int x, int y, void* stream, Arguments... arguments) {
  static_assert(((std::is_pointer_v<Arguments> || std::is_same_v<Arguments, int32_t>) && ...));
  static DriverCall<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                    void**> const launch_kernel{"cuLaunchKernel"};
  if (x == 0) return 0;
  void* scratch = nullptr;  // Triton appends two pointers, which these kernels do not use
  void* parameters[] = {&arguments..., &scratch, &scratch};
  return launch_kernel(kernel.function, x, y, 1, kernel.image->threads, 1, 1, kernel.image->shared, stream,
                       parameters, nullptr);
}

int blocks(int size, int tile) { return (size + tile - 1) / tile; }

int32_t row_stride(ReidMap const& map) { return map.width * map.channels; }
int32_t image_stride(ReidMap const& map) { return map.height * row_stride(map); }

}  // namespace

size_t reid_nca_workspace(int32_t B, int32_t N) { return 2 * sizeof(float) * B * N; }

int reid_nca(ReidType type, void const* u, void const* v, void const* t, void const* c, void const* q, void* out,
             void* workspace, int32_t B, int32_t N, int32_t D, void* stream) {
  float* theta = static_cast<float*>(workspace);
  float* alpha = theta + B * N;
  bool const aligned = are_aligned({u, v, t, c, q, out}, {D});
  Kernel score, gather;
  if (int error = find("nca_theta", type, aligned, score)) return error;
  if (int error = find("nca_gather", type, aligned, gather)) return error;
  if (int error = launch(score, B * N, 1, stream, u, v, q, theta, N, D, N * D, D, N * D, D)) return error;
  return launch(gather, B, blocks(D, gather.image->columns), stream, theta, t, c, out, alpha, N, D, N * D, D, D);
}

int reid_mda(ReidType type, void const* c, void const* s, void const* theta, int32_t const* infrared, void* out,
             int32_t B, int32_t D, void* stream) {
  Kernel kernel;
  if (int error = find("mda", type, are_aligned({c, s, out}, {D}), kernel)) return error;
  return launch(kernel, B, blocks(D, kernel.image->columns), stream, c, s, theta, infrared, out, D, D, D, 2);
}

int reid_resize_concat(ReidType type, ReidMap const* a, ReidMap const* b, int32_t channels, void* out, int32_t B,
                       void* stream) {
  Kernel kernel;
  bool const aligned = are_aligned({a->data, b->data, out}, {channels, a->channels, b->channels});
  if (int error = find("resize_concat", type, aligned, kernel)) return error;
  return launch(kernel, B * blocks(b->height * b->width, kernel.image->rows),
                blocks(std::max(channels, b->channels), kernel.image->columns), stream,
                a->data, b->data, out, channels, b->height, b->width,
                a->channels, a->height, a->width, image_stride(*a), row_stride(*a), a->channels,
                b->channels, image_stride(*b), row_stride(*b), b->channels);
}

int reid_resize_add(ReidType type, ReidMap const* x, ReidMap const* a, ReidMap const* b, void* out, int32_t B,
                    void* stream) {
  Kernel kernel;
  char const* const name = b ? "resize_add2" : "resize_add1";
  if (!b) b = a;
  bool const aligned = are_aligned({x->data, a->data, b->data, out}, {x->channels, a->channels, b->channels});
  if (int error = find(name, type, aligned, kernel)) return error;
  return launch(kernel, B * blocks(x->height * x->width, kernel.image->rows),
                blocks(x->channels, kernel.image->columns), stream, x->data, a->data, b->data, out,
                x->channels, x->height, x->width, image_stride(*x), row_stride(*x), x->channels,
                a->channels, a->height, a->width, image_stride(*a), row_stride(*a), a->channels,
                b->channels, b->height, b->width, image_stride(*b), row_stride(*b), b->channels);
}
