"""The frame loop: a source through a detector and a tracker, into the outputs."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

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
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.video.outputs import Outputs
from reid_fast.onboard.video.reader import Video, VideoFrame

logger = logging.getLogger(__name__)

# From a frame's number and pixels to its boxes, and their scores if they have any.
Detect = Callable[[int, Pixels], tuple[Boxes, ArrayLike | None]]


def boxes_from_file(file: MotFile) -> Detect:
    def detect(number: int, _: Pixels) -> tuple[Boxes, ArrayLike | None]:
        boxes, scores = file(number)
        return boxes, scores if file.has_scores else None

    return detect


def boxes_from_detector(detector: Callable[[Pixels, Color], Detections], color: Color) -> Detect:
    return lambda _, pixels: detector(pixels, color)


class Summary(NamedTuple):
    frames: int
    dropped: int  # never worked on: a newer live frame came first, or the decoder found them damaged
    unreadable: int  # of `frames`, those in which nobody could be looked for
    last_number: int | None  # of the source's last frame, or None if it was not read to its end
    milliseconds: dict[str, tuple[float, float]]  # p50 and p99, by stage


@one_blas_thread()
def track_video(
    video: Video,
    detect: Detect,
    tracker: Tracker,
    outputs: Outputs,
    modality: Modality | None,
    color: Color = "rgb",
    every: int = 1,
    frame_number: Callable[[int], int] = int,
) -> Summary:
    """Track people until the video ends or is stopped, or no output has a reader left.

    Args:
        video: The frames. The caller closes it.
        detect: Finds the people in a frame.
        tracker: Follows them.
        outputs: Where the tracks go. The caller closes them.
        modality: The video's. None where the model and the first frame leave no doubt.
        color: "black-hot" for a thermal camera that shows hot as dark.
        every: Detect in one of this many frames. Between them, tracks are carried on by their motion.
        frame_number: Gives the number to report for a frame, from its place in the source.
    """
    current = _CurrentPicture(tracker, modality, color)
    before, after = Stopwatch(), Stopwatch()  # the stages before the tracker's own, and after them
    count = first_number = last_number = next_detection = 0
    with closing(_with_progress(video)) as frames:
        for frame in frames:
            if frame.live:  # waiting for the camera is not a cost
                before.restart()
            unix_time = round(time.time(), 3) if frame.live else None
            is_readable = current.advance(frame)
            before.lap("decoding")
            boxes = scores = None
            if is_readable and count >= next_detection:
                boxes, scores = detect(frame.number, current.pixels)
                next_detection = count + every
                before.lap("detection")
            before.end_frame()

            tracks = tracker.update(current.pixels, boxes, current.modality, frame.time, scores, color)

            after.restart()
            if outputs.wants_pictures:
                outputs.write_picture(for_display(current.original, "rgb"), frame.time, tracks, unix_time)
                after.lap("video output")
            more = {"unix_time": unix_time} if unix_time else {}
            if not is_readable:
                more["unreadable"] = True
            outputs.write_text(frame_number(frame.number), frame.time, tracks, **more)
            after.lap("text output")
            after.end_frame()
            count, first_number, last_number = count + 1, first_number or frame.number, frame.number
            if outputs.all_gone:
                break
            before.restart()
    stages = before.percentiles() | tracker.stopwatch.percentiles() | after.percentiles()
    frames_before = max(first_number - 1, 0) if video.start else 0
    read_to_end = not (video.stopped or outputs.all_gone) and video.end == math.inf
    dropped = last_number - frames_before - count
    return Summary(count, dropped, current.unreadable_frames, last_number if read_to_end else None, stages)


def _with_progress(video: Video) -> Generator[VideoFrame, None, None]:
    """The video's frames. Progress is shown if it states its length, which is known once it has been opened."""
    first = list(itertools.islice(video, 1))
    frames, total = itertools.chain(first, video), video.expected_frames
    if total is None:
        yield from frames
        return
    began = time.monotonic()
    with progress("Tracking", total) as report:
        for done, frame in enumerate(frames, 1):
            yield frame
            report(min(done, total), f"{done / (time.monotonic() - began):.1f} frames/s")


class _CurrentPicture:
    """The picture to work on. Where a frame cannot be used, such as a camera's menu, the one before it stays.

    Attributes:
        original: As the source gave it, to draw on.
        pixels: For the detector and the tracker, with false colour turned back into intensity.
    """

    original: Pixels
    pixels: Pixels

    def __init__(self, tracker: Tracker, modality: Modality | None, color: Color) -> None:
        self.modality = modality
        self.unreadable_frames = 0
        assert isinstance(tracker.model, Embedder)
        self._model, self._color = tracker.model, color
        self._any_readable = False
        self._last_was_readable = False

    def advance(self, frame: VideoFrame) -> bool:
        """Say whether this frame can be used. If the very first cannot, the source is wrong, which is an error."""
        try:
            self.original = frame.pixels
            self.modality = self._model.modality_of([self.original], self.modality, "--modality")
            self.pixels = to_intensity(self.original, self._color) if self.modality == "infrared" else self.original
        except ReidError as error:
            if not self._any_readable:
                raise
            if self._last_was_readable:
                logger.warning(f"From frame {frame.number}, nobody is looked for until a frame can be read. {error}")
            self.unreadable_frames += 1
            self._last_was_readable = False
        else:
            self._any_readable = self._last_was_readable = True
        return self._last_was_readable
