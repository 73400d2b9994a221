"""A folded ResNet's first convolution in int8 on a CPU.

In floating point, this layer and its pooling take about a third of the edge network's time.
"""

import numpy as np
import onnx_graphsurgeon as gs

from reid_fast.export.int8 import Quantiser, quantise_unsigned
from reid_fast.export.ranges import Ranges
from reid_fast.formats.bundle import IMAGES


def quantise_stem(graph: gs.Graph, ranges: Ranges) -> None:
    """Rewrite the graph in place. It has to begin with the subtraction of the mean and a convolution."""
    rewriter = Quantiser(graph)
    conv = next(node for node in graph.nodes if node.op == "Conv")
    centred, mean = conv.inputs[0], conv.i().inputs[1].values
    grey = np.uint8(mean.max())
    if (mean == grey).all():  # then the picture's bytes are the layer's input as they are, with this zero point
        pixels = next(tensor for tensor in graph.inputs if tensor.name == IMAGES)
        pixels = rewriter.add("Transpose", f"{conv.name}/channels first", [pixels], np.uint8, perm=[0, 3, 1, 2])
        centred = rewriter.add("DequantizeLinear", f"{conv.name}/centred", [pixels, np.float32(1), grey])
        # This changes no value. OpenVINO computes in int8 only after such a pair.
        conv.inputs[0] = rewriter.round_trip(conv, centred, 1, grey)
    else:
        quantise_unsigned(rewriter, conv, centred, {centred.name: (-mean.max(), 255 - mean.min())}, [conv])
    conv.inputs[1] = rewriter.dequantised_weight(conv, for_cpu=True)
    activation = conv.o().outputs[0]  # after the ReLU
    if activation.outputs[0].op != "QuantizeLinear":  # it is already where a convolution follows, as in ResNet-D
        quantise_unsigned(rewriter, conv, activation, ranges, list(activation.outputs))
    graph.cleanup().toposort()
