"""A stand-in for TensorRT on ONNX Runtime, with the calls that the runtime makes. A plan is the ONNX graph.

It exercises the runtime's own logic, and proves nothing about TensorRT.
"""

import ctypes
import os
from types import SimpleNamespace

import driver
import numpy as np
import onnx

from reid_fast.runtime.backends.cpu.onnx_runtime import open_session
from reid_fast.runtime.widen import widen

__version__ = os.environ.get("STANDIN_VERSION", "10.3.0")
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
BuilderFlag = SimpleNamespace(TF32=6)
ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)

_TYPES = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(float)": np.float32}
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
        names, session = (
            [x.name for x in (*model.graph.input, *model.graph.output)],
            open_session(model.SerializeToString()),
        )
        return SimpleNamespace(
            num_io_tensors=len(names),
            get_tensor_name=names.__getitem__,
            get_tensor_shape={x.name: x.shape for x in (*session.get_inputs(), *session.get_outputs())}.get,
            device_memory_size_v2=4096,
            create_execution_context=lambda strategy=None: Context(session),
        )


class Context:
    def __init__(self, session):
        self.session, self.shapes, self.addresses = session, {}, {}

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
        inputs = {
            x.name: driver.at(self.addresses[x.name], self.shapes.get(x.name, x.shape), _TYPES[x.type])
            for x in self.session.get_inputs()
        }
        error = float(os.environ.get("STANDIN_ERROR", "0"))
        for tensor, values in zip(self.session.get_outputs(), self.session.run(None, inputs), strict=True):
            driver.at(self.addresses[tensor.name], values.shape, np.float32)[...] = values + error
