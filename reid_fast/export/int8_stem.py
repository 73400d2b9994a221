"""A folded ResNet's first convolution in int8 on a CPU.

In floating point, this layer and its pooling take about a third of the edge network's time.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from reid_fast.export.editing import replace_input
from reid_fast.export.int8 import Quantiser, unsigned_round_trip
from reid_fast.export.ranges import Ranges
from reid_fast.formats.bundle import IMAGES


def quantise_stem(graph: gs.Graph, ranges: Ranges) -> None:
    """Rewrite the graph in place. It has to begin with the subtraction of the mean and a convolution."""
    rewriter = Quantiser(graph)
    conv = next(node for node in graph.nodes if node.op == "Conv")
    mean = conv.i().inputs[1].values.ravel()
    # The picture is rounded while its channels are still last. The runtimes convolve in that order, and drop a
    # transposition that comes right before the convolution.
    pixels = next(tensor for tensor in graph.inputs if tensor.name == IMAGES)
    grey = np.uint8(mean.max())
    if (mean == grey).all():  # then the picture's bytes are the layer's input as they are, with this zero point
        centred = rewriter.add("DequantizeLinear", f"{conv.name}/centred", [pixels, np.float32(1), grey])
        # This changes no value. OpenVINO computes in int8 only after such a pair.
        rounded = rewriter.round_trip(conv, centred, 1, grey)
    else:
        floats = rewriter.add("Cast", f"{conv.name}/floats", [pixels], to=TensorProto.FLOAT)
        row_of_means = np.tile(mean, (pixels.shape[2], 1))  # so that a whole row is one loop, and not each pixel
        centred = rewriter.add("Sub", f"{conv.name}/centred", [floats, row_of_means])
        rounded = unsigned_round_trip(rewriter, conv, centred, {centred.name: (-mean.max(), 255 - mean.min())})
    conv.inputs[0] = rewriter.add("Transpose", f"{conv.name}/channels first", [rounded], perm=[0, 3, 1, 2])
    conv.inputs[1] = rewriter.dequantised_weight(conv, for_cpu=True)
    activation = conv.o().outputs[0]  # after the ReLU
    if activation.outputs[0].op != "QuantizeLinear":  # it is already where a convolution follows, as in ResNet-D
        readers = list(activation.outputs)
        replace_input(activation, unsigned_round_trip(rewriter, conv, activation, ranges), readers)
    graph.cleanup().toposort()
