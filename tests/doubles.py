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


def constant_detector(path, outputs, size=(64, 96), metadata=None, channels=3, size_input=False, weights=None):
    """An ONNX file that gives the same outputs for any picture.

    `outputs` is a dict of whole arrays by name. A list of one table of (x1, y1, x2, y2, score, class) rows stands for
    an end-to-end export by Ultralytics, whose boxes are in the letterboxed input's pixels.
    """
    if not isinstance(outputs, dict):
        outputs = {"output0": np.asarray(outputs, np.float32)}
        metadata = {"task": "detect", "end2end": "True", "names": "{0: 'person'}"}
    constants = {"zero": np.float32(0), **(weights or {})}
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "zero"], ["nothing"]),
    ]
    results = []
    for name, values in outputs.items():
        constants[f"{name}.values"] = np.asarray(values, np.float32)
        kind = TensorProto.INT64 if values.dtype.kind == "i" else TensorProto.FLOAT
        nodes.append(helper.make_node("Add", [f"{name}.values", "nothing"], [f"{name}.floats"]))
        nodes.append(helper.make_node("Cast", [f"{name}.floats"], [name], to=kind))
        results.append(helper.make_tensor_value_info(name, kind, values.shape))
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", channels, *size])]
    if size_input:
        inputs.append(helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, ["batch", 2]))
    initializers = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "detector", inputs, results, initializers)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path
