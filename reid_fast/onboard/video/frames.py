"""What every kind of source gives, and reading it: all of a recording's frames, or the newest of a live source."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels

logger = logging.getLogger(__name__)

DEFAULT_FPS = 30.0  # for a source that has neither timestamps nor a frame rate
SILENCE_SECONDS = 5.0  # after which a stream counts as lost
_RETRY_SECONDS = 0.5
_POLL_SECONDS = 0.1


class VideoFrame(NamedTuple):
    number: int  # from 1, counting dropped frames
    time: float  # seconds since the first frame
    pixels: Callable[[], Pixels]  # RGB or one channel; a function, so that a dropped frame is never converted
    live: bool = False  # whether its source runs on without waiting, which is known only once that has been opened


Frames = Generator[VideoFrame, None, None]


@dataclass(frozen=True)
class VideoSource:
    """A video, folder, camera, stream or pipeline that has not been opened yet.

    Args:
        name: What messages call it. It holds no password.
        read: Opens it, and gives its frames until it ends.
        files: The files on this machine that it reads.
        frame_labels: For a folder, the number in the name of each frame's file.
    """

    name: str
    read: Callable[[], Frames]
    files: Sequence[Path] = ()
    frame_labels: Sequence[int] | None = None


class FrameClock:
    """Turns a source's timestamps into seconds since its first frame, which always increase.

    Args:
        source_fps: The rate that the source states. It times the frames that have no usable timestamp.
        forced_fps: The user's rate, which replaces the timestamps.
    """

    def __init__(self, source_fps: float | None, forced_fps: float | None) -> None:
        self._interval = 1 / (forced_fps or source_fps or DEFAULT_FPS)
        self._uses_timestamps = forced_fps is None
        self._origin: float | None = None  # the timestamp that stands for time 0
        self._last: tuple[int, float] | None = None  # the previous frame's number and time

    def time_of(self, number: int, timestamp: float | None) -> float:
        last_number, last_time = self._last or (number, 0.0)
        seconds = last_time + (number - last_number) * self._interval
        if self._uses_timestamps and timestamp is not None:
            if self._origin is None or timestamp - self._origin <= last_time:  # as where recordings were joined
                self._origin = timestamp - seconds
            seconds = timestamp - self._origin
        self._last = number, seconds
        return seconds


def current_frames(source: VideoSource, stop: threading.Event) -> Frames:
    """The frames to work on, decoded in another thread.

    A recording gives every frame once. Of a live source only the newest frame waits, timed as it arrived, and a lost
    one is opened again until it is back. A source that never gives a frame is an error.

    Args:
        source: What to read.
        stop: Ends the frames when it is set, even while the source is silent.
    """
    with closing(_Reader(source)) as reader:
        while not stop.is_set():
            try:
                item = reader.waiting.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item


class _Reader:
    """A thread that keeps one item waiting: a frame, the error that ended the source, or None at its end."""

    def __init__(self, source: VideoSource) -> None:
        self.waiting: queue.Queue[VideoFrame | Exception | None] = queue.Queue(maxsize=1)
        self._source = source
        self._closed = threading.Event()
        self._live_frames = 0  # over all connections
        self._first_arrival = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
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
        frames_before, any_frame = self._live_frames, False
        try:
            with closing(self._source.read()) as frames:
                for frame in frames:
                    if self._closed.is_set():
                        return False
                    if frames_before and not frame.live:  # a broadcast is over, and is now offered from its start
                        logger.info(f"{self._source.name} has ended.")
                        return False
                    if frames_before and not any_frame:
                        logger.info(f"{self._source.name} is back.")
                    any_frame = True
                    self._hand_over(self._replace_waiting(frame) if frame.live else frame)
        except ReidError:
            if not self._live_frames:
                raise
        if not any_frame and not self._live_frames:
            raise ReidError(f"{self._source.name} has no frames. Check the source.")
        if self._live_frames > frames_before:
            logger.warning(f"{self._source.name} was lost after frame {self._live_frames}. Reconnecting.")
        return self._live_frames > 0

    def _replace_waiting(self, frame: VideoFrame) -> VideoFrame:
        """Drop the frame that is waiting, and give this one a number and a time that run on across connections."""
        with suppress(queue.Empty):
            self.waiting.get_nowait()
        now = time.monotonic()
        if not self._live_frames:
            self._first_arrival = now
        self._live_frames += 1
        return frame._replace(number=self._live_frames, time=now - self._first_arrival)

    def _hand_over(self, item: VideoFrame | Exception | None) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self.waiting.put(item, timeout=_POLL_SECONDS)
                return
