"""Exact rewrites of an ONNX graph that was exported elsewhere.

Some go by the shapes at one batch size, and cannot know every graph's intent. So the caller compares their result with
the original, and keeps it only if the two agree.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, version_converter
from onnxscript import optimizer

from reid_fast.core.errors import ReidError
from reid_fast.export.editing import Rewriter, replace_input
from reid_fast.export.trace import OPSET, quiet, to_model

BATCH = "batch"  # the name of an open first axis

_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Min", "Max"),
    *("Relu", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf"),
}
_LARGEST_FOLDED = 1 << 28  # elements: any weight


def folded(model: onnx.ModelProto, name: str, shape: Sequence[int | str], output: str) -> gs.Graph:
    """A copy for one input shape and one output, in opset 19 or later, with constants and BatchNorm folded.

    Args:
        model: It stays as it is.
        name: Its input.
        shape: That input's shape. The first axis may be `BATCH`.
        output: The output to keep.
    """
    model = copy.deepcopy(model)
    graph = model.graph
    input_type = next(tensor.type.tensor_type.elem_type for tensor in graph.input if tensor.name == name)
    output_type = next(tensor.type.tensor_type.elem_type for tensor in graph.output if tensor.name == output)
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(helper.make_tensor_value_info(name, input_type, shape))
    graph.output.append(helper.make_tensor_value_info(output, output_type, None))
    model.ir_version = max(model.ir_version, 4)  # from which weights need not be inputs
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    try:
        return with_constants_folded(version_converter.convert_version(model, OPSET) if opset < OPSET else model)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ReidError(
            f"The graph, of opset {opset}, cannot be converted ({error}). Export it again with opset {OPSET}."
        ) from error


def with_constants_folded(model: onnx.ModelProto) -> gs.Graph:
    """Whatever does not depend on the input is computed now, however large."""
    with quiet():
        model = optimizer.optimize(model, input_size_limit=_LARGEST_FOLDED, output_size_limit=_LARGEST_FOLDED)
    return _with_shapes(model)


def fold_scales_into_convolutions(graph: gs.Graph) -> None:
    """In place. A frozen BatchNorm is exported as a Mul and an Add, which would keep its convolution out of int8."""
    for conv in [node for node in graph.nodes if node.op == "Conv"]:
        if not all(isinstance(tensor, gs.Constant) for tensor in conv.inputs[1:]):
            continue
        while (values := _channel_constants(conv.outputs[0], graph)) is not None:
            reader, weight = conv.outputs[0].outputs[0], conv.inputs[1].values
            bias = conv.inputs[2].values if len(conv.inputs) == 3 else np.zeros(len(weight), weight.dtype)
            if reader.op == "Mul":
                weight, bias = weight * values.reshape(-1, 1, 1, 1), bias * values
            else:
                bias = bias + values
            result = reader.outputs.pop()
            constants = gs.Constant(f"{result.name}/weight", weight), gs.Constant(f"{result.name}/bias", bias)
            conv.inputs, conv.outputs = [conv.inputs[0], *constants], [result]
    graph.cleanup().toposort()


def _channel_constants(x: gs.Tensor, graph: gs.Graph) -> np.ndarray | None:
    """If all that happens to a feature map is a Mul or an Add by one constant for each channel, those constants."""
    is_output = any(x is output for output in graph.outputs)
    if is_output or len(x.outputs) != 1 or x.outputs[0].op not in ("Mul", "Add") or len(x.shape or ()) != 4:
        return None
    constant = next((term for term in x.outputs[0].inputs if isinstance(term, gs.Constant)), None)
    if constant is None or [1, 1, 1, 1, *constant.shape][-4:] not in ([1, x.shape[1], 1, 1], [1, 1, 1, 1]):
        return None
    return constant.values.ravel()


def _with_shapes(model: onnx.ModelProto) -> gs.Graph:
    return gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True)).cleanup().toposort()


def _is_known(tensor: gs.Tensor) -> bool:
    return tensor.shape is not None and all(isinstance(side, int) for side in tensor.shape)


def _reduced_axes(node: gs.Node) -> list[int] | None:
    """Of a reduction that keeps its axes, counted from the first. None for any other node."""
    if not (node.op.startswith("Reduce") and node.attrs.get("keepdims", 1) and _is_known(node.inputs[0])):
        return None
    rank = len(node.inputs[0].shape)
    if len(node.inputs) == 1:
        return list(range(rank))
    axes = node.inputs[1]
    return sorted(int(axis) % rank for axis in axes.values) if isinstance(axes, gs.Constant) else None


class _Editor:
    """Adds nodes whose results have known shapes."""

    def __init__(self, graph: gs.Graph, prefix: str) -> None:
        self._rewriter, self._prefix = Rewriter(graph), prefix

    def add(self, op: str, inputs: list[Any], like: gs.Tensor, shape: Sequence[Any], **attributes: Any) -> gs.Tensor:
        name = f"{self._prefix}/{len(self._rewriter.graph.nodes)}"
        output = self._rewriter.add(op, name, inputs, like.dtype, **attributes)
        output.shape = list(shape)
        return output


def streamlined(graph: gs.Graph) -> gs.Graph:
    """A faster copy of a graph whose shapes are fixed."""
    graph = graph.copy()
    _remove_transposes(graph)
    return graph.cleanup().toposort()


def _permutes(node: gs.Node, order: list[int]) -> bool:
    """Whether it puts the axes in this order. With one pixel, converters write that as a Reshape."""
    if node.op == "Transpose":
        return list(node.attrs.get("perm", ())) == order
    x, y = node.inputs[0], node.outputs[0]
    if node.op != "Reshape" or not (_is_known(x) and _is_known(y)) or len(x.shape) != 4:
        return False
    has_one_pixel = list(x.shape[1:3] if order == _TO_CHANNELS_FIRST else x.shape[2:]) == [1, 1]
    return has_one_pixel and [x.shape[axis] for axis in order] == list(y.shape)


def _remove_transposes(graph: gs.Graph) -> None:
    """A graph from TensorFlow goes to channels last and back between convolutions. Compute it all channels first."""
    editor, twins = _Editor(graph, "channels_first"), {}

    def channels_first(x: gs.Tensor) -> gs.Tensor | np.ndarray:
        if isinstance(x, gs.Constant):
            return np.ascontiguousarray(x.values.reshape([1, 1, 1, 1, *x.shape][-4:]).transpose(_TO_CHANNELS_FIRST))
        if x.name not in twins:
            twins[x.name] = twin_of(x)
        return twins[x.name]

    def twin_of(x: gs.Tensor) -> gs.Tensor:
        shape = [x.shape[axis] for axis in _TO_CHANNELS_FIRST]
        if x is graph.inputs[0]:
            graph.inputs.append(gs.Variable(f"{x.name}/channels_first", x.dtype, shape))
            return graph.inputs[-1]
        node = x.inputs[0]
        if _permutes(node, _TO_CHANNELS_LAST):
            return node.inputs[0]
        activations = [y for y in node.inputs if not isinstance(y, gs.Constant)]
        if all(_is_known(y) and len(y.shape) == 4 for y in activations):
            if node.op in _ELEMENTWISE:
                return editor.add(node.op, [*map(channels_first, node.inputs)], x, shape, **node.attrs)
            if node.op == "Concat":
                axis = _TO_CHANNELS_FIRST.index(node.attrs["axis"] % 4)
                return editor.add(node.op, [*map(channels_first, node.inputs)], x, shape, axis=axis)
            if node.op == "Split":
                axis = node.attrs.get("axis", 0) % 4
                start = sum(y.shape[axis] for y in node.outputs[: node.outputs.index(x)])
                bounds = [[start], [start + x.shape[axis]], [_TO_CHANNELS_FIRST.index(axis)]]
                return editor.add("Slice", [channels_first(node.inputs[0]), *bounds], x, shape)
            if axes := _reduced_axes(node):
                axes = sorted(map(_TO_CHANNELS_FIRST.index, axes))
                return editor.add(node.op, [channels_first(node.inputs[0]), axes], x, shape)
        if shape[2:] == [1, 1]:
            return editor.add("Reshape", [x, shape], x, shape)
        return editor.add("Transpose", [x], x, shape, perm=_TO_CHANNELS_FIRST)

    for node in list(graph.nodes):
        if _permutes(node, _TO_CHANNELS_FIRST) and _is_known(node.inputs[0]):
            replace_input(node.outputs[0], channels_first(node.inputs[0]))
    if len(graph.inputs) == 2:
        own, twin = graph.inputs
        replace_input(own, editor.add("Transpose", [twin], own, own.shape, perm=_TO_CHANNELS_LAST))
        graph.inputs = [twin]


def with_open_batch(graph: gs.Graph) -> gs.Graph:
    """A copy of a graph with fixed shapes that takes any batch, if the batch is in the first axis of each Reshape."""
    graph = graph.copy()
    images, rewriter = graph.inputs[0], Rewriter(graph)
    batch, count = images.shape[0], rewriter.add("Shape", "open/count", [graph.inputs[0]], np.int64, end=1)
    for index, node in enumerate(list(graph.nodes)):
        x, y, name = node.inputs[0], node.outputs[0], f"open/{index}"
        if not (_is_known(y) and y.shape):
            continue
        if node.op == "Reshape":
            keeps_first_axis = bool(x.shape) and x.shape[0] == y.shape[0]
            node.inputs[1] = gs.Constant(name, np.array([0 if keeps_first_axis else -1, *y.shape[1:]]))
            node.attrs.pop("allowzero", None)
        elif batch == 1 and (axes := _reduced_axes(node)) and axes[0] == 0 and len(axes) > 1:
            # Converters average over a batch of one, as that changes nothing. In a larger batch it would mix people.
            node.inputs = [x, gs.Constant(name, np.array(axes[1:]))]
        elif node.op == "Resize" and len(node.inputs) == 4 and "axes" not in node.attrs and _is_known(x):
            scales = np.divide(y.shape, x.shape).astype(np.float32)
            node.inputs = [x, gs.Variable.empty(), gs.Constant(name, scales)]
        elif node.op == "Concat" and node.attrs["axis"] % len(y.shape) != 0:
            for place, part in enumerate(node.inputs):
                if isinstance(part, gs.Constant) and part.shape[0] == batch:  # such as a class token
                    ones = np.ones(len(part.shape) - 1, np.int64)
                    shape = rewriter.add("Concat", f"{name}/{place}/shape", [count, ones], np.int64, axis=0)
                    node.inputs[place] = rewriter.add("Expand", f"{name}/{place}", [part.values[:1], shape], part.dtype)
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Variable) and tensor.shape:
            tensor.shape = [BATCH, *tensor.shape[1:]] if tensor is images else [None] * len(tensor.shape)
    return _with_shapes(to_model(graph.cleanup().toposort()))
