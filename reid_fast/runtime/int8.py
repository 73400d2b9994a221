"""Other forms of an int8 graph that was quantised for the CPU: with unsigned activations, and only its convolutions."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in model.graph.node)


def without_quantisation(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in fp32, with the same rounded weights. It is the exact form, which int8 has to agree with."""
    model = copy.deepcopy(model)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            nodes.append(node)
        elif node.input[0] in constants:  # a convolution's weights, with a scale for each output channel
            weights, scales = constants[node.input[0]], constants[node.input[1]]
            constants[node.output[0]] = weights * scales.reshape(-1, 1, 1, 1)
        else:
            nodes.append(helper.make_node("Identity", node.input[:1], node.output))
    read = {name for node in nodes for name in node.input}
    used = [numpy_helper.from_array(values, name) for name, values in constants.items() if name in read]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, used))
    return model


def with_signed_activations(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy for TensorRT, which has no unsigned int8: 127 steps on each side of zero cover the same ranges."""
    model = copy.deepcopy(model)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    unsigned = {
        (node.input[1], node.input[2])
        for node in model.graph.node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[0] not in constants
    }
    for scale, zero_point in unsigned:
        below_zero = int(numpy_helper.to_array(constants[zero_point]))  # of the 255 steps
        wider = numpy_helper.to_array(constants[scale]) * np.float32(max(below_zero, 255 - below_zero) / 127)
        constants[scale].CopyFrom(numpy_helper.from_array(np.asarray(wider), scale))
        constants[zero_point].CopyFrom(numpy_helper.from_array(np.zeros((), np.int8), zero_point))
    del model.graph.value_info[:]
    return model
