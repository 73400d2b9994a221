"""What every kind of source gives, and reading it: all of a recording's frames, or the newest of a live source."""

import logging
import math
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
_LONGEST_LIVE_JUMP = 10.0  # seconds by which a live timestamp may outrun the frames' arrival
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
        source_fps: The rate that the source states. It times a recording's frames that have no usable timestamp.
        forced_fps: The user's rate, which replaces a recording's timestamps.
        live: Whether the source is live. Then a frame without a usable timestamp is timed by its arrival.
    """

    def __init__(self, source_fps: float | None, forced_fps: float | None, live: bool = False) -> None:
        self._interval = 1 / (forced_fps or source_fps or DEFAULT_FPS)
        self._live = live
        self._uses_timestamps = live or forced_fps is None
        self._origin: float | None = None  # the timestamp that stands for time 0
        self._last: tuple[int, float, float] | None = None  # the previous frame's number, time and arrival

    def time_of(self, number: int, timestamp: float | None) -> float:
        arrival = time.monotonic()
        last_number, last_time, last_arrival = self._last or (number, 0.0, arrival)
        seconds = last_time + (arrival - last_arrival if self._live else (number - last_number) * self._interval)
        if self._uses_timestamps and timestamp is not None:
            # A clock starts again where recordings were joined, and a camera's may be set while it runs.
            latest = seconds + _LONGEST_LIVE_JUMP if self._live else math.inf
            if self._origin is None or not last_time < timestamp - self._origin < latest:
                self._origin = timestamp - seconds
            seconds = timestamp - self._origin
        self._last = number, seconds, arrival
        return seconds


def current_frames(source: VideoSource, stop: threading.Event) -> Frames:
    """The frames to work on, decoded in another thread.

    A recording gives every frame once. Of a live source only the newest frame waits, and a lost one
    is opened again until it is back. A source that never gives a frame is an error.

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
        self._connection_start = 0.0  # the time of this connection's first frame
        self._last_time = 0.0
        self._last_arrival = 0.0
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
                        self._connection_start = self._last_time + time.monotonic() - self._last_arrival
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
        self._live_frames += 1
        self._last_time, self._last_arrival = self._connection_start + frame.time, time.monotonic()
        return frame._replace(number=self._live_frames, time=self._last_time)

    def _hand_over(self, item: VideoFrame | Exception | None) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self.waiting.put(item, timeout=_POLL_SECONDS)
                return
