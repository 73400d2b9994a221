"""The thermal person detector as an ONNX graph for any frame size, in fp32 and in int8."""

import copy

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch
from scipy.special import logit

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels
from reid_fast.export.editing import replace_input
from reid_fast.export.int8 import Quantiser
from reid_fast.export.trace import OPSET, export_onnx, to_model
from reid_fast.formats.bundle import HEAD
from reid_fast.formats.thermal import FORMAT, FORMAT_KEY, INPUT, OUTPUT, SIDE_MULTIPLE
from reid_fast.models.thermal import ThermalNetwork
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession

_TOLERANCE = 1e-2
_ACTIVATIONS = ("Relu", "Add", "Resize")


def export_thermal(network: ThermalNetwork, pictures: Pixels) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The graph in fp32, checked against PyTorch, and in int8. The head stays in fp32.

    Args:
        network: In evaluation mode.
        pictures: (N, 1, H, W) grey levels, as varied as those in use. They set the activations' ranges.
    """
    example = torch.zeros(1, 1, 2 * SIDE_MULTIPLE, 2 * SIDE_MULTIPLE)
    graph = gs.import_onnx(export_onnx(network, (example,), input_names=[INPUT], output_names=[OUTPUT]))
    graph.import_domains = [onnx.helper.make_opsetid("", OPSET)]
    for index, node in enumerate(graph.nodes):
        node.name = f"{HEAD if node.outputs[0].name == OUTPUT else 'body'}/{node.op}_{index}"
        node.outputs[0].shape = [1, node.outputs[0].shape[1], None, None]  # no node depends on the example's size
    graph.inputs[0].shape = [1, 1, "height", "width"]

    inputs = pictures[:, None].astype(np.float32)
    exact = _with_format(graph)
    with torch.no_grad():
        expected = network(torch.from_numpy(inputs[0])).numpy()
    if not np.abs(OnnxRuntimeSession(exact).run({INPUT: inputs[0]})[OUTPUT] - expected).max() < _TOLERANCE:
        raise ReidError("The detector gives other results as ONNX than in PyTorch. Reinstall reid-fast[export].")
    _pack_first_layer(graph)
    _quantise(graph, _activation_peaks(graph, inputs))
    return exact, _with_format(graph)


def _with_format(graph: gs.Graph) -> onnx.ModelProto:
    model = to_model(graph)
    del model.graph.value_info[:]
    onnx.helper.set_model_props(model, {FORMAT_KEY: str(FORMAT)})
    return model


def _activation_peaks(graph: gs.Graph, inputs: Pixels) -> dict[str, float]:
    """None is negative, as every activation is a ReLU's output or a sum of two."""
    graph = graph.copy()
    graph.outputs = [node.outputs[0] for node in graph.nodes if node.op in _ACTIVATIONS]
    session = OnnxRuntimeSession(to_model(graph))
    peaks = [[values.max() for values in session.run({INPUT: picture}).values()] for picture in inputs]
    return dict(zip((tensor.name for tensor in graph.outputs), np.max(peaks, axis=0).clip(1e-6).tolist(), strict=True))


def _pack_first_layer(graph: gs.Graph) -> None:
    """Read each four pixels of a row as four channels, since int8 kernels are slow on one. The sums stay the same."""
    rewriter, first = Quantiser(graph), next(node for node in graph.nodes if node.op == "Conv")
    # Its 8 columns start 2 pixels before a group of four, and so lie in three groups.
    weight = np.pad(first.inputs[1].values[:, 0] / 128, ((0, 0), (0, 0), (2, 2))).reshape(-1, 8, 3, 4)
    centred = rewriter.add("Sub", "body/centred", [graph.inputs[0], np.float32(128)])
    groups = rewriter.add("Reshape", "body/groups", [centred, np.array([0, 0, 0, -1, 4])])
    groups = rewriter.add("Squeeze", "body/squeezed", [groups, np.array([1])])
    first.inputs[0] = rewriter.add("Transpose", "body/packed", [groups], perm=[0, 3, 1, 2])
    first.inputs[1] = gs.Constant("body/packed_weight", np.ascontiguousarray(weight.transpose(0, 3, 1, 2)))
    first.attrs = {"kernel_shape": [8, 3], "strides": [4, 1], "pads": [2, 1, 2, 1]}
    graph.cleanup().toposort()


def _quantise(graph: gs.Graph, peaks: dict[str, float]) -> None:
    """Keep every tensor up to the head in int8. Floats around the sums and in the first layer are a third slower."""
    rewriter = Quantiser(graph)
    for node in list(graph.nodes):
        output, readers = node.outputs[0], list(node.outputs[0].outputs)
        if node.op == "Conv" and output.name != OUTPUT:
            node.inputs[1] = rewriter.dequantised_weight(node)
        elif node.op == "Transpose":  # the frame, whose 256 levels are kept exactly
            replace_input(output, rewriter.round_trip(node, output, 1, np.uint8(128)), readers)
        elif node.op in _ACTIVATIONS:
            replace_input(output, rewriter.round_trip(node, output, peaks[output.name] / 255, np.uint8(0)), readers)
    graph.cleanup().toposort()


def with_threshold_at_half(model: onnx.ModelProto, threshold: float) -> onnx.ModelProto:
    """A copy whose logits are shifted, so that the score `threshold` becomes 0.5. The order of its boxes is kept."""
    model = copy.deepcopy(model)
    head = next(node for node in model.graph.node if node.output[0] == OUTPUT)
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == head.input[2])
    values = onnx.numpy_helper.to_array(bias).copy()
    values[:4] -= logit(threshold)  # a cell's four points
    bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    return model
