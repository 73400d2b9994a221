"""Quantising a graph to int8, once for TensorRT and once for the CPU, from the same calibration.

A layer here is an activation together with the convolutions or matrix products that read it.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from reid_fast.core.progress import progress
from reid_fast.export.editing import Rewriter, replace_input
from reid_fast.export.ranges import Ranges, channel_peaks
from reid_fast.export.trace import to_model
from reid_fast.formats.bundle import EMBEDDINGS, HEAD
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.parity import Probes

# What the quantised activations may take off the mean cosine. Parity allows more, but mAP starts to move.
BUDGET = 0.0005
_STEPS = 126  # on each side of zero. Rounding may add one to each weight of a pair, and 128 is a pair's limit
_SWITCHES = "switches"
_MIN_PRODUCTS_PER_VALUE = 32  # as in a 1x1 convolution from 64 channels to 64, the narrowest of a ResNet-50


class Quantiser(Rewriter):
    """Adds the nodes that quantise."""

    def round_trip(self, node: gs.Node, x: gs.Tensor, scale: float, zero: np.integer[Any]) -> gs.Tensor:
        """Quantise and dequantise. The nodes are named after `node`'s stage, which decides their float type."""
        name = f"{_stage(node)}/{x.name}"
        small = self.add("QuantizeLinear", f"{name}/Q", [x, np.float32(scale), zero], zero.dtype)
        return self.add("DequantizeLinear", f"{name}/DQ", [small, np.float32(scale), zero])

    def dequantised_weight(self, node: gs.Node, for_cpu: bool = False) -> gs.Tensor:
        values, scales, axis = _int8_weight(node, for_cpu)
        zeros = np.zeros(len(scales), np.int8)
        return self.add("DequantizeLinear", f"{node.name}/weight", [values, scales, zeros], axis=axis)


def _stage(node: gs.Node) -> str:
    return str(node.name.partition("/")[0])


def _fp16_exact(scales: Any) -> NDArray[np.float32]:
    """Rounded up to positive fp16 values, so that lowering the graph changes no scale."""
    halves = np.asarray(scales).astype(np.float16)
    return np.nextafter(halves, np.float16(np.inf)).astype(np.float32)


def _int8_weight(node: gs.Node, for_cpu: bool = False) -> tuple[NDArray[np.int8], NDArray[np.float32], int]:
    """Symmetric, with a scale per output channel."""
    weight, axis = node.inputs[1].values, 0 if node.op == "Conv" else 1
    sizes = _sizes_of_pairs(weight, input_axis=1 - axis) if for_cpu else np.abs(weight)
    scales = _fp16_exact(sizes.max(axis=tuple(a for a in range(weight.ndim) if a != axis), keepdims=True) / _STEPS)
    return _rounded(weight / scales).astype(np.int8), scales.ravel(), axis


def _rounded(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """To whole numbers, so that each filter keeps its sum (SQuant, Guo et al., 2022).

    Neighbouring pixels are alike, so a filter's rounding errors add up. Those that were nearest to being rounded the
    other way are turned round until the errors cancel.
    """
    if weight.ndim < 4:
        return np.rint(weight)
    filters = weight.reshape(*weight.shape[:2], -1)
    errors = filters - np.rint(filters)
    missing = np.rint(errors.sum(axis=2, keepdims=True))
    rank = np.argsort(np.argsort(-errors * np.sign(missing), axis=2), axis=2)
    return (np.rint(filters) + np.sign(missing) * (rank < np.abs(missing))).reshape(weight.shape)


def _sizes_of_pairs(weight: NDArray[np.float32], input_axis: int) -> NDArray[np.float32]:
    """The most that the weights of two neighbouring input channels can add up to, for inputs from 0 to 1.

    Without VNNI, an x86 processor adds each such pair of products in 16 bits, which saturate. They cannot if the
    pair's size is at most 128, as 255 x 128 fits. That costs far less precision than weights of 7 bits would.
    """
    channels, is_depthwise = weight.shape[input_axis], weight.shape[input_axis] == 1
    if channels % 2:  # a pair may then span two positions of the filter. A depthwise one is summed in 32 bits
        return np.abs(weight) * (1 if is_depthwise else 2)
    first, second = (weight.take(range(start, channels, 2), input_axis) for start in (0, 1))
    return np.maximum.reduce([np.abs(first), np.abs(second), np.abs(first + second)])


def _span(ranges: Ranges, tensor: gs.Tensor) -> tuple[float, float]:
    """Nothing seen is clipped: a tighter range gains little on the training images, and fails on unusual ones."""
    low, high = ranges[tensor.name]
    return min(low, 0.0), max(high, 1e-6)


def _symmetric_scale(ranges: Ranges, tensor: gs.Tensor) -> float:
    return float(_fp16_exact(max(map(abs, _span(ranges, tensor))) / 127))


def _unsigned_scale(ranges: Ranges, tensor: gs.Tensor) -> float:
    low, high = _span(ranges, tensor)
    return (high - low) / 255


def find_layers(graph: gs.Graph) -> dict[str, list[gs.Node]]:
    """By their input's name. The head is small and stays in floating point, and the stem has rules of its own."""
    layers: dict[str, list[gs.Node]] = {}
    for node in graph.nodes:
        has_weight = node.op in ("Conv", "MatMul") and isinstance(node.inputs[1], gs.Constant)
        if not has_weight or _stage(node) == HEAD:
            continue
        weight = node.inputs[1].values
        is_plain = weight.ndim == (4 if node.op == "Conv" else 2)
        reads_colours = min(weight.shape[:2]) <= 3
        if is_plain and not reads_colours:
            layers.setdefault(node.inputs[0].name, []).append(node)
    return layers


def find_narrow(graph: gs.Graph) -> set[str]:
    """The layers that do too little arithmetic on each value to repay its conversion, as most of OSNet's do."""

    def is_narrow(node: gs.Node) -> bool:
        weight, pixels = node.inputs[1].values, (node.outputs[0].shape or ())[2:]
        is_pooled = node.op == "Conv" and list(pixels) == [1, 1]  # such as a gate
        return is_pooled or weight.size / sum(weight.shape[:2]) < _MIN_PRODUCTS_PER_VALUE

    return {name for name, nodes in find_layers(graph).items() if all(map(is_narrow, nodes))}


def equalise(graph: gs.Graph, probes: Probes) -> None:
    """Move half of each token channel's size into the weights that read it (SmoothQuant, Xiao et al., 2023).

    A transformer has a few channels far larger than the rest, and one scale for all would round the others away.
    """
    rewriter = Quantiser(graph)
    layers = {name: nodes for name, nodes in find_layers(graph).items() if nodes[0].op == "MatMul"}
    for name, peaks in channel_peaks(graph, list(layers), probes).items():
        nodes = layers[name]
        rows = np.max([np.abs(node.inputs[1].values).max(axis=1) for node in nodes], axis=0)
        # A channel that is quiet on the probes may not stay so, and is not amplified past the typical one.
        sizes = np.sqrt(np.maximum(peaks, np.median(peaks) + 1e-6) / np.maximum(rows, np.median(rows) + 1e-6))
        sizes = (sizes / np.median(sizes)).astype(np.float32)
        x = nodes[0].inputs[0]
        level = rewriter.add("Mul", f"{nodes[0].name}/level", [x, 1 / sizes])
        level.shape = x.shape
        for node in nodes:
            node.inputs = [level, gs.Constant(f"{node.name}/levelled", node.inputs[1].values * sizes[:, None])]
    graph.cleanup().toposort()


def find_sensitive(
    graph: gs.Graph, ranges: Ranges, probes: Probes, left_out: Collection[str] = ()
) -> tuple[set[str], set[str]]:
    """The layers to leave in floating point, for TensorRT and for the CPU: quantise each alone, then give up the
    worst until the rest fit. Those in `left_out` stay in floating point untried.

    One graph with a switch per layer serves every trial. Its weights are all rounded, which costs far less.
    """
    graph = graph.copy()
    rewriter = Quantiser(graph)
    layers = {name: nodes for name, nodes in find_layers(graph).items() if name not in left_out}
    # A layer's loss grows with the square of its rounding step. The trials use TensorRT's step; the CPU's is finer
    # where a tensor has mostly one sign.
    layer_inputs = [nodes[0].inputs[0] for nodes in layers.values()]
    cpu_loss_ratios = [(_unsigned_scale(ranges, x) / _symmetric_scale(ranges, x)) ** 2 for x in layer_inputs]
    switches = gs.Variable(_SWITCHES, np.dtype(np.float32), [len(layers)])
    graph.inputs.append(switches)
    for index, (name, nodes) in enumerate(layers.items()):
        x = nodes[0].inputs[0]
        error = rewriter.add(
            "Sub", f"{name}/error", [rewriter.round_trip(nodes[0], x, _symmetric_scale(ranges, x), np.int8(0)), x]
        )
        switch = rewriter.add("Gather", f"{name}/switch", [switches, np.int64(index)])
        switched = rewriter.add("Add", f"{name}/switched", [x, rewriter.add("Mul", f"{name}/applied", [error, switch])])
        for node in nodes:
            values, scales, axis = _int8_weight(node)
            rounded = values * scales.reshape(-1, *[1] * (values.ndim - 1 - axis))
            node.inputs[0], node.inputs[1] = switched, gs.Constant(f"{node.name}/rounded", rounded)
    session = OnnxRuntimeSession(to_model(graph.cleanup().toposort()))

    def embed(on: NDArray[Any]) -> NDArray[Any]:
        return session.run(probes.inputs | {_SWITCHES: on.astype(np.float32)})[EMBEDDINGS]

    exact, losses = embed(np.zeros(len(layers))), []
    with progress("Finding sensitive layers", len(layers)) as report:
        for on in np.eye(len(layers)):
            losses.append(np.square(embed(on) - exact).sum(axis=1).mean() / 2)  # one minus the cosine
            report(len(losses), "")
    cpu_losses = np.multiply(losses, cpu_loss_ratios)
    on_gpu, on_cpu = (_over_budget(list(layers), np.array(each)).union(left_out) for each in (losses, cpu_losses))
    return on_gpu, on_cpu


def _over_budget(names: list[str], losses: NDArray[Any]) -> set[str]:
    order = np.argsort(losses)
    return {names[index] for index in order[np.cumsum(losses[order]) > BUDGET]}


def quantise_for_tensorrt(graph: gs.Graph, ranges: Ranges, sensitive: Collection[str]) -> None:
    """Explicit Q/DQ with zero points of 0, on each layer's input and on the ResNet's shortcuts.

    TensorRT fuses a block's last convolution with its sum. Unless the shortcut arrives in int8 too, that has to write
    floats, and the next Q stays a kernel of its own.
    """
    rewriter = Quantiser(graph)
    layers = [nodes for name, nodes in find_layers(graph).items() if name not in sensitive]

    def quantise(node: gs.Node, x: gs.Tensor, readers: list[gs.Node]) -> None:
        replace_input(x, rewriter.round_trip(node, x, _symmetric_scale(ranges, x), np.int8(0)), readers)

    convolutions = [node for nodes in layers for node in nodes if node.op == "Conv"]
    convolved = {node.outputs[0].name for node in convolutions}
    for node in list(graph.nodes):
        ends_downsampling_block = node.op == "Add" and all(x.name in convolved for x in node.inputs)
        if ends_downsampling_block:  # timm adds the shortcut as the second term
            quantise(node, node.inputs[1], [node])
    for nodes in layers:
        x = nodes[0].inputs[0]
        identity_shortcuts = [node for node in x.outputs if node.op == "Add" and nodes[0].op == "Conv"]
        quantise(nodes[0], x, nodes + identity_shortcuts)
        for node in nodes:
            node.inputs[1] = rewriter.dequantised_weight(node)
    graph.cleanup().toposort()


def quantise_for_cpu(graph: gs.Graph, ranges: Ranges, sensitive: Collection[str]) -> None:
    """Unsigned activations with zero points. ONNX Runtime fuses a convolution only if its output is quantised too."""
    rewriter = Quantiser(graph)
    # By name, each tensor to quantise: a node of its stage, the tensor, and the nodes that are to read the result.
    activations: dict[str, tuple[gs.Node, gs.Tensor, list[gs.Node]]] = {}
    for name, nodes in find_layers(graph).items():
        for node in nodes if name not in sensitive else ():
            x, output = node.inputs[0], node.outputs[0]
            node.inputs[1] = rewriter.dequantised_weight(node, for_cpu=True)
            if node.op == "MatMul":
                activations[name] = node, x, nodes
                continue
            if [reader.op for reader in output.outputs] == ["Relu"]:  # which is fused into the convolution
                output = output.outputs[0].outputs[0]
            activations |= {t.name: (node, t, list(t.outputs)) for t in (x, output) if t.name not in sensitive}
    for node, x, readers in activations.values():
        replace_input(x, unsigned_round_trip(rewriter, node, x, ranges), readers)
    graph.cleanup().toposort()


def unsigned_round_trip(rewriter: Quantiser, node: gs.Node, x: gs.Tensor, ranges: Ranges) -> gs.Tensor:
    """The activation `x` of `node`'s stage, after it has been through uint8 over its whole range."""
    scale, low = _unsigned_scale(ranges, x), _span(ranges, x)[0]
    return rewriter.round_trip(node, x, scale, np.uint8(round(-low / scale)))
