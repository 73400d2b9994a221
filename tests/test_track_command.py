"""`reid-fast track` and its outputs."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from reid_fast import ReidError
from tests.doubles import constant_detector
from tests.helpers import SHARED, environment, needs_real_data, python

av = pytest.importorskip("av")

from reid_fast.onboard.video.outputs import VideoWriter  # noqa: E402
from tests.videos import encode, live_stream, read, shades  # noqa: E402

BOXES = "--modality", "visible", "--detections", "det.txt"


@pytest.fixture
def clip(tmp_path):
    (tmp_path / "det.txt").write_text("".join(f"{k},-1,{k},5,20,40,0.75\n" for k in range(1, 9) if k != 4))
    return encode(str(tmp_path / "a:clip.mp4"), shades(8))


@pytest.fixture
def start(bundles, tmp_path):
    """Starts `track` in a process of its own, with pipes for both of its streams."""

    def started(*arguments):
        command = [sys.executable, "-m", "reid_fast", "track", bundles["fp32"], *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, text=True, env=environment(), **pipes)

    return started


def parsed(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_track_writes_all_three_outputs(cli, bundles, clip, tmp_path):
    result = cli("track", bundles["fp32"], clip, *BOXES, "--mot", "out.txt", "--video", "out.mp4")
    assert result.ok, result.err
    track = {"id": 1, "box": [4, 4, 24, 44], "confidence": 0.75, "predicted": False}
    track |= dict.fromkeys(("name", "basis", "nearest", "score", "reason"))
    assert parsed(result.out)[3:5] == [
        {"frame": 4, "time": 0.12, "tracks": []},
        {"frame": 5, "time": 0.16, "tracks": [track]},
    ]
    assert (tmp_path / "out.txt").read_text().splitlines()[-4] == "5,1,5.00,5.00,20.00,40.00,0.75,-1,-1,-1"
    assert [frame[:2] for frame in read("out.mp4")] == [frame[:2] for frame in read(clip)]
    assert all(word in result.err for word in ("p99", "decoding", "camera motion", "video output"))


def test_a_part_of_a_video_keeps_the_numbers_and_times_of_the_whole(cli, bundles, clip):
    options = "--start", "0.16", "--end", "0:00:00.28", "--mot", "out.txt", "--video", "out.mp4"
    result = cli("track", bundles["fp32"], clip, *BOXES, *options)
    lines = [(line["frame"], line["time"], line["tracks"][0]["box"][0]) for line in parsed(result.out)]
    assert lines == [(5, 0.16, 4), (6, 0.2, 5), (7, 0.24, 6)]
    assert [line[:8] for line in Path("out.txt").read_text().splitlines()] == [f"{k},1,{k}.00" for k in (5, 6, 7)]
    assert [frame[1] for frame in read("out.mp4")] == [0, 0.04, 0.08]
    assert ("Tracked 3 frames." in result.err, "goes on to frame" in result.err) == (True, False)
    to_the_end = cli("track", bundles["fp32"], clip, *BOXES, "--start", "0.16").err
    assert ("Tracked 4 frames." in to_the_end, "goes on to frame" in to_the_end) == (True, False)


def test_an_hd_video_says_how_its_colours_are_coded(tmp_path):
    with closing(VideoWriter(tmp_path / "out.mp4")) as writer:
        writer.write(np.full((720, 1280, 3), (30, 200, 60), np.uint8), 0)
    with av.open(tmp_path / "out.mp4") as container:
        assert next(container.decode()).colorspace == 5  # BT.601
    np.testing.assert_allclose(read(tmp_path / "out.mp4")[0][2][9, 9], (30, 200, 60), atol=3)


def test_a_terminal_shows_a_bar_below_whole_lines_of_json(bundles, clip, tmp_path):
    ours, terminal = os.openpty()
    command = [sys.executable, "-m", "reid_fast", "track", bundles["fp32"], clip, *BOXES]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(TERM="xterm"), stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as screen, suppress(OSError):  # a terminal's end is an error
            while True:
                shown += screen.read(4096)
    # What stays on a line is what came after it was last erased.
    lines = [line.split("\x1b[2K")[-1] for line in shown.decode().split("\r\n")]
    assert [json.loads(line)["frame"] for line in lines if '"frame"' in line] == list(range(1, 9))
    assert b"8/8" in shown


def test_the_graph_of_the_videos_modality_is_opened_before_the_first_frame(cli, made, clip, monkeypatch):
    bundle, opened = made.bundle("tfcnet", "fp32"), []

    def before_the_first_frame(model, *_, **__):
        opened.extend(graph.modalities for graph in model._runners)
        raise ReidError("Far enough.")

    monkeypatch.setattr("reid_fast.Tracker", before_the_first_frame)
    assert "Far enough" in cli("track", bundle, clip, *BOXES).err
    assert [list(modalities) for modalities in opened] == [["visible"]]


def test_boxes_without_scores_are_followed_between_the_detectors_frames(cli, bundles, tmp_path):
    clip = encode(str(tmp_path / "clip.mp4"), shades(20))
    Path("det.txt").write_text("".join(f"{k},-1,{2 * k},5,20,40\n" for k in range(1, 21)))
    lines = parsed(cli("track", bundles["fp32"], clip, *BOXES, "--every", 3).out)
    tracks = [track for line in lines for track in line["tracks"]]
    assert [(t["id"], t["predicted"], t["confidence"]) for t in tracks] == [(1, k % 3 > 0, None) for k in range(20)]
    assert tracks[17]["box"] == pytest.approx([35, 4, 55, 44], abs=1.5)  # last seen at 31


@pytest.mark.parametrize(("options", "expected"), [([], [(1, False), (2, True)]), (["--no-hidden"], [(1, False)])])
def test_someone_behind_another_is_predicted_unless_that_is_refused(cli, bundles, tmp_path, options, expected):
    clip = encode(str(tmp_path / "clip.mp4"), shades(1) * 10, rate=10)
    in_front, behind = (f"{k},-1,25,12,30,40\n" for k in range(1, 11)), (f"{k},-1,35,8,14,30\n" for k in range(1, 10))
    Path("det.txt").write_text("".join([*in_front, *behind]))
    last = parsed(cli("track", bundles["fp32"], clip, *BOXES, *options).out)[-1]
    assert [(track["id"], track["predicted"]) for track in last["tracks"]] == expected


@pytest.mark.parametrize(("option", "name"), [("--mot", "out.txt"), ("--video", "out.mkv")])
def test_an_earlier_output_is_replaced_only_when_asked(cli, bundles, clip, option, name):
    Path(name).write_bytes(earlier := b"earlier" * 10**4)
    assert "Add --overwrite" in cli("track", "no model is loaded", clip, *BOXES, option, name).err
    assert Path(name).read_bytes() == earlier
    assert cli("track", bundles["fp32"], clip, *BOXES, option, name, "--overwrite").ok
    assert b"earlier" not in Path(name).read_bytes()


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("a:clip.mp4", "a:clip.mp4"),
        ("file://{}/a%3Aclip.mp4", "a:clip.mp4"),
        ("FILE://localhost{}/a:clip.mp4", "hard.txt"),
        ('filesrc location="a:clip.mp4" ! decodebin', "a:clip.mp4"),
        ("uridecodebin uri=file://{}/a:clip.mp4", "a:clip.mp4"),
        ("multifilesrc location=frames/%d.png ! pngdec", "frames/1.png"),
        ("frames", "frames/1.png"),
        ("frames", "det.txt"),
        ("frames", "team.db"),
        ("frames", "team.db-journal"),
        ("frames", "bundle/weights.safetensors"),
    ],
)
def test_an_input_is_never_replaced(cli, clip, tmp_path, source, output):
    for name in ("frames/1.png", "bundle/weights.safetensors", "team.db"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("earlier")
    Path("hard.txt").hardlink_to(clip)
    options = "--gallery", "team.db", "--mot", output, "--overwrite"
    assert "an input of this command" in cli("track", "bundle", source.format(tmp_path), *BOXES, *options).err


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("a:clip.mp4", ["--detections", "det.txt"], "Set --modality"),
        ("a:clip.mp4", [], "either --detections or --detector"),
        ("a:clip.mp4", [*BOXES, "--video", "out.gif"], ".mp4 or .mkv"),
        ("a:clip.mp4", [*BOXES, "--video", "nowhere/out.mp4"], "a folder that exists"),
        ("a:clip.mp4", [*BOXES, "--gallery", "none.db"], "There is no gallery"),
        ("a:clip.mp4", [*BOXES, "--fps", "nan"], "Correct --fps"),
        ("a:clip.mp4", [*BOXES, "--start", "1:75"], "is not a time"),
        ("a:clip.mp4", [*BOXES, "--start", "1:15"], "Give an earlier start"),
        ("broken.mp4", BOXES, "cannot be read as video"),
        ("nothing.mp4", BOXES, "There is no file, folder or camera"),
    ],
)
def test_a_mistake_leaves_earlier_output_alone(cli, bundles, clip, tmp_path, source, options, cause):
    for name in ("out.txt", "broken.mp4"):
        (tmp_path / name).write_text("earlier")
    assert cause in cli("track", bundles["fp32"], source, "--mot", "out.txt", "--overwrite", *options).err
    assert (tmp_path / "out.txt").read_text() == "earlier"


@pytest.mark.parametrize(
    "arguments",
    [
        ["rtsp://pilot:secret@127.0.0.1:1/a", "a:clip.mp4"],
        ["bundle", "a:clip.mp4", "--video", "rtsp://127.0.0.1:1/a?pw=a@secret"],
        ["bundle", "rtspsrc", "location=rtsp://pilot:secret@127.0.0.1:1/a", "user-pw=secret", "!", "decodebin"],
    ],
)
def test_a_url_in_the_wrong_place_does_not_show_its_password(cli, clip, arguments):
    error = cli("track", *arguments, *BOXES).err
    assert ("rtsp://" in error, "secret" in error) == (True, False)


def test_false_colour_is_drawn_as_it_came_and_an_odd_frame_ends_nothing(cli, bundles, clip):
    heat = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8), (160, 120))
    thermal = cv2.applyColorMap(heat, cv2.COLORMAP_JET)[..., ::-1]
    menu = cv2.resize(np.random.default_rng(1).integers(0, 256, (12, 16, 3), np.uint8), (160, 120))
    Path("frames").mkdir()
    for number, picture in enumerate([thermal, thermal, menu, thermal, thermal, thermal], 1):
        Image.fromarray(picture).save(f"frames/{number}.png")
    Path("frames/4.png").write_bytes(b"cut short")
    command = "track", bundles["fp32"], "frames", "--modality", "infrared", "--detections", "det.txt"
    result = cli(*command, "--video", "out.mp4")
    lines = parsed(result.out)
    assert (result.ok, [line["frame"] for line in lines if line.get("unreadable")]) == (True, [3, 4])
    assert [(t["id"], t["predicted"]) for line in lines[2:5] for t in line["tracks"]] == [(1, True)] * 2 + [(1, False)]
    assert np.median(np.abs(read("out.mp4")[0][2].astype(int) - thermal)) < 10
    Path("frames/3.png").replace("frames/1.png")
    assert "palette" in cli(*command).err


def test_sigterm_closes_the_outputs_of_a_live_stream(start, tmp_path):
    detector = constant_detector(tmp_path / "d.onnx", [np.tile([10, 10, 30, 50, 0.9, 0], (9, 1))])
    options = "--modality", "visible", "--detector", detector, "--mot", "out.txt", "--video", "out.mp4"
    with live_stream() as stream, start(stream, *options) as process:
        lines = [process.stdout.readline() for _ in range(3)]
        process.send_signal(signal.SIGTERM)
        lines += process.stdout.readlines()
        assert process.wait() == 0, process.stderr.read()
    assert json.loads(lines[-1])["unix_time"] == pytest.approx(time.time(), abs=60)
    assert len(read(tmp_path / "out.mp4")) >= len((tmp_path / "out.txt").read_text().splitlines()) == len(lines)


KILLED_WRITERS = """
import os, pathlib, numpy
from reid_fast.onboard.video.outputs import VideoWriter

writers = {(fps, kind): VideoWriter(pathlib.Path(f"{fps}.{kind}")) for fps in (0.2, 1, 30) for kind in ("mp4", "mkv")}
for (fps, _), writer in writers.items():
    for index in range(20):
        writer.write(numpy.full((48, 64, 3), index, "u1"), index / fps)
os.kill(os.getpid(), 9)
"""


def test_a_killed_video_plays_to_within_a_second_of_its_end(tmp_path):
    assert python("-c", KILLED_WRITERS, cwd=tmp_path).returncode == -signal.SIGKILL
    last_times = {path.name: read(path)[-1][1] for path in tmp_path.iterdir()}
    ends = {"0.2": 95, "1": 18, "30": 0.6}  # the last frames given were at 95, 19 and 0.633 seconds
    assert last_times == {f"{fps}.{kind}": end for fps, end in ends.items() for kind in ("mp4", "mkv")}


def test_the_files_carry_on_without_a_reader_of_any_pipe(start, clip, tmp_path):
    with start(clip, *BOXES, "--mot", "/dev/stdout", "--video", "out.mp4") as process:
        process.stdout.close()
        process.stderr.close()
    assert (process.returncode, len(read(tmp_path / "out.mp4"))) == (0, 8)


def test_with_no_reader_and_no_files_it_stops_quietly(start, clip, tmp_path):
    with live_stream() as stream, start(stream, *BOXES) as process:
        process.stdout.close()
        messages = process.stderr.read()
    assert (process.returncode, [word for word in ("Error", "Tracked", "Exception") if word in messages]) == (0, [])


def test_a_video_goes_into_a_named_pipe(start, clip, tmp_path):
    os.mkfifo(pipe := tmp_path / "out.mkv")
    with start(clip, *BOXES, "--video", pipe, "--mot", os.devnull) as process:
        assert (len(read(pipe)), process.wait()) == (8, 0)


@needs_real_data
@pytest.mark.parametrize(
    ("case", "arguments", "expected"),
    [
        ("boxes-every-8th-frame", ["frames"], dict.fromkeys(range(1, 34, 8), 1)),
        ("no-overlap-2fps", ["frames", "--fps", 2], dict.fromkeys(range(1, 7), 1)),
        ("lone-return", ["clip.mkv"], dict.fromkeys([*range(1, 16), *range(46, 61)], 1)),
        ("stranger-takes-id", ["clip.mkv"], dict.fromkeys(range(1, 16), 1) | dict.fromkeys(range(19, 49), 2)),
    ],
)
def test_the_reported_cases_get_the_right_ids(cli, bundles, case, arguments, expected):
    """`test_tracker.py` has a generated equivalent of each."""
    folder, (source, *options) = SHARED.parent / "cases" / case, arguments
    boxes = "--modality", "visible", "--detections", folder / "det.txt"
    lines = parsed(cli("track", bundles["fp32"], folder / source, *boxes, *options).out)
    found = [(line["frame"], track["id"]) for line in lines for track in line["tracks"]]
    assert found == list(expected.items())
