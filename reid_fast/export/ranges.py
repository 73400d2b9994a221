"""The values that a graph's tensors take, and the memory that they need."""

import math
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import onnx_graphsurgeon as gs
import sympy
from onnx import NodeProto, TensorProto, helper

from reid_fast.core.types import Pixels
from reid_fast.export.trace import to_model
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.engine import Tensors
from reid_fast.runtime.fp16 import is_fp32
from reid_fast.runtime.parity import Probes

Ranges = dict[str, tuple[float, float]]  # each tensor's lowest and highest value

_IMAGES_PER_PASS = 4


def sum_of_squares_name(layer_norm: str) -> str:
    """Under this name, `measure_ranges` gives the sums that this LayerNorm adds up for its variances."""
    return f"{layer_norm}/sum_of_squares"


def _sum_of_squares(layer_norm: NodeProto) -> list[NodeProto]:
    """Nodes that compute it over the last axis. Without the mean taken off, it errs on the high side."""
    axis = helper.make_node("Constant", [], [f"{layer_norm.name}/axis"], value_ints=[-1])
    inputs = [layer_norm.input[0], *axis.output]
    return [axis, helper.make_node("ReduceSumSquare", inputs, [sum_of_squares_name(layer_norm.name)])]


def measure_ranges(graph: gs.Graph, probe_sets: Sequence[Probes]) -> Ranges:
    """The range of every float activation on these probes."""
    return ranges_on_inputs(graph, (part.inputs for probes in probe_sets for part in probes.batches(_IMAGES_PER_PASS)))


def ranges_on_inputs(graph: gs.Graph, inputs: Iterable[Tensors]) -> Ranges:
    """The range of every float activation, with one pass for each of `inputs`."""
    floats = {name for name, tensor in graph.tensors().items() if is_fp32(tensor)}
    model = to_model(graph)
    measured: list[str] = []
    nodes = list(model.graph.node)
    del model.graph.node[:], model.graph.output[:]

    def measure(names: list[str]) -> None:
        for name, op in product(names, ("ReduceMin", "ReduceMax")):
            model.graph.node.append(helper.make_node(op, [name], [f"{name}/{op}"], keepdims=0))
            model.graph.output.append(helper.make_tensor_value_info(f"{name}/{op}", TensorProto.FLOAT, []))
        measured.extend(names)

    measure([tensor.name for tensor in graph.inputs if is_fp32(tensor)])
    for node in nodes:  # each tensor is measured as soon as it is made, so that it need not be kept
        model.graph.node.append(node)
        names = sorted(floats.intersection(node.output))
        if node.op_type == "LayerNormalization":
            model.graph.node.extend(_sum_of_squares(node))
            names.append(sum_of_squares_name(node.name))
        measure(names)
    session = OnnxRuntimeSession(model, optimize=False)
    passes = list(map(session.run, inputs))

    def over_passes(output: str) -> Pixels:
        return np.array([outputs[output] for outputs in passes])

    return {
        name: (float(over_passes(f"{name}/ReduceMin").min()), float(over_passes(f"{name}/ReduceMax").max()))
        for name in measured
    }


def channel_peaks(graph: gs.Graph, names: Sequence[str], probes: Probes) -> dict[str, Pixels]:
    """For each of these tensors, the largest magnitude at each place of its last axis."""
    if not names:
        return {}
    model, tensors = to_model(graph), graph.tensors()
    del model.graph.output[:]
    for name in names:
        axes = helper.make_node("Constant", [], [f"{name}/axes"], value_ints=range(len(tensors[name].shape) - 1))
        size = helper.make_node("Abs", [name], [f"{name}/size"])
        peak = helper.make_node("ReduceMax", [*size.output, *axes.output], [f"{name}/peak"], keepdims=0)
        model.graph.node.extend([axes, size, peak])
        model.graph.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, None))
    session = OnnxRuntimeSession(model)
    passes = [session.run(part.inputs) for part in probes.batches(_IMAGES_PER_PASS)]
    return {name: np.max([outputs[f"{name}/peak"] for outputs in passes], axis=0) for name in names}


def bytes_per_image(graph: gs.Graph) -> int:
    """Twice the most that is alive at once when the nodes run in order, which allows for fragmentation."""

    def for_one_image(side: int | str | None) -> int:
        length = sympy.sympify(side or 1).subs("batch", 1) if not isinstance(side, int) else side
        return int(length) if isinstance(length, int | sympy.Number) else 1  # where shape inference gave up

    def size(tensor: gs.Tensor) -> int:
        return math.prod(map(for_one_image, tensor.shape or ())) * np.dtype(tensor.dtype).itemsize

    readers = {name: len(tensor.outputs) for name, tensor in graph.tensors().items()}
    alive = peak = sum(map(size, graph.inputs))
    for node in graph.nodes:
        alive += sum(map(size, node.outputs))
        peak = max(peak, alive)
        for tensor in node.inputs:
            if isinstance(tensor, gs.Variable) and tensor.name:
                readers[tensor.name] -= 1
                alive -= 0 if readers[tensor.name] else size(tensor)
    return 2 * peak
