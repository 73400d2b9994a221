"""The frame loop: a source through a detector and a tracker, into the outputs.

A recording on disk goes through it as through a pipeline: while one frame is tracked, the next few are decoded and
searched, and the last is drawn and written. A live frame goes through alone, as nothing may make it wait.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import TypeVar

import cv2

from reid_fast.core.errors import ReidError
from reid_fast.core.progress import progress
from reid_fast.core.types import Pixels
from reid_fast.data.preprocess import for_display
from reid_fast.onboard.blas import one_blas_thread
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.tracking.results import Track
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.tracking.two_cameras.tracker import TwoCameraTracker
from reid_fast.onboard.video.annotation import Annotator
from reid_fast.onboard.video.camera import Camera, Summary
from reid_fast.onboard.video.outputs import FrameResult, Sink
from reid_fast.onboard.video.reader import Video, VideoFrame

Stages = dict[str, tuple[float, float]]  # p50 and p99 of each stage's milliseconds
Item = TypeVar("Item")

_READ_AHEAD = 4  # frames


class FrameLoop:
    """What the loops for one camera and for two share. Leaving its `with` block writes whatever is still due.

    Args:
        videos: Where the frames come from.
        cameras: Find the people in them.
        outputs: Where the results go.
    """

    def __init__(self, videos: Sequence[Video], cameras: Sequence[Camera], outputs: Sink) -> None:
        self._videos, self._outputs = videos, outputs
        self._is_on_disk = all(video.source.is_on_disk for video in videos)
        self._before, self._after = Stopwatch(), Stopwatch()  # the stages before the tracker's own, and after them
        self._painter = ThreadPoolExecutor(1, "video output")
        self._unwritten: tuple[Future[None], FrameResult] | None = None  # a result whose picture is being written
        self._cleanup = ExitStack()
        for camera in cameras:
            self._cleanup.callback(camera.close)
        self._cleanup.enter_context(self._painter)
        self._cleanup.callback(self._finish_writing)

    def __enter__(self) -> "FrameLoop":
        self._cleanup.enter_context(one_blas_thread())
        # OpenCV's threads gain as little on a frame as BLAS's, and likewise spin on the cores that the networks need.
        self._cleanup.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def turns(self, frames: Iterator[Item], expect: Callable[[Item], None]) -> Iterator[tuple[Item, bool]]:
        """Each of `frames` in its turn, and whether it is known to be the last. Progress is shown meanwhile.

        Those of a recording on disk are read ahead, and given to `expect` as they are read.
        """
        if self._is_on_disk:
            marked = _reading_ahead(frames, expect, lambda: any(video.stopped for video in self._videos))
        else:
            marked = ((frame, False) for frame in frames)
        return self._cleanup.enter_context(closing(_with_progress(marked, self._expected_frames)))

    def track(self, frame: VideoFrame, camera: Camera, tracker: Tracker | TwoCameraTracker) -> list[Track]:
        """Find the people in a frame, and give them to the tracker."""
        if frame.live:  # waiting for the camera is not a cost
            self._before.restart()
        boxes, scores = camera.look(frame, self._before)
        assert camera.modality  # known from the first frame on
        tracks = tracker.update(camera.pixels, boxes, camera.modality, frame.time, scores, camera.color)
        self._before.restart()
        return tracks

    def write(self, result: FrameResult, draw: Callable[[], Pixels] | None, is_last: bool) -> None:
        """`draw` gives the result's picture. It is called only if that is wanted, and may be in another thread.

        A result's text always follows its picture, so that a frame that has been printed is in the video too.
        """
        self._finish_writing()
        if draw is None or not self._outputs.wants_pictures:
            self._write_text(result, is_last)
        elif self._is_on_disk and not is_last:
            self._unwritten = self._painter.submit(self._write_picture, draw, result.time), result
        else:
            self._write_picture(draw, result.time)
            self._write_text(result, is_last)
        self._before.restart()

    def stages(self, tracker: Tracker | TwoCameraTracker) -> Stages:
        return self._before.percentiles() | tracker.stopwatch.percentiles() | self._after.percentiles()

    def _expected_frames(self) -> int | None:
        return max(filter(None, (video.expected_frames for video in self._videos)), default=None)

    def _finish_writing(self) -> None:
        if self._unwritten:
            (picture, result), self._unwritten = self._unwritten, None
            picture.result()
            self._write_text(result, is_last=False)

    def _write_picture(self, draw: Callable[[], Pixels], seconds: float) -> None:
        self._after.restart()
        self._outputs.write_picture(draw(), seconds)
        self._after.lap("video output")

    def _write_text(self, result: FrameResult, is_last: bool) -> None:
        self._after.restart()
        self._outputs.write_tracks(result, is_last)
        self._after.lap("text output")
        self._after.end_frame()


def track_video(video: Video, camera: Camera, tracker: Tracker, outputs: Sink) -> tuple[Summary, Stages]:
    """Track people until the video ends or is stopped, or no output has a reader left.

    Args:
        video: The frames. The caller closes it.
        camera: Finds the people in them.
        tracker: Follows them.
        outputs: Where the tracks go. The caller closes them.
    """
    annotator = Annotator()

    def draw(picture: Pixels, result: FrameResult) -> Pixels:
        return annotator.draw(for_display(picture, "rgb"), result.tracks, result.time, result.unix_time)

    with FrameLoop([video], [camera], outputs) as loop:
        for frame, is_last in loop.turns(video, camera.expect):
            unix_time = round(time.time(), 3) if frame.live else None
            tracks = loop.track(frame, camera, tracker)
            result = FrameResult(frame.time, tracks, tracker.views, camera.number, unix_time, not camera.is_readable)
            loop.write(result, partial(draw, camera.original, result), is_last)
            if outputs.all_gone:
                break
    return camera.summary(video, video.stopped or outputs.all_gone), loop.stages(tracker)


def _reading_ahead(
    frames: Iterator[Item], expect: Callable[[Item], None], is_stopped: Callable[[], bool]
) -> Iterator[tuple[Item, bool]]:
    """Each frame, and whether it is the last. An error of the source is raised after the frames that came before it."""
    waiting: deque[Item] = deque()
    error: ReidError | None = None
    for turn in itertools.count(1):
        ahead = min(turn, _READ_AHEAD)  # so that the first frame waits only for the second
        try:
            for frame in itertools.islice(frames, ahead + 1 - len(waiting)):
                expect(frame)
                waiting.append(frame)
        except ReidError as raised:
            error = raised
        if not waiting:
            break
        frame = waiting.popleft()
        if is_stopped():
            waiting.clear()
        is_last = not waiting
        yield frame, is_last
        if is_last:
            break
    if error:
        raise error


def _with_progress(frames: Iterator[Item], expected: Callable[[], int | None]) -> Generator[Item, None, None]:
    """The frames. Progress is shown if their number is `expected`, which is known once the source has been opened."""
    first = list(itertools.islice(frames, 1))
    frames, total = itertools.chain(first, frames), expected()
    if total is None:
        yield from frames
        return
    began = time.monotonic()
    with progress("Tracking", total) as report:
        for done, frame in enumerate(frames, 1):
            yield frame
            report(min(done, total), f"{done / (time.monotonic() - began):.1f} frames/s")
