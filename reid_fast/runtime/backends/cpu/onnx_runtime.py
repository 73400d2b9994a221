"""Running a graph on ONNX Runtime. This is the only module that imports it, and only once that is known to be safe."""

import functools
import os
from typing import TYPE_CHECKING, Any

from reid_fast.core.errors import ReidError
from reid_fast.runtime.backends.cpu import explained, processor
from reid_fast.runtime.backends.cpu.offline_cores import make_onnx_runtime_safe
from reid_fast.runtime.engine import Session, Tensors
from reid_fast.runtime.fork import leak_in_forked_children

if TYPE_CHECKING:
    import onnx

# ONNX Runtime reads this as it starts. Otherwise it keeps a device identifier, and runs a thread that reports to
# Microsoft, for which a forked child would also wait for ever as it exits.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@functools.cache
def why_unusable() -> str | None:
    """None if it can be imported here."""
    if make_onnx_runtime_safe():
        return None
    return (
        "this version of ONNX Runtime crashes while the power mode keeps some cores turned off. Use the tensorrt back "
        "end, run `pip install openvino`, or choose a power mode with every core on (sudo nvpmodel)."
    )


def open_session(model: str | bytes, optimize: bool = True, threads: int | None = None) -> Any:
    """ONNX Runtime's own session, for a file's path or a serialised graph."""
    if reason := why_unusable():
        raise ReidError(f"The CPU cannot run this network: {reason}")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the host program has started it already
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not processor.has_vnni():  # int8 sums would saturate; with VNNI this setting only halves the speed
        options.add_session_config_entry("session.x64quantprecision", "1")
    # Its own default, which is 0, ignores taskset and cpusets.
    options.intra_op_num_threads = threads or processor.allowed_cores() or 0
    # Its threads would go on spinning after a call, and take the cores from the next network or the host program.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:  # run the nodes as they are written, and in that order
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with explained("ONNX Runtime"):
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxRuntimeSession(Session):
    def __init__(self, model: "str | onnx.ModelProto", optimize: bool = True, threads: int | None = None) -> None:
        self._session = open_session(model if isinstance(model, str) else model.SerializeToString(), optimize, threads)
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        leak_in_forked_children(self)

    def run(self, inputs: Tensors) -> Tensors:
        with explained("ONNX Runtime"):
            outputs = self._session.run(None, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))
