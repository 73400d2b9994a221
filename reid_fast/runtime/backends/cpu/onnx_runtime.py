"""The `cpu` back end on ONNX Runtime, in fp32 or int8."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import onnxruntime

from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.core.types import Codes, Pixels, Vectors
from reid_fast.formats.bundle import IMAGES, MODALITY, Bundle, Graph
from reid_fast.runtime.backends.cpu import processor
from reid_fast.runtime.engine import Runner

if TYPE_CHECKING:
    import onnx


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtimes' exceptions share no base, and only their text tells the cause
        if "bad_alloc" in str(error) or "Failed to allocate" in str(error):
            raise ReidError(OUT_OF_MEMORY) from error
        raise


def open_session(model: str | bytes, optimize: bool = True) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not processor.has_vnni():  # int8 sums would saturate; with VNNI this setting only halves the speed
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = processor.allowed_cores() or 0  # its default ignores taskset and cpusets
    if not optimize:  # run the nodes as they are written, and in that order
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with memory_errors():
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class CpuRunner(Runner):
    def __init__(self, model: "str | onnx.ModelProto", optimize: bool = True) -> None:
        self._session = open_session(model if isinstance(model, str) else model.SerializeToString(), optimize)
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]

    @classmethod
    def open(cls, bundle: Bundle, graph: Graph) -> "CpuRunner":
        path = str(bundle.file(graph.cpu_file))
        if bundle.manifest.precision != "fp16":
            return cls(path)
        import onnx  # only here: importing it takes longer than opening a small bundle

        from reid_fast.runtime.widen import widen

        return cls(widen(onnx.load(path)))

    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        return self.outputs(pixels, codes)[0]

    def outputs(self, pixels: Pixels, codes: Codes, **others: Any) -> list[Any]:
        """A graph for one modality takes no codes."""
        given = {IMAGES: pixels, MODALITY: codes, **others}
        with memory_errors():
            return self._session.run(None, {name: given[name] for name in self._inputs})
