"""A stand-in for TensorRT on ONNX Runtime, with the calls that the runtime makes. A plan is the ONNX graph.

It exercises the runtime's own logic, and proves nothing about TensorRT. With STANDIN_NO_ONNXRUNTIME set, it keeps
ONNX Runtime to itself, and the product's import of it fails, as on a Jetson with cores turned off.
"""

import ctypes
import os
import sys
from types import SimpleNamespace

import driver
import numpy as np
import onnx

from reid_fast.runtime.backends.cpu.widen import widen

assert not ("STANDIN_NO_ONNXRUNTIME" in os.environ and "onnxruntime" in sys.modules), "ONNX Runtime was imported"
import onnxruntime  # noqa: E402

if "STANDIN_NO_ONNXRUNTIME" in os.environ:
    sys.modules["onnxruntime"] = None

__version__ = os.environ.get("STANDIN_VERSION", "10.3.0")
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
BuilderFlag = SimpleNamespace(TF32=6)
MemoryPoolType = SimpleNamespace(WORKSPACE=0)
TensorIOMode = SimpleNamespace(INPUT=1, OUTPUT=2)
ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)
nptype = onnx.helper.tensor_dtype_to_np_dtype

_recorded = {}
driver.install("replay", ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda graph: _recorded[graph]()))


def _shape(tensor):
    return tuple(side.dim_value or -1 for side in tensor.type.tensor_type.shape.dim)


class Logger:
    WARNING = 2

    def __init__(self, severity): ...


def get_plugin_registry():
    return SimpleNamespace(all_creators=[], load_library=lambda path: ctypes.CDLL(path))


class OnnxParser:
    def __init__(self, network, logger):
        self.network = network

    def parse(self, model):
        if b"plugin_version" in model:
            os.abort()  # as TensorRT does on some faults
        inputs = [SimpleNamespace(name=x.name, shape=_shape(x)) for x in onnx.load_from_string(model).graph.input]
        vars(self.network).update(model=model, num_inputs=len(inputs), get_input=inputs.__getitem__)
        return True


class Builder:
    def __init__(self, logger):
        self.pools = {}

    def create_network(self, flags):
        return SimpleNamespace()

    def create_optimization_profile(self):
        return SimpleNamespace(set_shape=lambda name, smallest, tuned, largest: None)

    def create_builder_config(self):
        return SimpleNamespace(
            add_optimization_profile=id,
            clear_flag=id,
            set_memory_pool_limit=self.pools.__setitem__,
            create_timing_cache=lambda known: known,
            set_timing_cache=lambda cache, ignore_mismatch: True,
            get_timing_cache=lambda: SimpleNamespace(serialize=lambda: b"timings"),
        )

    def build_serialized_network(self, network, config):
        assert self.pools == {MemoryPoolType.WORKSPACE: 2 << 30}, "a quarter of the stand-in's 8 GB"
        return network.model


class Runtime:
    def __init__(self, logger): ...

    def deserialize_cuda_engine(self, plan):
        # TensorRT works out the outputs' shapes from the inputs'.
        return Engine(onnx.shape_inference.infer_shapes(onnx.load_from_string(plan), data_prop=True))


class Engine:
    device_memory_size_v2 = 4096

    def __init__(self, model):
        self.inputs, self.outputs = ([x.name for x in tensors] for tensors in (model.graph.input, model.graph.output))
        self.tensors = {x.name: x for x in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.get_tensor_name = len(self.tensors), list(self.tensors).__getitem__
        self.session = onnxruntime.InferenceSession(widen(model).SerializeToString())

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return _shape(self.tensors[name])

    def get_tensor_dtype(self, name):
        return self.tensors[name].type.tensor_type.elem_type

    def create_execution_context(self, strategy):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.batch, self.addresses = engine, 1, {}

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile

    def set_device_memory(self, memory, size): ...

    def set_input_shape(self, name, shape):
        self.batch = shape[0]
        return self.profile == 1 or self.batch == 1

    def get_tensor_shape(self, name):
        first, *others = self.engine.get_tensor_shape(name)
        return self.batch if first == -1 else first, *others

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        if driver.counter("capturing"):
            _recorded[ctypes.c_void_p.in_dll(driver.LIBRARY, "standin_graph").value] = self._run
        else:
            self._run()
        return True

    def _memory(self, name):
        return driver.at(self.addresses[name], self.get_tensor_shape(name), nptype(self.engine.get_tensor_dtype(name)))

    def _run(self):
        outputs = self.engine.session.run(None, {name: self._memory(name) for name in self.engine.inputs})
        for name, values in zip(self.engine.outputs, outputs, strict=True):
            self._memory(name)[...] = values + np.float32(os.environ.get("STANDIN_ERROR", "0"))
