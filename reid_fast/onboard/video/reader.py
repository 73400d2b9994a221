"""`read_video`: all of a recording's frames or the newest of a live source, decoded ahead in another thread."""

import itertools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels
from reid_fast.onboard.video.frames import TIME_TOLERANCE, SourceFrame, VideoSource
from reid_fast.onboard.video.sources import find_source

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_POLL_SECONDS = 0.1


class StartsTooLate(ReidError):
    """The recording ends before the start that was asked for."""


def read_video(
    source: str | int | os.PathLike[str], start: float = 0.0, end: float | None = None, fps: float | None = None
) -> "Video":
    """The frames of a video, each with its `pixels`, `time` and `number`.

    A recording gives every frame once. A live source gives its newest frame, so a slow loop never falls behind, and is
    opened again when it is lost.

    Args:
        source: A video file, a folder of frames, a camera's number or device, a URL, or a GStreamer pipeline.
        start: Leave out the frames before this many seconds. The others keep the numbers and times that they have in
            the whole recording. A live source refuses it.
        end: Stop before the frame at this many seconds. For a live source, they count from its first frame.
        fps: Replaces a recording's own frame times, for `start` and `end` too.

    Raises:
        ReidError: At once if there is no such file; from the loop if the source cannot be read, or gives no frame.
    """
    if not 0 <= start < math.inf:
        raise ReidError(f"A video cannot start at {start} seconds. Give a start of 0 or more.")
    if end is not None and not end > start:
        raise ReidError(f"The end, {end:g} s, is not after the start, {start:g} s. Count both from the first frame.")
    text = str(source) if isinstance(source, int) else os.fspath(source)
    return Video(find_source(text, fps), start, math.inf if end is None else end)


class VideoFrame:
    """One frame. It can be passed wherever an array is taken, as to a `Detector` or a `Tracker`.

    Attributes:
        number: Its place in the whole source, from 1. Dropped and damaged frames count.
        time: Seconds since the source's first frame.
        live: Whether the source runs on without waiting for the reader.
    """

    def __init__(self, frame: SourceFrame) -> None:
        self.number, self.time, self.live = frame.number, frame.time, frame.live
        self._frame = frame
        self._pixels: Pixels | None = None

    @property
    def pixels(self) -> Pixels:
        """RGB HxWx3, or HxW for a grey source; uint8, or uint16 for sensor counts. The array is the caller's.

        Raises:
            ReidError: The frame is a file in a folder, and cannot be read. The frames after it still come.
        """
        if self._pixels is None:
            self._pixels = np.require(self._frame.pixels(), requirements="W")
        return self._pixels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Pixels:
        return np.array(self.pixels, dtype) if copy else np.asarray(self.pixels, dtype)

    def __repr__(self) -> str:
        return f"<frame {self.number} at {self.time:.3f} s>"


class Video:
    """An iterator of `VideoFrame`, as `read_video` makes it.

    The source is opened for the first frame. It is closed after the last, by `close` or a `with` block, or when the
    iterator is dropped.

    Args:
        source: What to read.
        start: As for `read_video`.
        end: As for `read_video`, with infinity for none.

    Attributes:
        expected_frames: About how many frames will come in all. It is None before the first, and where the source
            does not state its length.
    """

    def __init__(self, source: VideoSource, start: float, end: float) -> None:
        self.source, self.start, self.end = source, start, end
        self.expected_frames: int | None = None
        self._stop = threading.Event()
        self._frames = _frames(source, start, end, self._stop)

    def __iter__(self) -> "Video":
        return self

    def __next__(self) -> VideoFrame:
        frame = next(self._frames)
        if self.expected_frames is None and (length := frame._frame.length):
            last_number = math.ceil(min(length.frames, (self.end - TIME_TOLERANCE) * length.fps))
            self.expected_frames = max(last_number - frame.number + 1, 1)
        return frame

    @property
    def stopped(self) -> bool:
        """Whether `stop` has been called."""
        return self._stop.is_set()

    def stop(self) -> None:
        """End the loop, even while the source is silent. Another thread or a signal handler may call this."""
        self._stop.set()

    def close(self) -> None:
        """Let go of the source. Call it from the thread that reads the frames."""
        self._frames.close()

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _frames(source: VideoSource, start: float, end: float, stop: threading.Event) -> Generator[VideoFrame, None, None]:
    with closing(_Reader(source, start, end)) as reader:
        while not stop.is_set():
            try:
                item = reader.waiting.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if reader.live_time() >= end:  # the time is up, though the source is silent or lost
                    return
                continue
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item


class _Reader:
    """A thread that keeps one item waiting: a frame, the error that ended the source, or None at its end."""

    def __init__(self, source: VideoSource, start: float, end: float) -> None:
        self.waiting: queue.Queue[VideoFrame | Exception | None] = queue.Queue(maxsize=1)
        self._source = source
        self._start, self._end = start, end
        self._closed = threading.Event()
        self._live_frames = 0  # over all connections
        self._connection_start = 0.0  # the time of this connection's first frame
        self._live_origin = math.inf  # when, by the machine's clock, the live frames' time was 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def live_time(self) -> float:
        """The time that a live frame would have if it came now. Before the first, it is minus infinity."""
        return time.monotonic() - self._live_origin

    def close(self) -> None:
        self._closed.set()
        with suppress(queue.Empty):  # wakes the thread if it is waiting to hand a frame over
            self.waiting.get_nowait()
        self._thread.join(_RETRY_SECONDS)

    def _run(self) -> None:
        try:
            while self._read_connection():
                if self._closed.wait(_RETRY_SECONDS):
                    return
            self._hand_over(None)
        except Exception as error:
            self._hand_over(error)

    def _read_connection(self) -> bool:
        """Read the source until it ends, and say whether to open it again."""
        name, frames_before = self._source.name, self._live_frames
        try:
            with closing(self._source.read_from(self._start)) as frames:
                first = next(frames, None)
                if first is None:
                    raise ReidError(f"{name} has no frames. Check the source.")
                if frames_before and not first.live:  # a broadcast is over, and is now offered from its start
                    logger.info(f"{name} has ended.")
                    return False
                if not first.live:
                    self._read_recording(itertools.chain([first], frames))
                    return False
                if not self._read_live(itertools.chain([first], frames)):
                    return False
        except ReidError:
            if not self._live_frames:
                raise
        if self._live_frames > frames_before:
            logger.warning(f"{name} was lost after frame {self._live_frames}. Reconnecting.")
        return True

    def _read_recording(self, frames: Iterator[SourceFrame]) -> None:
        """Hand over each frame from the start to the end."""
        any_frame = False
        for frame in frames:
            if self._closed.is_set() or _reaches(frame, self._end):
                break
            if _reaches(frame, self._start):
                any_frame, ready = True, VideoFrame(frame)
                with suppress(ReidError):  # it is raised again for whoever asks for the pixels
                    _ = ready.pixels  # converted here, while the frame before is being worked on
                self._hand_over(ready)
        if any_frame:
            return
        if _reaches(frame, self._start):
            raise ReidError(
                f"{self._source.name} has no frame from {self._start:g} s to {self._end:g} s. Give a later end."
            )
        raise StartsTooLate(f"The last frame of {self._source.name} is at {frame.time:.2f} s. Give an earlier start.")

    def _read_live(self, frames: Iterator[SourceFrame]) -> bool:
        """Keep the newest frame waiting, with a number and a time that run on across connections.

        Returns whether the source is to be opened again.
        """
        if self._start:
            raise ReidError(f"{self._source.name} is live, so it can only start now. Leave the start out.")
        if self._live_frames:
            logger.info(f"{self._source.name} is back.")
            self._connection_start = self.live_time()
        for frame in frames:
            frame = frame._replace(number=self._live_frames + 1, time=self._connection_start + frame.time)
            if self._closed.is_set() or _reaches(frame, self._end):
                return False
            self._live_frames, self._live_origin = frame.number, time.monotonic() - frame.time
            with suppress(queue.Empty):
                self.waiting.get_nowait()
            self._hand_over(VideoFrame(frame))
        return True

    def _hand_over(self, item: VideoFrame | Exception | None) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self.waiting.put(item, timeout=_POLL_SECONDS)
                return


def _reaches(frame: SourceFrame, seconds: float) -> bool:
    return frame.time >= seconds - TIME_TOLERANCE
