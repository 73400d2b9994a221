"""An exported detector in fp16 or int8."""

import copy
from collections.abc import Sequence

import onnx
import onnx_graphsurgeon as gs

from reid_fast.export import fp16, int8
from reid_fast.export.ranges import ranges_on_inputs
from reid_fast.export.trace import to_model
from reid_fast.formats.bundle import Precision
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.engine import Session, Tensors


def in_fp16(model: onnx.ModelProto, inputs: Sequence[Tensors]) -> onnx.ModelProto:
    """A copy whose input and outputs stay in fp32, as does whatever would overflow.

    Args:
        model: As `export_detector` gives it.
        inputs: Real pictures, on which each tensor's range is measured.
    """
    graph = gs.import_onnx(model)
    outputs = [tensor.inputs[0].name for tensor in graph.outputs]
    fp16.lower_except(graph, [*fp16.find_overflows(graph, ranges_on_inputs(graph, inputs)), *outputs])
    return _with_metadata_of(model, graph)


def in_int8(model: onnx.ModelProto, inputs: Sequence[Tensors]) -> onnx.ModelProto:
    """A copy with its convolutions in int8. They are most of the work, and the transformer stays in fp32.

    Args:
        model: As `export_detector` gives it.
        inputs: Real pictures, on which each tensor's range is measured.
    """
    graph = gs.import_onnx(model)
    matrix_products = {name for name, nodes in int8.find_layers(graph).items() if nodes[0].op == "MatMul"}
    int8.quantise_for_cpu(graph, ranges_on_inputs(graph, inputs), matrix_products | int8.find_narrow(graph))
    return _with_metadata_of(model, graph)


def checking_session(model: onnx.ModelProto, precision: Precision) -> Session:
    """Runs `model` on the CPU with all of its rounding, which for fp16 has to be emulated."""
    return fp16.emulating_session(copy.deepcopy(model)) if precision == "fp16" else OnnxRuntimeSession(model)


def _with_metadata_of(model: onnx.ModelProto, graph: gs.Graph) -> onnx.ModelProto:
    lowered = to_model(graph)
    onnx.helper.set_model_props(lowered, {entry.key: entry.value for entry in model.metadata_props})
    return lowered
