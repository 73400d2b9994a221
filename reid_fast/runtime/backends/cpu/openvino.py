"""The `cpu` back end on OpenVINO, where that extra is installed and has proved faster."""

import importlib
import sys
import threading
from typing import Any

import numpy as np

from reid_fast.core.types import Codes, Pixels, Vectors
from reid_fast.formats.bundle import IMAGES, MODALITY, Bundle, Graph
from reid_fast.runtime.backends.cpu.onnx_runtime import memory_errors
from reid_fast.runtime.engine import Runner

_CONVERTER = "openvino.tools.ovc"
_BATCH = 8


def import_openvino() -> Any:
    """Without its model converter, which reports to Intel as it is imported, and which openvino can do without."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]


class OpenVinoRunner(Runner):
    """`floats` is what the floating-point layers are computed in: "f32" or "bf16".

    The graph is compiled for two fixed batch sizes. With an open batch, OpenVINO 2026.5 fuses less, and computes
    some int8 graphs wrongly.
    """

    def __init__(self, bundle: Bundle, graph: Graph, floats: str) -> None:
        settings = {"INFERENCE_PRECISION_HINT": floats}
        core, self._lock, self._requests = import_openvino().Core(), threading.Lock(), {}
        self._batch = min(_BATCH, bundle.manifest.max_batch)
        with memory_errors():
            model = core.read_model(bundle.file(graph.cpu_file))
            self._inputs = [name for tensor in model.inputs for name in (IMAGES, MODALITY) if name in tensor.names]
            for batch in {1, self._batch}:
                shapes = {IMAGES: (batch, *bundle.manifest.model.size, 3), MODALITY: (batch,)}
                model.reshape({name: shapes[name] for name in self._inputs})
                self._requests[batch] = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        given, parts, start = {IMAGES: pixels, MODALITY: codes}, [], 0
        with self._lock, memory_errors():
            while start < len(pixels):
                batch = self._batch if len(pixels) - start >= self._batch else 1
                parts.append(
                    self._requests[batch].infer([given[name][start : start + batch] for name in self._inputs])[0]
                )
                start += batch
        return np.concatenate(parts)
