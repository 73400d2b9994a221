"""The default of `reid-fast detector` in each precision: calibrated on one clip, and compared with fp32 on another.

pytest bench/test_detector_precisions.py --benchmark --clips DIR
"""

from functools import partial
from pathlib import Path

import pytest
import torch

import reid_fast
from reid_fast.cli.detector import DEFAULT_MODEL, SAMPLED_FRAMES
from reid_fast.export.detector_precisions import checking_session, in_fp16, in_int8
from reid_fast.onboard.detection.exported import ExportedModel
from reid_fast.onboard.detection.parity import require_same_people
from reid_fast.runtime.backends import BACKENDS


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("transformers")
    from reid_fast.export.detector import export_detector

    return export_detector(DEFAULT_MODEL)


def frames_of(clips, name):
    from reid_fast.onboard.video.sampling import spread_frames

    return spread_frames(reid_fast.read_video(clips / "video" / name / "video.mp4"), SAMPLED_FRAMES // 2)


def test_parity_and_speed(clips, model, timer, record):
    threads, frames = torch.get_num_threads(), frames_of(clips, "mot16_09")
    exact = ExportedModel(Path(DEFAULT_MODEL), model, "cpu", None, None, threads)
    expected = [exact.detect(frame) for frame in frames]
    calibration = [exact.inputs_for(frame) for frame in frames_of(clips, "pets09")]

    def compared(session, precision):
        parity = require_same_people(expected, [exact.detect(frame, session) for frame in frames], precision)
        cells = {"People": parity.people, "Lost": parity.lost, "Added": parity.added}
        return cells | {"Mean IoU": f"{parity.mean_iou:.3f}"}

    rows = {"fp32, ONNX Runtime": {}}
    rows["fp16, emulated"] = compared(checking_session(in_fp16(model, calibration), "fp16"), "fp16")
    contenders = {"fp32, ONNX Runtime": partial(exact.detect, frames[0])}
    openers = BACKENDS["cpu"].sessions(in_int8(model, calibration), threads, "int8").openers
    for runtime, open_session in openers.items():
        session = open_session()
        rows[f"int8, {runtime}"] = compared(session, "int8")
        contenders[f"int8, {runtime}"] = partial(exact.detect, frames[0], session)
    times = timer.race(contenders)
    for name, cells in rows.items():
        record("DETR's precisions", {"Precision, runtime": name, "ms a frame": times.get(name, ""), **cells})
