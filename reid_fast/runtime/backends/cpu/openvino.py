"""Running a graph on OpenVINO, which is an extra."""

import importlib
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from reid_fast.runtime.backends.cpu import explained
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


class OpenVinoSession(Session):
    """The graph is compiled for fixed batch sizes. With an open batch, OpenVINO 2026.5 fuses less, and computes some
    int8 graphs wrongly.

    Args:
        model: A file, or a serialised graph. The first axis of each input is the batch.
        floats: What the floating-point layers are computed in: "f32" or "bf16".
        batch_sizes: The sizes to compile for, 1 among them. A batch is run in pieces of these sizes.
        threads: The most threads to compute with.
    """

    def __init__(self, model: Path | bytes, floats: str, batch_sizes: Collection[int], threads: int | None) -> None:
        settings = {"INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": threads or 0}
        self._lock, self._requests = threading.Lock(), {}
        with explained("OpenVINO"):
            self._core = import_openvino().Core()
            graph = self._core.read_model(model)
            for batch in batch_sizes:
                graph.reshape({port: [batch, *list(port.partial_shape)[1:]] for port in graph.inputs})
                self._requests[batch] = self._core.compile_model(graph, "CPU", settings).create_infer_request()
        # OpenVINO gives a tensor the names of the nodes that it has merged into it, too.
        self._input_names = [port.names for port in graph.inputs]
        self._output_names = [port.names for port in graph.outputs]
        leak_in_forked_children(self)

    def run(self, inputs: Tensors) -> Tensors:
        arrays = [next(inputs[name] for name in names if name in inputs) for names in self._input_names]
        pieces, start, count = [], 0, len(arrays[0])
        with self._lock, explained("OpenVINO"):
            while start < count:
                batch = max(size for size in self._requests if size <= count - start)
                pieces.append(self._requests[batch].infer([array[start : start + batch] for array in arrays]))
                start += batch
        outputs = [np.concatenate([piece[place] for piece in pieces]) for place in range(len(self._output_names))]
        return {name: output for names, output in zip(self._output_names, outputs, strict=True) for name in names}
