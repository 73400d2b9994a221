"""A model whose embeddings are known in advance, for tests of the logic around it."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from reid_fast.core.types import MODALITIES
from reid_fast.embedder import Embedder
from reid_fast.formats.calibration import Calibration, Pair, Tail

COLOURS = {"red": (250, 10, 10), "green": (10, 250, 10), "blue": (10, 10, 250), "pink": (250, 10, 250)}


class ColourModel(Embedder):
    """A crop's direction in colour space, padded to `dimension`. It counts the crops that it sees."""

    backend, checksum = "test", ""

    def __init__(self, name="colours", dimension=3):
        super().__init__((16, 8), dimension, MODALITIES, max_batch=64)
        self.folder, self.checksum, self.crops = Path(name), name.ljust(64, "0"), 0

    def _forward(self, pixels, codes):
        self.crops += len(pixels)
        means = np.pad(pixels.mean(axis=(1, 2), dtype=np.float32) + 1e-3, [(0, 0), (0, self.dimension - 3)])
        return means / np.linalg.norm(means, axis=1, keepdims=True)


def patch(colour, shape=(40, 20)):
    return np.full((*shape, 3), COLOURS.get(colour, colour), np.uint8)


def calibration(threshold=0.9, min_height=30, comparisons=10**6):
    pairs = [Pair(a, b, comparisons, [0, threshold], [Tail(1, *[[1, 0]] * 3)]) for a in MODALITIES for b in MODALITIES]
    return Calibration(0.01, 1000, pairs, dict.fromkeys(MODALITIES, min_height))


def constant_detector(path, outputs, size=(64, 96)):
    """An ONNX file that gives these outputs for any picture."""
    nodes, constants, results = [helper.make_node("ReduceMean", ["x"], ["mean"], keepdims=0)], {"zero": 0}, []
    nodes.append(helper.make_node("Mul", ["mean", "zero"], ["nothing"]))
    for index, output in enumerate(outputs):
        constants[f"values{index}"] = np.asarray(output)[None]
        nodes.append(helper.make_node("Add", [f"values{index}", "nothing"], [f"y{index}"]))
        results.append(helper.make_tensor_value_info(f"y{index}", TensorProto.FLOAT, constants[f"values{index}"].shape))
    images = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, *size])
    weights = [numpy_helper.from_array(np.asarray(v, np.float32), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "detector", [images], results, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path
