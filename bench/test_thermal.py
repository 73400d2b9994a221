"""The built-in thermal detector: what it finds in footage that it was not trained on, and its time beside YOLOX-nano's.

pytest bench/test_thermal.py --benchmark --frames SET --clips CLIPS --models MODELS
"""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

from bench.inputs import YOLOX, given_folder
from reid_fast import Detector
from reid_fast.data.labelled_frames import read_labelled_frames
from reid_fast.data.preprocess import decode
from reid_fast.data.thermal import network_input, pyramid, to_grey
from reid_fast.evaluation.detection import match, score_detector
from reid_fast.formats.thermal import ONNX_FILE, SHIPPED
from reid_fast.runtime.int8 import without_quantisation

SCORE = 0.5  # from which `track` starts a track
HEIGHTS = {"under 12": (0, 12), "12 to 23": (12, 24), "24 to 63": (24, 64), "64 to 191": (64, 192), "more": (192, 1e9)}
# The people in the 16-bit pictures (model-labelled).
SIXTEEN_BITS = {
    "car": [],
    "man_in_water": [(286, 205, 374, 239)],
    "people_lab": [(2, 28, 64, 178), (62, 53, 118, 135), (70, 30, 112, 90), (118, 32, 150, 105), (138, 27, 180, 135)],
}


@pytest.fixture(params=["hit_uav", "m3svd"])
def source(request):
    """A data set's name, and its test frames."""
    return request.param, read_labelled_frames(given_folder(request, "frames") / request.param).test


@pytest.fixture(scope="module")
def detect():
    return Detector(backend="cpu", threads=1)


def test_accuracy(source, detect, request, tmp_path, record):
    name, frames = source
    onnx.save(without_quantisation(onnx.load(SHIPPED / ONNX_FILE)), tmp_path / "fp32.onnx")
    contenders = {
        "built-in": detect,
        "built-in, fp32": Detector(tmp_path / "fp32.onnx", "cpu", threads=1),
        "built-in, wrong polarity": lambda picture: detect(255 - picture),
    }
    if request.config.getoption("reid_models"):
        contenders["YOLOX-nano"] = Detector(given_folder(request, "models") / YOLOX, "cpu", threads=1)
    results = {label: score_detector(contender, frames) for label, contender in contenders.items()}
    for label, metrics in results.items():
        row = {"Detector": f"{name}: {label}", "Frames": len(frames), "People": metrics.people}
        row |= {"AP50": f"{100 * metrics.ap50:.1f}", "Recall": f"{metrics.recall(SCORE):.1%}"}
        row |= {"Precision": f"{metrics.precision(SCORE):.1%}", "Recall from 0.1": f"{metrics.recall(0.1):.1%}"}
        row |= {"Empty frames": metrics.empty_frames, "False in each": f"{metrics.false_per_empty_frame(SCORE):.2f}"}
        record("Thermal detector", row)
    assert abs(results["built-in"].ap50 - results["built-in, fp32"].ap50) < 0.01


def test_recall_by_height(source, detect, record):
    name, frames = source
    heights, found = [], []
    for picture, people, _ in (frame.load() for frame in frames):
        boxes, scores = detect(picture)
        found += match(people, boxes[scores >= SCORE], np.zeros((0, 4)))[0].tolist()
        heights += (people[:, 3] - people[:, 1]).tolist()
    heights, found = np.array(heights), np.array(found)
    groups = {label: found[(low <= heights) & (heights < high)] for label, (low, high) in HEIGHTS.items()}
    cells = {label: f"{group.mean():.0%} of {len(group):,}" if len(group) else "" for label, group in groups.items()}
    record("Thermal detector: recall by height in pixels", {"Set": name} | cells)
    assert found.any()


def test_sixteen_bit_cameras(clips, detect, record):
    for name, people in SIXTEEN_BITS.items():
        picture = decode(next((clips / "thermal16").glob(f"{name}.*")))
        assert picture.dtype == np.uint16
        boxes, scores = detect(picture)
        is_person, _ = match(boxes[scores >= SCORE], np.reshape(people, (-1, 4)), np.zeros((0, 4)))
        row = {"Picture": name, "People": len(people), "Found": int(is_person.sum()), "False": int((~is_person).sum())}
        record("Thermal detector: 16 bits", row)


@pytest.mark.parametrize("threads", [1, 2])
def test_time_beside_yolox_nano(threads, clips, request, timer, record):
    frame = decode(min((clips / "hit_uav").glob("*.jpg")))
    assert frame.shape[:2] == (512, 640)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    yolox = given_folder(request, "models") / YOLOX

    def on_stock_runtime(path, *arrays):
        open_session = partial(onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"])
        sessions = [(open_session(), array) for array in arrays]
        return lambda: [session.run(None, {session.get_inputs()[0].name: array}) for session, array in sessions]

    detect = partial(Detector(backend="cpu", threads=threads), frame)
    assert (detect().scores >= SCORE).any()
    levels = [network_input(picture) for picture, _ in pyramid(to_grey(frame))]
    times = timer.race(
        {
            "built-in, network at every scale": on_stock_runtime(SHIPPED / ONNX_FILE, *levels),
            "built-in, frame to boxes": detect,
            "YOLOX-nano, network": on_stock_runtime(yolox, np.full((1, 3, 416, 416), 114, np.float32)),
            "YOLOX-nano, frame to boxes": partial(Detector(yolox, "cpu", threads=threads), frame),
        }
    )
    record("Thermal detector: ms for a frame of 640 x 512", {"Threads": threads} | times)
