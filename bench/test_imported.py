"""Other people's models as bundles, beside their own files on a stock runtime.

    pytest bench/test_imported.py --benchmark --models DIR --data DIR [--unseen DIR]

--models holds any of the files in `MODELS`. int8 is calibrated on --data, and all are scored on that and on --unseen.
The GPU's graphs are slow to emulate, and are scored on the last of the two only.
"""

from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import reid_fast
from bench.inputs import given_folder
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import preprocess_batch
from reid_fast.evaluation.protocols import evaluate, samples_of, score
from reid_fast.export.build import Options, build_bundle
from reid_fast.export.fp16 import emulated
from reid_fast.export.imported import ImportOptions
from reid_fast.formats.bundle import Bundle
from reid_fast.formats.imported import PRESETS
from reid_fast.runtime.backends.cpu import processor
from reid_fast.runtime.backends.cpu.backend import ONNX_RUNTIME, OPENVINO, OPENVINO_BF16, RUNTIMES, chosen_runtime
from reid_fast.runtime.backends.cpu.onnx_runtime import open_session
from reid_fast.runtime.backends.cpu.openvino import import_openvino

MODELS = {  # each file's name and preset
    "person-reidentification-retail-0287": "intel",
    "person-reidentification-retail-0288": "intel",
    "osnet_x0_25_msmt17": "torchreid",
}
PRECISIONS = ("fp32", "fp16", "int8")
SIZE = (256, 128)
MAX_MAP_CHANGE = 0.5
each_model = pytest.mark.parametrize("name", MODELS)


class Stock:
    """A file as its makers' examples run it, with none of this package's preprocessing."""

    def __init__(self, file):
        self.file, self.is_intel = file, MODELS[file.stem] == "intel"
        image = onnx.load(file).graph.input[0]
        shape = [side.dim_value for side in image.type.tensor_type.shape.dim]
        self.input, self.has_open_batch, self.channels_last = image.name, shape[0] == 0, shape[3] == 3

    def read(self, path):
        if self.is_intel:
            return cv2.resize(cv2.imread(str(path)), SIZE[::-1])[..., ::-1]
        return np.asarray(Image.open(path).convert("RGB").resize(SIZE[::-1], Image.BILINEAR))

    def normalise(self, pixels):
        values = pixels[..., ::-1] if self.is_intel else pixels
        values = np.ascontiguousarray(values if self.channels_last else values.transpose(0, 3, 1, 2), np.float32)
        if not self.is_intel:
            values -= 255 * np.float32([0.485, 0.456, 0.406])[:, None, None]
            values /= 255 * np.float32([0.229, 0.224, 0.225])[:, None, None]
        return values

    def embedder(self, runtime, batch):
        """A function from RGB pixels to unit vectors. A fixed batch of 1 is run an image at a time."""
        batch, threads = batch if self.has_open_batch else 1, torch.get_num_threads()
        if runtime == ONNX_RUNTIME:
            infer = partial(open_session(str(self.file), threads=threads).run, None)
        else:
            core = import_openvino().Core()
            graph = core.read_model(self.file)
            graph.reshape([batch, *list(graph.input().partial_shape)[1:]])
            floats = "bf16" if runtime == OPENVINO_BF16 else "f32"
            infer = core.compile_model(
                graph, "CPU", {"INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": threads}
            )

        def embed(pixels):
            values = self.normalise(pixels)
            vectors = np.vstack([infer({self.input: values[k : k + batch]})[0] for k in range(0, len(values), batch)])
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

        return embed


@pytest.fixture(scope="module")
def data(request):
    return given_folder(request, "data")


@pytest.fixture(scope="module")
def built(request, data, tmp_path_factory):
    """Gives a model's stock form, and its bundle's folder in each precision."""

    @cache
    def build(name):
        file = given_folder(request, "models") / f"{name}.onnx"
        if not file.is_file():
            pytest.skip(f"needs {file}")
        folder, imported = tmp_path_factory.mktemp(name), ImportOptions(PRESETS[MODELS[name]])
        for precision in PRECISIONS:
            calibration = data if precision == "int8" else None
            build_bundle(file, folder / precision, Options(precision, "cpu", calibration, imported=imported))
        return Stock(file), {precision: folder / precision for precision in PRECISIONS}

    return build


@each_model
def test_accuracy(name, built, data, request, record):
    stock, bundles = built(name)
    embed, changes = stock.embedder(ONNX_RUNTIME, 1), []
    folders = [Path(folder) for folder in (data, request.config.getoption("reid_unseen")) if folder]
    for folder in folders:
        protocols = read_dataset(folder, 1).protocols[:1]
        vectors = np.vstack([embed(stock.read(sample.path)[None]) for sample in samples_of(protocols)])
        scores = {"Its own file": score(protocols, vectors)[0].mean_ap}
        for precision, bundle in bundles.items():
            scores[precision] = evaluate(reid_fast.load(bundle, "cpu", threads=1), protocols)[0].mean_ap
        for precision in PRECISIONS[1:] if folder == folders[-1] else ():
            scores[f"GPU's {precision}"] = evaluate(emulated(Bundle.open(bundles[precision])), protocols)[0].mean_ap
        cells = {column: f"{100 * value:.2f}" for column, value in scores.items()}
        record("Imported models: mAP", {"Model, data": f"{name}, {folder.name}", **cells})
        changes += [100 * abs(value - scores["Its own file"]) for value in scores.values()]
    assert max(changes) <= MAX_MAP_CHANGE


@each_model
@pytest.mark.parametrize("runtime", [ONNX_RUNTIME, OPENVINO])
def test_speed(name, runtime, built, data, timer, record):
    """On OpenVINO, the stock file gets the faster of fp32 and bf16; a bundle gets bf16 if its build chose that."""
    if runtime == OPENVINO and not find_spec("openvino"):
        pytest.skip("needs OpenVINO")
    stock, bundles = built(name)
    paths = [sample.path for sample in samples_of(read_dataset(data, 1).protocols)[:8]]
    pixels, codes = preprocess_batch(paths, SIZE, ["visible"] * 8), np.zeros(8, np.int32)
    expected, runners = stock.embedder(ONNX_RUNTIME, 1)(pixels), {}
    for precision, folder in bundles.items():
        bundle = Bundle.open(folder)
        in_bf16 = runtime == OPENVINO and chosen_runtime(bundle, bundle.graphs[0]) == OPENVINO_BF16
        runners[precision] = RUNTIMES[OPENVINO_BF16 if in_bf16 else runtime](
            bundle, bundle.graphs[0], torch.get_num_threads()
        )
    stock_runtimes = [runtime, OPENVINO_BF16] if runtime == OPENVINO and processor.has_bf16() else [runtime]
    for batch in (1, 8):
        contenders = {each: partial(stock.embedder(each, batch), pixels[:batch]) for each in stock_runtimes}
        contenders |= {key: partial(runner.run, pixels[:batch], codes[:batch]) for key, runner in runners.items()}
        for call in contenders.values():
            assert (call() * expected[:batch]).sum(axis=1).min() > 0.99
        times = timer.race(contenders, f"batch {batch}")
        theirs, ours = min(times[each]["ms"] for each in stock_runtimes), {key: times[key]["ms"] for key in runners}
        row = {"Model, runtime, batch": f"{name}, {runtime}, {batch}", "Its own file": f"{theirs:.2f}"}
        row |= {key: f"{ms:.2f}" for key, ms in ours.items()} | {"Best speed-up": f"{theirs / min(ours.values()):.2f}"}
        record("Imported models: milliseconds a batch", row)
