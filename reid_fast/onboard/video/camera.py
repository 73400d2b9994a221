"""One camera's part in the frame loop: making its frames ready for a tracker, and finding the people in them."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes, Color, Modality, Pixels
from reid_fast.data.preprocess import to_intensity
from reid_fast.embedder import Embedder
from reid_fast.onboard.detection.boxes import Detections
from reid_fast.onboard.detection.mot import MotFile
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.video.reader import Video, VideoFrame
from reid_fast.runtime.uploads import Uploader

logger = logging.getLogger(__name__)

Found = tuple[Boxes | None, ArrayLike | None]  # boxes, and their scores if they have any
Detect = Callable[[int, Pixels], Found]  # takes a frame's number and pixels

_CODEC_CHROMA = 6  # the most by which the channels of a grey pixel differ once it has been stored as colour video


def boxes_from_file(file: MotFile) -> Detect:
    def detect(number: int, _: Pixels) -> Found:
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


class _Examined(NamedTuple):
    """The work on one frame that depends on no other frame."""

    original: Pixels | None = None  # None if the frame cannot be decoded
    pixels: Pixels | None = None  # None if it cannot be used, for the reason in `error`
    error: ReidError | None = None
    found: Found | None = None  # None if the detector did not run
    reading_seconds: float = 0.0
    detection_seconds: float = 0.0


class Camera:
    """Where a frame cannot be used, such as a camera's menu, the one before it stays.

    Args:
        model: The tracker's.
        detect: Finds the people in a frame.
        modality: The video's. None where the model and the first frame leave no doubt.
        color: "black-hot" for a thermal camera that shows hot as dark.
        every: Detect in one of this many frames. Between them, tracks are carried on by their motion.
        frame_number: Gives the number to report for a frame, from its place in the source.
        workers: How many threads may call `detect` at once, for the frames that are announced with `expect`. With 0,
            each frame is worked on when its turn comes, in the caller's thread.
        uploader: Puts each frame that is searched on the GPU, once for both the detector and the tracker's crops.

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
        workers: int = 0,
        uploader: Uploader | None = None,
    ) -> None:
        self.modality, self.color = modality, color
        self.is_readable = False  # whether the last frame was
        self._model, self._detect, self._every, self._frame_number = model, detect, every, frame_number
        self._frames = self._unreadable_frames = self._next_detection = self._expected_frames = 0
        self._first_place = self._last_place = 0  # in the source
        self._workers = ThreadPoolExecutor(workers, "detection") if workers else None
        self._uploader = uploader
        self._begun: dict[VideoFrame, Future[_Examined]] = {}

    @property
    def number(self) -> int:
        """To report for the last frame."""
        return self._frame_number(self._last_place)

    def expect(self, frame: VideoFrame) -> None:
        """Begin on a frame whose turn is yet to come. That changes when the work is done, and never its result.

        Call it for all of the camera's frames, or for none.
        """
        if self._workers and self._frames:  # the first frame settles the modality
            # This takes the frames in between to be readable. If one is not, `look` makes up for it.
            is_due = (self._expected_frames - self._next_detection) % self._every == 0
            self._begun[frame] = self._workers.submit(self._examine, frame, is_due)
        self._expected_frames += 1

    def look(self, frame: VideoFrame, stopwatch: Stopwatch) -> Found:
        """Move on to this frame, and give its boxes and scores. Both are None if the detector did not run."""
        is_due = self._frames >= self._next_detection
        stopwatch.lap("decoding")  # the wait for the frame
        examined = self._begun.pop(frame).result() if frame in self._begun else None
        if examined is None or (is_due and examined.found is None):
            examined = self._examine(frame, is_due)
        stopwatch.add("decoding", examined.reading_seconds)
        self._move_to(frame, examined)
        found = examined.found if is_due else None
        if found is not None:
            self._next_detection = self._frames + self._every
            stopwatch.add("detection", examined.detection_seconds)
        stopwatch.end_frame()
        self._frames += 1
        self._first_place, self._last_place = self._first_place or frame.number, frame.number
        return found or (None, None)

    def close(self) -> None:
        """Give up the frames that were expected and have not come."""
        if self._workers:
            self._workers.shutdown(cancel_futures=True)
        self._begun.clear()

    def summary(self, video: Video, was_cut_short: bool) -> Summary:
        frames_before = max(self._first_place - 1, 0) if video.start else 0
        read_to_end = not was_cut_short and video.end == math.inf
        dropped = self._last_place - frames_before - self._frames
        return Summary(self._frames, dropped, self._unreadable_frames, self._last_place if read_to_end else None)

    def _examine(self, frame: VideoFrame, with_detector: bool) -> _Examined:
        original, began = None, time.perf_counter()
        try:
            original = frame.pixels
            self.modality = self._model.modality_of([original], self.modality, "--modality")
            pixels = _as_infrared(original, self.color) if self.modality == "infrared" else original
        except ReidError as error:
            return _Examined(original, error=error)
        read = time.perf_counter()
        if with_detector and self._uploader:
            pixels = self._uploader.upload(pixels)
        found = self._detect(frame.number, pixels) if with_detector else None
        return _Examined(original, pixels, None, found, read - began, time.perf_counter() - read)

    def _move_to(self, frame: VideoFrame, examined: _Examined) -> None:
        """If the very first frame cannot be used, the source is wrong, which is an error."""
        if examined.error and not self._frames:
            raise examined.error
        if examined.error and self.is_readable:
            logger.warning(
                f"From frame {frame.number}, nobody is looked for until a frame can be read. {examined.error}"
            )
        self.is_readable = examined.error is None
        self._unreadable_frames += not self.is_readable
        if examined.original is not None:
            self.original = examined.original
        if examined.pixels is not None:
            self.pixels = examined.pixels


def _as_infrared(frame: Pixels, color: Color) -> Pixels:
    """With one channel unless it is tinted, which spares every later step two thirds of its work."""
    is_grey_in_colour = frame.ndim == 3 and np.ptp(frame[::16, ::16], axis=2).max() <= _CODEC_CHROMA
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) if is_grey_in_colour else to_intensity(frame, color)
