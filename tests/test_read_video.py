"""`reid_fast.read_video`, and starting and ending at a time."""

import gc
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reid_fast
from reid_fast import ReidError
from tests.doubles import ColourModel
from tests.helpers import python

av = pytest.importorskip("av")

from reid_fast.onboard.video import decoding  # noqa: E402
from reid_fast.onboard.video.sources import find_source  # noqa: E402
from tests.videos import encode, live_stream, needs_gstreamer, shades  # noqa: E402

COUNT = 200
X264 = "keyint=12:scenecut=0:b-adapt=0"


def moving(count=COUNT):
    texture = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    return [np.roll(texture, (k // 3, k), (0, 1)) for k in range(count)]


def h264(path, parameters=X264, **settings):
    return encode(str(path), moving(), options={"x264-params": parameters, "preset": "veryfast"}, **settings)


def joined(path):
    data = Path(h264(path)).read_bytes()
    path.write_bytes(data + data)


def cut_between_keyframes(path):
    data = Path(h264(path)).read_bytes()
    path.write_bytes(data[len(data) // 188 // 9 * 188 :])


def trimmed(path):
    """As a phone trims a clip: the frames before time 0 stay in the file, and an edit list hides them."""
    h264(path, ticks=range(-5, COUNT - 5))


# How to write each kind of file, and whether its packets tell enough for the decoder to pass them by.
KINDS = {
    "b-frames.mp4": (h264, True),
    "b-frames.mkv": (h264, True),
    "open-gop.mp4": (lambda path: h264(path, X264 + ":open-gop=1"), True),
    "intra-refresh.ts": (lambda path: h264(path, X264 + ":intra-refresh=1:bframes=0"), True),
    "uneven.mp4": (lambda path: h264(path, ticks=[k + k * k // 100 for k in range(COUNT)]), True),
    "trimmed.mp4": (trimmed, True),
    "joined.ts": (joined, True),
    "cut.ts": (cut_between_keyframes, True),
    "raw.h264": (lambda path: h264(path, X264 + ":bframes=0"), True),
    "jpeg.avi": (lambda path: encode(str(path), moving(), "mjpeg", "yuvj420p"), True),
    "vp8.webm": (lambda path: encode(str(path), moving(), "libvpx", options={"g": "12"}), True),
    "mpeg2.ts": (lambda path: encode(str(path), moving(), "mpeg2video", options={"g": "12", "bf": "2"}), True),
    "b-frames.avi": (h264, False),
    "b-frames.h264": (h264, False),
    "one-keyframe.mp4": (lambda path: h264(path, "keyint=infinite:scenecut=0"), False),
}


def described(frames):
    return [(frame.number, frame.time, hash(frame.pixels.tobytes())) for frame in frames]


@pytest.mark.parametrize(("kind", "fps"), [*((kind, None) for kind in KINDS), ("uneven.mp4", 7)])
def test_a_part_has_the_numbers_times_and_pixels_of_the_whole(tmp_path, kind, fps):
    write, can_skip = KINDS[kind]
    write(path := tmp_path / kind)
    whole = described(reid_fast.read_video(path, fps=fps))
    for first in [1, 35, 48, 102, 103, 108, len(whole) - 20, len(whole) - 1]:
        start, end = round(whole[first][1], 4), whole[first + 15][1] if first + 15 < len(whole) else None
        assert described(reid_fast.read_video(path, start, end, fps)) == whole[first : first + 15]
    decoded = len(list(find_source(str(path), fps).read_from(whole[-1][1])))
    assert decoded < 70 if can_skip else decoded == len(whole)


def test_a_group_of_pictures_that_is_too_large_to_hold_is_decoded(tmp_path, monkeypatch):
    whole = described(reid_fast.read_video(path := h264(tmp_path / "clip.mp4")))
    monkeypatch.setattr(decoding, "_MAX_GROUP_BYTES", 10)
    assert described(reid_fast.read_video(path, 6)) == whole[150:]


def test_a_named_pipe_can_start_late(tmp_path):
    data = Path(h264(tmp_path / "clip.ts")).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    assert described(reid_fast.read_video(pipe, 6)) == described(reid_fast.read_video(tmp_path / "clip.ts"))[150:]


def test_of_a_folder_only_the_files_in_the_range_are_read(tmp_path):
    for number in range(1, 7):
        (tmp_path / f"{number}.png").write_text("not a picture")
    Image.new("L", (4, 4), 9).save(tmp_path / "4.png")
    video = reid_fast.read_video(tmp_path, 1, 2, fps=2)
    damaged, sound = video
    assert (damaged.number, sound.number, sound.time, video.expected_frames) == (3, 4, 1.5, 2)
    sound.pixels[0, 0] += 1  # the array is the caller's
    assert sound.pixels[0, :2].tolist() == [10, 9]
    with pytest.raises(ReidError, match=r"3\.png cannot be read"):
        _ = damaged.pixels


@needs_gstreamer("videotestsrc")
def test_a_recorded_pipeline_can_start_late():
    frames = reid_fast.read_video("videotestsrc num-buffers=9 ! video/x-raw,framerate=4/1", 1, 1.5)
    assert [(frame.number, frame.time) for frame in frames] == [(5, 1), (6, 1.25)]


def test_a_live_source_can_end_but_not_start_late():
    with live_stream() as stream:
        frames = list(reid_fast.read_video(stream, end=1))
        assert (frames[-1].number, frames[-1].live) == (25, True)
        with pytest.raises(ReidError, match="is live"):
            next(reid_fast.read_video(stream, start=1))


def test_a_live_source_that_is_lost_still_ends_on_time():
    with live_stream() as stream:
        next(video := reid_fast.read_video(stream, end=2))
    assert list(video)[-1].number == 40


@pytest.fixture
def clip(tmp_path):
    return encode(str(tmp_path / "clip.mp4"), shades(20))


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (-1, None, "0 or more"),
        (float("nan"), None, "0 or more"),
        (0.5, 0.5, "not after the start"),
        (0, float("nan"), "not after the start"),
        (0.01, 0.02, "no frame from 0.01 s to 0.02 s"),
        (5, None, "is at 0.76 s"),
    ],
)
def test_a_range_without_frames_is_an_error(clip, start, end, cause):
    with pytest.raises(ReidError, match=cause):
        list(reid_fast.read_video(clip, start, end))


@pytest.mark.parametrize(("start", "end", "count"), [(0, None, 20), (0.2, None, 15), (0.2, 0.4, 5), (0.21, 9, 14)])
def test_the_number_of_frames_is_known_from_the_first(clip, start, end, count):
    video = reid_fast.read_video(clip, start, end)
    assert (len(list(video)), video.expected_frames) == (count, count)


def test_a_frame_goes_wherever_an_array_does(clip):
    frame = next(reid_fast.read_video(clip, 0.4))
    (track,) = reid_fast.Tracker(ColourModel()).update(frame, [[5, 5, 25, 45]], "visible", time=frame.time)
    assert (track.box, np.asarray(frame) is frame.pixels) == ((5, 5, 25, 45), True)


def is_open(path):
    return any(os.path.realpath(link) == path for link in Path("/proc/self/fd").iterdir())


def test_the_file_is_closed_however_the_loop_ends(clip):
    with reid_fast.read_video(clip) as video:
        next(video)
        assert is_open(clip)
    assert (is_open(clip), list(video)) == (False, [])
    gc.disable()
    try:
        for _ in reid_fast.read_video(clip):
            break
        assert not is_open(clip)
    finally:
        gc.enable()


def test_another_thread_can_stop_a_live_source():
    with live_stream() as stream, reid_fast.read_video(stream) as video:
        threading.Timer(0.3, video.stop).start()
        began = time.monotonic()
        for _ in video:
            assert time.monotonic() - began < 60
    assert video.stopped


def test_it_needs_no_torch_and_a_video_left_open_does_not_hold_up_the_exit(clip):
    program = f"""
import sys, reid_fast
assert "av" not in sys.modules
next(video := reid_fast.read_video({clip!r}))
assert "torch" not in sys.modules
"""
    result = python("-c", program)
    assert (result.returncode, result.stderr) == (0, "")
