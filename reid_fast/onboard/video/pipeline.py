"""The frame loop: a source through a detector and a tracker, into the outputs."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.progress import progress
from reid_fast.core.types import Boxes, Color, Modality, Pixels
from reid_fast.data.preprocess import for_display, to_intensity
from reid_fast.embedder import Embedder
from reid_fast.onboard.blas import one_blas_thread
from reid_fast.onboard.detection.boxes import Detections
from reid_fast.onboard.detection.mot import MotFile
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.tracking.results import Track
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.tracking.two_cameras.tracker import TwoCameraTracker
from reid_fast.onboard.video.annotation import Annotator
from reid_fast.onboard.video.outputs import FrameResult, Sink
from reid_fast.onboard.video.reader import Video, VideoFrame

logger = logging.getLogger(__name__)

# From a frame's number and pixels to its boxes, and their scores if they have any.
Detect = Callable[[int, Pixels], tuple[Boxes, ArrayLike | None]]
Stages = dict[str, tuple[float, float]]  # p50 and p99 of each stage's milliseconds
Item = TypeVar("Item")


def boxes_from_file(file: MotFile) -> Detect:
    def detect(number: int, _: Pixels) -> tuple[Boxes, ArrayLike | None]:
        boxes, scores = file(number)
        return boxes, scores if file.has_scores else None

    return detect


def boxes_from_detector(detector: Callable[[Pixels, Color], Detections], color: Color) -> Detect:
    return lambda _, pixels: detector(pixels, color)


class Summary(NamedTuple):
    """Of one camera."""

    frames: int
    dropped: int  # never worked on: a newer live frame came first, or the decoder found them damaged
    unreadable: int  # of `frames`, those in which nobody could be looked for
    last_number: int | None  # of the source's last frame, or None if it was not read to its end


class Camera:
    """Makes one camera's frames ready for a tracker, and finds the people in them.

    Where a frame cannot be used, such as a camera's menu, the one before it stays.

    Args:
        model: The tracker's.
        detect: Finds the people in a frame.
        modality: The video's. None where the model and the first frame leave no doubt.
        color: "black-hot" for a thermal camera that shows hot as dark.
        every: Detect in one of this many frames. Between them, tracks are carried on by their motion.
        frame_number: Gives the number to report for a frame, from its place in the source.

    Attributes:
        original: The picture as the source gave it, to draw on.
        pixels: For the detector and the tracker, with false colour turned back into intensity.
    """

    original: Pixels
    pixels: Pixels

    def __init__(
        self,
        model: Embedder,
        detect: Detect,
        modality: Modality | None,
        color: Color = "rgb",
        every: int = 1,
        frame_number: Callable[[int], int] = int,
    ) -> None:
        self.modality, self.color = modality, color
        self.is_readable = False  # whether the last frame was
        self._model, self._detect, self._every, self._frame_number = model, detect, every, frame_number
        self._frames = self._unreadable_frames = self._next_detection = 0
        self._first_place = self._last_place = 0  # in the source

    @property
    def number(self) -> int:
        """To report for the last frame."""
        return self._frame_number(self._last_place)

    def look(self, frame: VideoFrame, stopwatch: Stopwatch) -> tuple[Boxes | None, ArrayLike | None]:
        """Move on to this frame, and give its boxes and scores. Both are None if the detector did not run."""
        self._read(frame)
        stopwatch.lap("decoding")
        found: tuple[Boxes | None, ArrayLike | None] = None, None
        if self.is_readable and self._frames >= self._next_detection:
            found = self._detect(frame.number, self.pixels)
            self._next_detection = self._frames + self._every
            stopwatch.lap("detection")
        stopwatch.end_frame()
        self._frames += 1
        self._first_place, self._last_place = self._first_place or frame.number, frame.number
        return found

    def summary(self, video: Video, was_cut_short: bool) -> Summary:
        frames_before = max(self._first_place - 1, 0) if video.start else 0
        read_to_end = not was_cut_short and video.end == math.inf
        dropped = self._last_place - frames_before - self._frames
        return Summary(self._frames, dropped, self._unreadable_frames, self._last_place if read_to_end else None)

    def _read(self, frame: VideoFrame) -> None:
        """If the very first frame cannot be used, the source is wrong, which is an error."""
        try:
            self.original = frame.pixels
            self.modality = self._model.modality_of([self.original], self.modality, "--modality")
            self.pixels = to_intensity(self.original, self.color) if self.modality == "infrared" else self.original
        except ReidError as error:
            if not self._frames:
                raise
            if self.is_readable:
                logger.warning(f"From frame {frame.number}, nobody is looked for until a frame can be read. {error}")
            self._unreadable_frames += 1
            self.is_readable = False
        else:
            self.is_readable = True


class FrameLoop:
    """What the loops for one camera and for two share: writing each result, and timing the stages around the tracker.

    Args:
        outputs: Where the results go.
    """

    def __init__(self, outputs: Sink) -> None:
        self._outputs = outputs
        self._before, self._after = Stopwatch(), Stopwatch()  # the stages before the tracker's own, and after them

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
        """`draw` gives the result's picture, and is called only if that is wanted."""
        self._after.restart()
        if draw and self._outputs.wants_pictures:
            self._outputs.write_picture(draw(), result.time)
            self._after.lap("video output")
        self._outputs.write_tracks(result, is_last)
        self._after.lap("text output")
        self._after.end_frame()
        self._before.restart()

    def stages(self, tracker: Tracker | TwoCameraTracker) -> Stages:
        return self._before.percentiles() | tracker.stopwatch.percentiles() | self._after.percentiles()


@one_blas_thread()
def track_video(video: Video, camera: Camera, tracker: Tracker, outputs: Sink) -> tuple[Summary, Stages]:
    """Track people until the video ends or is stopped, or no output has a reader left.

    Args:
        video: The frames. The caller closes it.
        camera: Finds the people in them.
        tracker: Follows them.
        outputs: Where the tracks go. The caller closes them.
    """
    loop, annotator = FrameLoop(outputs), Annotator()

    def draw(result: FrameResult) -> Pixels:
        return annotator.draw(for_display(camera.original, "rgb"), result.tracks, result.time, result.unix_time)

    with closing(with_progress(marking_the_last(video, [video]), lambda: video.expected_frames)) as frames:
        for frame, is_last in frames:
            unix_time = round(time.time(), 3) if frame.live else None
            tracks = loop.track(frame, camera, tracker)
            result = FrameResult(frame.time, tracks, tracker.views, camera.number, unix_time, not camera.is_readable)
            loop.write(result, partial(draw, result), is_last)
            if outputs.all_gone:
                break
    return camera.summary(video, video.stopped or outputs.all_gone), loop.stages(tracker)


def marking_the_last(frames: Iterator[Item], videos: Sequence[Video]) -> Iterator[tuple[Item, bool]]:
    """Each frame, and whether it is known to be the last. Only files are read ahead, as they keep nobody waiting."""
    if not all(video.source.files and video.source.files[0].is_file() for video in videos):
        yield from ((frame, False) for frame in frames)
        return
    frame = next(frames, None)
    while frame is not None:
        try:
            following = next(frames, None)
        except ReidError:
            yield frame, True
            raise
        yield frame, following is None
        frame = following


def with_progress(frames: Iterator[Item], expected: Callable[[], int | None]) -> Generator[Item, None, None]:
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
