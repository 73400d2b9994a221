"""A bundle's graph in fp16: finding what would overflow, lowering the rest, and emulating the result on a CPU."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from reid_fast.export.ranges import Ranges, sum_of_squares_name
from reid_fast.formats.bundle import HEAD, Bundle, Graph
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cpu.widen import widen
from reid_fast.runtime.engine import Engine, Runner, Session, SessionRunner
from reid_fast.runtime.fp16 import SAFE_LIMIT, is_fp32, lower

_HAS_NO_FP16_FORM = ("Range", "ConstantOfShape")  # ONNX has no such Range, and the other's type is in an attribute


def find_overflows(graph: gs.Graph, ranges: Ranges) -> list[str]:
    """The nodes that read, write or sum up a value that is too large for fp16.

    A LayerNorm's variance can overflow while its input and output are far inside the range.
    """

    def peak(tensor: gs.Tensor) -> float:
        values = tensor.values if isinstance(tensor, gs.Constant) else ranges[tensor.name]
        return float(np.abs(values).max(initial=0))

    def overflows(node: gs.Node) -> bool:
        peaks = [peak(tensor) for tensor in (*node.inputs, *node.outputs) if is_fp32(tensor)]
        if node.op == "LayerNormalization":
            peaks.append(ranges[sum_of_squares_name(node.name)][1])
        return max(peaks, default=0) > SAFE_LIMIT

    return [node.name for node in graph.nodes if overflows(node)]


def lower_except(graph: gs.Graph, fp32_nodes: Collection[str]) -> None:
    """Put every float operation in fp16, but for these and the head's, whose floor of 1e-12 would be zero."""

    def stays_fp32(node: gs.Node) -> bool:
        return node.name in fp32_nodes or node.name.startswith(f"{HEAD}/") or node.op in _HAS_NO_FP16_FORM

    lower(graph, stays_fp32)


def emulating_session(model: onnx.ModelProto) -> Session:
    """Rounds each fp16 tensor as a GPU would, overflow included. It takes `model` apart.

    Left to itself, ONNX Runtime computes an fp16 graph in fp32, and hides both.
    """
    halves = {v.name for v in model.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    nodes = list(widen(model).graph.node)
    del model.graph.node[:]
    for node in nodes:
        rounded = halves.intersection(node.output)
        node.output[:] = [f"{name}/exact" if name in rounded else name for name in node.output]
        model.graph.node.append(node)
        for name in rounded:
            down = helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=TensorProto.FLOAT16)
            model.graph.node.extend([down, helper.make_node("Cast", down.output, [name], to=TensorProto.FLOAT)])
    return OnnxRuntimeSession(model, optimize=False)


def emulated(bundle: Bundle) -> Engine:
    """The GPU's graphs, on a CPU."""

    def open_runner(graph: Graph) -> Runner:
        return SessionRunner(emulating_session(onnx.load(bundle.file(graph.file))))

    engine = Engine(bundle, f"emulated {bundle.manifest.precision}", open_runner, verify=False)
    engine.max_batch = max(engine.max_batch // 8, 1)  # unoptimised, a graph takes several times its memory budget
    return engine
