"""A stand-in for TensorRT on ONNX Runtime, with the calls that the runtime makes. A plan is the ONNX graph.

It exercises the runtime's own logic, and proves nothing about TensorRT.
"""

import ctypes
import os
from types import SimpleNamespace

import driver
import numpy as np
import onnx

from reid_fast.runtime.cpu import CpuRunner, widen

__version__ = os.environ.get("STANDIN_VERSION", "10.3.0")
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
BuilderFlag = SimpleNamespace(TF32=6)
ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)

_recorded = {}
driver.install("replay", ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda graph: _recorded[graph]()))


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
        inputs = [
            SimpleNamespace(name=x.name, shape=[d.dim_value for d in x.type.tensor_type.shape.dim])
            for x in onnx.load_from_string(model).graph.input
        ]
        vars(self.network).update(model=model, num_inputs=len(inputs), get_input=inputs.__getitem__)
        return True


class Builder:
    def __init__(self, logger): ...

    def create_network(self, flags):
        return SimpleNamespace()

    def create_optimization_profile(self):
        return SimpleNamespace(set_shape=lambda name, smallest, tuned, largest: None)

    def create_builder_config(self):
        return SimpleNamespace(
            add_optimization_profile=id,
            clear_flag=id,
            create_timing_cache=lambda known: known,
            set_timing_cache=lambda cache, ignore_mismatch: True,
            get_timing_cache=lambda: SimpleNamespace(serialize=lambda: b"timings"),
        )

    def build_serialized_network(self, network, config):
        return network.model


class Runtime:
    def __init__(self, logger): ...

    def deserialize_cuda_engine(self, plan):
        model = widen(onnx.load_from_string(plan))
        names, runner = [x.name for x in (*model.graph.input, *model.graph.output)], CpuRunner(model)
        return SimpleNamespace(
            num_io_tensors=len(names),
            get_tensor_name=names.__getitem__,
            device_memory_size_v2=4096,
            create_execution_context=lambda strategy: Context(runner),
        )


class Context:
    def __init__(self, runner):
        self.runner, self.shapes, self.addresses = runner, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile

    def set_device_memory(self, memory, size): ...

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return self.profile == 1 or shape[0] == 1

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        if driver.counter("capturing"):
            _recorded[ctypes.c_void_p.in_dll(driver.LIBRARY, "standin_graph").value] = self._run
        else:
            self._run()
        return True

    def _run(self):
        images = driver.at(self.addresses["images"], self.shapes["images"], np.uint8)
        codes = (
            driver.at(self.addresses["modality"], self.shapes["modality"], np.int32)
            if "modality" in self.shapes
            else None
        )
        vectors = self.runner.run(images, codes) + float(os.environ.get("STANDIN_ERROR", "0"))
        driver.at(self.addresses["embeddings"], vectors.shape, np.float32)[...] = vectors
