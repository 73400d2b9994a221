"""Taking work out of a YOLOX graph that has no part in finding people. A graph without these patterns stays as it is.

The result is used only once it has found the same people as the file itself.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))  # of a square of four pixels, in the order in which "Focus" stacks them
_BOX_VALUES = 5  # before the class scores: centre, size and objectness


def simplify_yolox(model: onnx.ModelProto, class_count: int) -> None:
    """In place. Only the first `class_count` classes keep their scores."""
    _fold_focus(model)
    _keep_first_classes(model, class_count)


def _fold_focus(model: onnx.ModelProto) -> None:
    """The first layer slices each 2 x 2 square of pixels into channels, and convolves those. A convolution of twice
    the size and stride gives the same sums without the copies.
    """
    graph, weights = model.graph, _weights(model)
    place = next((place for place, node in enumerate(graph.node) if node.op_type == "Conv"), 0)
    is_focus = [node.op_type for node in graph.node[:place]] == ["Slice"] * 8 + ["Concat"]
    convolution = graph.node[place]
    if not is_focus or convolution.input[1] not in weights or weights[convolution.input[1]].dims[2:] != [3, 3]:
        return
    tensor = weights[convolution.input[1]]
    small = numpy_helper.to_array(tensor)
    large = np.empty((len(small), small.shape[1] // 4, 6, 6), small.dtype)
    for (row, column), part in zip(_CORNERS, np.split(small, 4, axis=1), strict=True):
        large[:, :, row::2, column::2] = part
    tensor.CopyFrom(numpy_helper.from_array(large, tensor.name))
    inputs = [graph.node[0].input[0], *convolution.input[1:]]
    convolution.CopyFrom(helper.make_node("Conv", inputs, convolution.output, strides=[2, 2], pads=[2] * 4))
    del graph.node[:place]


def _keep_first_classes(model: onnx.ModelProto, count: int) -> None:
    """Cut the classifiers of a head that gives raw offsets down to their first `count` classes."""
    weights = _weights(model)
    producers = {node.output[0]: node for node in model.graph.node}

    def producer(name: str, operation: str) -> onnx.NodeProto | None:
        return producers[name] if name in producers and producers[name].op_type == operation else None

    # For each feature map: Reshape(Concat(boxes, objectness, Sigmoid(Conv(...))), [1, values, -1]).
    for reshape in model.graph.node:
        concat = producer(reshape.input[0], "Concat") if reshape.op_type == "Reshape" else None
        sigmoid = concat and producer(concat.input[-1], "Sigmoid")
        classifier = sigmoid and producer(sigmoid.input[0], "Conv")
        if classifier and all(name in weights for name in (reshape.input[1], *classifier.input[1:])):
            for name in classifier.input[1:]:
                weights[name].CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights[name])[:count], name))
            shape = np.array([1, _BOX_VALUES + count, -1], np.int64)
            weights[reshape.input[1]].CopyFrom(numpy_helper.from_array(shape, reshape.input[1]))


def _weights(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in model.graph.initializer}
