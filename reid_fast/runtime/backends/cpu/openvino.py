"""Running a graph on OpenVINO, which is an extra."""

import functools
import importlib
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reid_fast.runtime.backends.cpu import explained, processor
from reid_fast.runtime.backends.cpu.bf16 import reduce_bf16_error
from reid_fast.runtime.backends.cpu.compiled_models import cached_model
from reid_fast.runtime.engine import Session, Tensors
from reid_fast.runtime.fork import leak_in_forked_children

_CONVERTER = "openvino.tools.ovc"


def import_openvino() -> Any:
    """Without its model converter, which reports to Intel as it is imported, and which openvino can do without."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]


def _new_core() -> Any:
    """An OpenVINO core whose CPU plugin has been loaded, by a thread that has since ended.

    The plugin gives the thread that loads it a stack for signal handlers, and frees that stack with the core. Unless
    cores end in that thread and in reverse order, the thread keeps a freed stack, and Ctrl-C then crashes the process.
    """
    core = import_openvino().Core()
    loader = threading.Thread(target=core.get_versions, args=["CPU"])
    loader.start()
    loader.join()
    return core


class _Request:
    """A compiled model with its inputs and outputs as arrays. Filling those is cheaper than passing new ones."""

    def __init__(self, model: Any) -> None:
        self._request = model.create_infer_request()
        self._inputs = [tensor.data for tensor in self._request.input_tensors]

    def run(self, arrays: list[NDArray[Any]], rows: slice) -> list[NDArray[Any]]:
        for own, array in zip(self._inputs, arrays, strict=True):
            own[...] = array[rows]
        return list(self._request.infer().values())


class OpenVinoSession(Session):
    """The graph is compiled for fixed batch sizes. With an open batch, OpenVINO 2026.5 fuses less, and computes some
    int8 graphs wrongly.

    Args:
        model: A file, or a serialised graph. The first axis of each input is the batch.
        floats: What the floating-point layers are computed in: "f32" or "bf16".
        batch_sizes: The sizes to compile for, 1 among them. A batch is run in pieces of these sizes.
        threads: The most threads to compute with.
        graph_hash: That of `model`. With it, what is compiled is kept in the cache.
        rewrite_for_bf16: Whether to pass a bundle's graph through `reduce_bf16_error`.
    """

    def __init__(
        self,
        model: Path | bytes,
        floats: str,
        batch_sizes: Collection[int],
        threads: int | None,
        graph_hash: str | None = None,
        rewrite_for_bf16: bool = False,
    ) -> None:
        settings = {
            "INFERENCE_PRECISION_HINT": floats,
            "INFERENCE_NUM_THREADS": threads or 0,
            "ENABLE_CPU_PINNING": False,  # or a detector and a model with one thread each would share the first core
        }
        self._lock, self._requests = threading.Lock(), {}

        @functools.cache
        def graph() -> Any:
            read = self._core.read_model(model)
            if rewrite_for_bf16:
                reduce_bf16_error(read, import_openvino().opset13)
            return read

        def compile_for(batch: int) -> Any:
            graph().reshape({port: [batch, *list(port.partial_shape)[1:]] for port in graph().inputs})
            return self._core.compile_model(graph(), "CPU", settings)

        with explained("OpenVINO"):
            self._core = _new_core()
            machine = import_openvino().get_version(), processor.description(), processor.allowed_cores()
            for batch in sorted(batch_sizes, reverse=True):
                if graph_hash:
                    conditions = graph_hash, rewrite_for_bf16, batch, machine
                    compiled = cached_model(self._core, settings, conditions, functools.partial(compile_for, batch))
                else:
                    compiled = compile_for(batch)
                self._requests[batch] = _Request(compiled)
        graph.cache_clear()
        # OpenVINO gives a tensor the names of the nodes that it has merged into it, too.
        self._input_names = [port.names for port in compiled.inputs]
        self._output_names = [port.names for port in compiled.outputs]
        leak_in_forked_children(self)

    def run(self, inputs: Tensors) -> Tensors:
        arrays = [next(inputs[name] for name in names if name in inputs) for names in self._input_names]
        pieces, start, count = [], 0, len(arrays[0])
        with self._lock, explained("OpenVINO"):
            for batch, request in self._requests.items():  # the largest first
                while start + batch <= count:
                    pieces.append(request.run(arrays, slice(start, start + batch)))
                    start += batch
        outputs = pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True))
        return {name: output for names, output in zip(self._output_names, outputs, strict=True) for name in names}
