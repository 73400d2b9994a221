"""`reid-fast track --infrared`, and the reading of two sources."""

import json
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import reid_fast
from reid_fast import ReidError
from reid_fast.formats.record import is_record
from reid_fast.onboard.detection.mot import mot_lines
from tests.two_cameras import THREE, World, gallery_of

pytest.importorskip("av")

from reid_fast.onboard.video import pairs
from reid_fast.onboard.video.frames import SourceFrame, VideoSource
from reid_fast.onboard.video.reader import Video
from tests.videos import encode, read

BOXES = "--detections", "visible.txt", "--infrared-detections", "infrared.txt"


@pytest.fixture
def track(cli, monkeypatch, tmp_path):
    """Runs the command with the stripe model and a gallery, and gives its result and its lines."""
    model = gallery_of(tmp_path).model
    monkeypatch.setattr(reid_fast, "load", lambda *_: model)

    def tracked(*arguments):
        result = cli("track", "starter", *arguments, "--gallery", "team.db")
        return result, [json.loads(line) for line in result.out.splitlines()]

    return tracked


def film(modality, times):
    """Write the camera's boxes as MOT text, and give its frames in RGB."""
    shots = [World(THREE).film(modality, seconds) for seconds in times]
    lines = [mot_lines(k, [(-1, box, 0.9) for box in boxes]) for k, (_, boxes, _) in enumerate(shots, 1)]
    Path(f"{modality}.txt").write_text("".join(lines))
    return [frame if frame.ndim == 3 else np.dstack([frame] * 3) for frame, _, _ in shots]


def test_two_files_of_different_sizes_rates_starts_and_lengths(track):
    encode("v.mp4", film("visible", np.arange(45) / 15), rate=15)
    encode("t.mp4", film("infrared", 0.5 + np.arange(40) / 10), rate=10)
    files = "--mot", "v.txt", "--infrared-mot", "t.txt", "--video", "out.mp4", "--record", "flight"
    result, lines = track("v.mp4", "--infrared", "t.mp4", *BOXES, *files)
    assert result.ok, result.err

    assert lines[0]["alignment"] is None
    assert [line["time"] for line in lines] == sorted(line["time"] for line in lines)
    both = next(line for line in lines if line["frame"] == 43)
    assert both["alignment"]["time_offset"] == pytest.approx(0.5, abs=0.07)
    assert both["infrared_frame"] == pytest.approx(24, abs=1)
    assert np.array(both["alignment"]["matrix"]) @ (100, 80, 1) == pytest.approx([172, 114], abs=3)
    assert [bool(row["box"] and row["infrared_box"]) for row in both["tracks"]] == [True] * 3
    (ann,) = [row for row in lines[-1]["tracks"] if row["name"]]
    assert (lines[-1]["frame"], lines[-1]["infrared_frame"], ann["box"], ann["basis"]) == (None, 40, None, "handover")
    events = [(event["event"], line is lines[-1]) for line in lines for event in line.get("events", [])]
    assert events == [("found", False), ("lost", True)]

    visible, infrared = (np.loadtxt(name, delimiter=",") for name in ("v.txt", "t.txt"))
    assert (len(visible), len(infrared)) == (3 * 45, 3 * 40)
    assert set(visible[-3:, 1]) == set(infrared[-3:, 1])
    assert read("out.mp4")[0][2].shape == (240, 320 + 300, 3)
    assert is_record(Path("flight"))


@pytest.mark.parametrize("side", ["right:200", pytest.param("left:200", marks=pytest.mark.full)])
def test_a_side_by_side_source_counts_everyone_once(track, side):
    times = np.arange(15) / 10
    padded = [np.pad(frame, [(0, 80), (0, 0), (0, 0)]) for frame in film("infrared", times)]
    halves = zip(film("visible", times), padded, strict=True)
    encode("both.mp4", [np.hstack(pair if "right" in side else pair[::-1]) for pair in halves], rate=10)
    result, lines = track("both.mp4", "--infrared", side, *BOXES)
    assert (len(lines), [row["name"] for row in lines[-1]["tracks"]]) == (15, ["ann", None, None]), result.err


def test_a_file_that_cannot_be_read_does_not_stop_the_other_but_is_an_error(track):
    encode("v.mp4", film("visible", np.arange(5) / 10))
    film("infrared", [0])
    Path("t.mp4").write_bytes(b"not a video" * 100)
    result, lines = track("v.mp4", "--infrared", "t.mp4", *BOXES, "--video", "out.mp4")
    assert [(line["frame"], line["infrared_frame"]) for line in lines] == [(k, None) for k in range(1, 6)]
    assert (result.ok, "The infrared camera failed" in result.err, len(read("out.mp4"))) == (False, True, 5)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--infrared", "v.mp4", *BOXES], "--infrared left or right"),
        (["--infrared", "none.mp4", *BOXES], "no file"),
        (["--infrared", "right"], "--detections or --detector"),
        (["--infrared", "right:320", *BOXES], "320 pixels wide"),
        (["--infrared", "right", "--modality", "infrared", *BOXES], "Leave out --modality"),
        (["--infrared", "right", "--infrared-mot", "infrared.txt", "--overwrite", *BOXES], "is an input"),
        (["--infrared", "right", "--mot", "x", "--record", "x", *BOXES], "two outputs"),
        (["--modality", "visible", *BOXES], "Give --infrared SOURCE"),
    ],
)
def test_mistakes_are_refused_with_a_remedy(track, arguments, remedy):
    encode("v.mp4", film("visible", [0]))
    film("infrared", [0])
    result, lines = track("v.mp4", *arguments)
    assert (result.ok, remedy in result.err, lines) == (False, True, []), result.err


def test_one_camera_has_events_and_a_record_too(track):
    encode("v.mp4", film("visible", np.arange(6) / 10))
    result, lines = track("v.mp4", "--modality", "visible", *BOXES[:2], "--record", "flight")
    events = [(line["frame"], event["event"], event["name"]) for line in lines for event in line.get("events", [])]
    assert (len(lines), events) == (6, [(3, "found", "ann"), (6, "lost", "ann")]), result.err
    assert is_record(Path("flight"))


def camera(frames, live=True, refusals=0, then=lambda: None):
    """50 frames a second. It refuses the first attempts to open it, and calls `then` after its last frame."""
    attempts = iter(range(refusals, -1000, -1))

    def read_from(_):
        if next(attempts) > 0:
            raise ReidError("It cannot be opened.")
        for k in range(frames):
            time.sleep(0.02 * live)
            yield SourceFrame(k + 1, k / 50, lambda: np.zeros((4, 4), np.uint8), live)
        then()

    return VideoSource("camera", read_from)


def moments_of(visible, infrared, end=np.inf):
    return list(pairs.TwoSources(Video(visible, 0, end), Video(infrared, 0, end)).moments(lambda: 0))


def test_a_live_camera_that_starts_late_joins_the_others_clock_and_a_silent_one_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(pairs, "_RETRY_SECONDS", 0.3)
    over = threading.Event()
    moments = moments_of(camera(8, then=over.wait), camera(100, refusals=1), end=0.7)
    over.set()
    visible, infrared = ([m[key].time for m in moments if key in m] for key in ("visible", "infrared"))
    assert visible[-1] == pytest.approx(0.14)
    assert 0.25 < infrared[0] <= infrared[-1] < 0.7


def test_a_recording_that_stalls_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(pairs, "SILENCE_SECONDS", 0.1)
    over = threading.Event()
    videos = Video(camera(2, live=False, then=over.wait), 0, np.inf), Video(camera(5, live=False), 0, np.inf)
    with closing(pairs.TwoSources(*videos).moments(lambda: 0)) as moments:
        assert [len(next(moments)) for _ in range(5)] == [2, 2, 1, 1, 1]
        over.set()


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (lambda: (camera(5, refusals=9), camera(5, refusals=9)), "cannot be opened"),
        (lambda: (camera(5), camera(5, live=False)), "two of a kind"),
    ],
)
def test_two_sources_that_cannot_go_together(sources, message):
    with pytest.raises(ReidError, match=message):
        moments_of(*sources())
