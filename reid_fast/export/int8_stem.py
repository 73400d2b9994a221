"""A folded ResNet's first convolution in int8 on a CPU, reading the picture's bytes as they are.

In floating point, this layer and its pooling take over a third of the edge network's time.
"""

import numpy as np
import onnx_graphsurgeon as gs

from reid_fast.export.int8 import Rewriter, quantise_unsigned
from reid_fast.export.ranges import Ranges
from reid_fast.formats.bundle import IMAGES


def quantise_stem(graph: gs.Graph, ranges: Ranges) -> None:
    """Rewrite the graph in place. It has to begin with the subtraction of the mean and a convolution."""
    rewriter = Rewriter(graph)
    conv = next(node for node in graph.nodes if node.op == "Conv")
    mean, weight, bias = conv.i().inputs[1].values, conv.inputs[1].values, conv.inputs[2].values
    # One zero point serves all three channels, and the bias makes up the rest of their means. That is exact for a
    # grey mean, as new edge networks have. For a coloured one, the padding turns grey: about 0.001 of cosine.
    grey = np.uint8(mean.mean().round())
    conv.inputs[2] = gs.Constant(f"{conv.name}/bias", bias - (weight * (mean - grey)).sum(axis=(1, 2, 3)))

    pixels = next(tensor for tensor in graph.inputs if tensor.name == IMAGES)
    pixels = rewriter.add("Transpose", f"{conv.name}/channels first", [pixels], np.uint8, perm=[0, 3, 1, 2])
    centred = rewriter.add("DequantizeLinear", f"{conv.name}/centred", [pixels, np.float32(1), grey])
    # This changes no value. OpenVINO computes in int8 only after such a pair.
    conv.inputs[0] = rewriter.round_trip(conv, centred, 1, grey)
    conv.inputs[1] = rewriter.dequantised_weight(conv, for_cpu=True)
    activation = conv.o().outputs[0]  # after the ReLU
    if activation.outputs[0].op != "QuantizeLinear":  # it is already where a convolution follows, as in ResNet-D
        quantise_unsigned(rewriter, conv, activation, ranges, list(activation.outputs))
    graph.cleanup().toposort()
