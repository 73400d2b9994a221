"""The frame loop works ahead on a recording, and gives what it would give frame by frame."""

import threading
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import reid_fast
from reid_fast import ReidError
from tests.doubles import ColourModel, patch

pytest.importorskip("av")

from reid_fast.onboard.video.camera import Camera
from reid_fast.onboard.video.frames import SourceFrame, VideoSource
from reid_fast.onboard.video.pipeline import track_video
from reid_fast.onboard.video.reader import Video

FRAMES, PATIENCE = 14, 20  # seconds


class Log:
    """A sink that notes what it is given, in order."""

    all_gone = False

    def __init__(self, wants_pictures=False, on_result=lambda result: None):
        self.wants_pictures, self._on_result = wants_pictures, on_result
        self.order, self.results, self.last_numbers = [], [], []

    def write_picture(self, picture, time):
        self.order.append(("picture", int(picture[-1, -1, 0])))

    def write_tracks(self, result, is_last=False):
        self.order.append(("text", result.number))
        self.results.append(result)
        self.last_numbers += [result.number] * is_last
        self._on_result(result)


def walker(number, pixels):
    assert pixels[-1, -1, 0] == number
    return np.array([[10.0 + number, 20, 30 + number, 60]]), None


@pytest.fixture
def folder(tmp_path):
    """Each frame's level is its number."""
    for number in range(1, FRAMES + 1):
        Image.fromarray(patch((number,) * 3, (160, 240))).save(tmp_path / f"{number}.png")
    return tmp_path


def follow(video, sink, detect=walker, **options):
    model = ColourModel()
    with closing(video):
        track_video(video, Camera(model, detect, "visible", **options), reid_fast.Tracker(model), sink)
    return sink


@pytest.mark.parametrize(("every", "searched"), [(1, [1, 2, 3, 4, 5, 6, *range(9, 15)]), (3, [1, 4, 9, 12])])
def test_working_ahead_changes_no_result_even_around_unreadable_frames(folder, every, searched):
    for number in (7, 8):
        (folder / f"{number}.png").write_bytes(b"damaged")
    in_turn, ahead = (follow(reid_fast.read_video(folder), Log(), every=every, workers=count) for count in (0, 2))
    assert [result.tracks for result in ahead.results] == [result.tracks for result in in_turn.results]
    assert [result.number for result in ahead.results if not result.tracks[0].predicted] == searched
    assert ahead.last_numbers == [FRAMES]


def test_two_frames_of_a_recording_are_searched_at_once(folder):
    both = threading.Barrier(2, timeout=PATIENCE)

    def detect(number, pixels):
        if number in (8, 9):
            both.wait()
        return walker(number, pixels)

    assert len(follow(reid_fast.read_video(folder), Log(), detect, workers=2).results) == FRAMES


def test_each_frames_text_follows_its_own_picture(folder):
    log = follow(reid_fast.read_video(folder), Log(wants_pictures=True), workers=2)
    assert log.order == [(kind, number) for number in range(1, FRAMES + 1) for kind in ("picture", "text")]


def test_a_stop_gives_up_the_frames_that_were_read_ahead(folder):
    video = reid_fast.read_video(folder)
    log = follow(video, Log(on_result=lambda result: result.number == 6 and video.stop()), workers=2)
    assert (len(log.results), log.last_numbers) == (7, [7])


def source_of(frames, files=()):
    return Video(VideoSource("test", lambda start: frames, files), 0, np.inf)


def frame_numbered(number, live=False):
    return SourceFrame(number, number / 30, lambda: patch((number,) * 3, (160, 240)), live)


def test_the_frames_before_a_sources_error_are_all_written(folder):
    def frames():
        yield from map(frame_numbered, range(1, 10))
        raise ReidError("torn")

    log = Log(wants_pictures=True)
    with pytest.raises(ReidError, match="torn"):
        follow(source_of(frames(), [folder / "1.png"]), log, workers=2)
    assert (len(log.results), log.last_numbers) == (9, [9])


def test_a_live_frame_is_written_before_the_next_one_comes():
    written = threading.Semaphore(0)

    def frames():
        for number in range(1, 6):
            yield frame_numbered(number, live=True)
            assert written.acquire(timeout=PATIENCE)
        video.stop()

    video = source_of(frames())
    log = follow(video, Log(wants_pictures=True, on_result=lambda result: written.release()), workers=2)
    assert [result.number for result in log.results] == [1, 2, 3, 4, 5]
