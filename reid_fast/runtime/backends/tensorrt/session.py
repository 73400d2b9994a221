"""Running a TensorRT engine: a bundle's graph at any batch size, or somebody else's graph of fixed shapes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt

from reid_fast.core.cuda import CAPTURING
from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.runtime.backends.tensorrt.builder import BATCHED, OPEN_AXIS, SINGLE
from reid_fast.runtime.backends.tensorrt.cache import PLAN
from reid_fast.runtime.backends.tensorrt.device import Buffer, Device, open_device
from reid_fast.runtime.backends.tensorrt.plugins import load_plugins_in
from reid_fast.runtime.engine import Session, Tensors, padded_size, padded_sizes
from reid_fast.runtime.fork import finalize_in_this_process, leak_in_forked_children
from reid_fast.runtime.uploads import DeviceInput

LOGGER = tensorrt.Logger(tensorrt.Logger.WARNING)  # TensorRT keeps the first logger for the whole process


def _release(device: Device, objects: list[Any]) -> None:
    """Contexts go before their engine, and the engine before its runtime."""
    with device.active():
        while objects:
            objects.pop()
    device.close()


class TensorRTSession(Session):
    """Everything is made as it opens, so that no later call is slow. Each batch size gets an execution context, as a
    recorded CUDA graph needs one that never changes, and all of them share the buffers and one scratch memory.
    Calls from several threads take turns.

    Args:
        folder: Holds the plan, and any plugin library.
        max_batch: The largest batch that the plan was built for.
        remedy: What the user should do if TensorRT fails.
    """

    def __init__(self, folder: Path, max_batch: int, remedy: str) -> None:
        self.device, self._lock = open_device(), threading.Lock()
        self._max_batch, self._remedy = max_batch, remedy
        self._objects: list[Any] = []  # the runtime, the engine, then the contexts
        self._enqueue: dict[int, Callable[[], None]] = {}  # by batch size
        self._release = finalize_in_this_process(self, partial(_release, self.device, self._objects))
        leak_in_forked_children(self)
        load_plugins_in(folder, tensorrt)
        with self.device.active():
            self._open((folder / PLAN).read_bytes())

    def _open(self, plan: bytes) -> None:
        runtime = tensorrt.Runtime(LOGGER)
        engine = runtime.deserialize_cuda_engine(plan)
        self._objects += [runtime, engine]
        self._require(engine is not None, "load")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == tensorrt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._has_open_batch = engine.get_tensor_shape(self._inputs[0])[0] == OPEN_AXIS

        scratch_size = engine.device_memory_size_v2
        scratch = self.device.allocate(max(scratch_size, 1))
        contexts = {size: self._context(engine, size, scratch, scratch_size) for size in padded_sizes(self._max_batch)}
        shapes = {name: tuple(contexts[self._max_batch].get_tensor_shape(name)) for name in names}
        if any(OPEN_AXIS in shape for shape in shapes.values()):
            raise ReidError("The network's outputs vary in size. Export it without its suppression (NMS) step.")
        self.buffers = {
            name: Buffer(self.device, shape, tensorrt.nptype(engine.get_tensor_dtype(name)))
            for name, shape in shapes.items()
        }
        for name in self._inputs:  # a batch's padding is read too
            self.buffers[name].send(np.zeros_like(self.buffers[name].host))
        for size, context in contexts.items():
            self._enqueue[size] = self._bind(context)

    def _context(self, engine: Any, batch: int, scratch: int, scratch_size: int) -> Any:
        context = engine.create_execution_context(tensorrt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise ReidError(OUT_OF_MEMORY)
        self._objects.append(context)
        if self._has_open_batch:
            context.set_optimization_profile_async(SINGLE if batch == 1 else BATCHED, self.device.stream)
            for name in self._inputs:
                self._require(context.set_input_shape(name, (batch, *tuple(engine.get_tensor_shape(name))[1:])), "run")
        context.set_device_memory(scratch, scratch_size)
        return context

    def _bind(self, context: Any) -> Callable[[], None]:
        """A call that enqueues one run of this context on the buffers."""
        for name, buffer in self.buffers.items():
            self._require(context.set_tensor_address(name, buffer.address), "run")
        stream, failure = self.device.stream, self._failure("run")

        def enqueue() -> None:
            if not context.execute_async_v3(stream):
                raise ReidError(failure)

        enqueue()  # TensorRT finishes its set-up on the first call, which must not be recorded
        self.device.wait()
        if not self._has_open_batch:  # somebody else's graph may wait for the host, as NMS does, and cannot be recorded
            return enqueue
        with CAPTURING:
            return self.device.record(enqueue)

    def _failure(self, action: str) -> str:
        return f"TensorRT could not {action} the engine; its log above has the cause. {self._remedy}"

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise ReidError(self._failure(action))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """This thread's turn with the device and the buffers."""
        with self._lock:
            if not self._release.alive:
                raise ReidError("The model was closed while this call waited. Close it after the last call returns.")
            with self.device.active():
                yield

    def run(self, inputs: Tensors) -> Tensors:
        with self.turn():
            for name in self._inputs:
                values = inputs[name]
                if isinstance(values, DeviceInput):
                    values.write_to(self.buffers[name].address)
                else:
                    self.buffers[name].send(values)
            return self.run_on_buffers(len(inputs[self._inputs[0]]) if self._has_open_batch else 1)

    def run_on_buffers(self, count: int) -> Tensors:
        """Within a turn: the outputs for the first `count` rows of the input buffers."""
        self._enqueue[padded_size(count, self._max_batch)]()
        rows = slice(count if self._has_open_batch else None)
        return {name: self.buffers[name].receive(rows) for name in self._outputs}

    def close(self) -> None:
        with self._lock:
            self._enqueue.clear()
            self._release()
