"""What every kind of source gives: frames with their numbers and times."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.types import Pixels

DEFAULT_FPS = 30.0  # for a source that has neither timestamps nor a frame rate
SILENCE_SECONDS = 5.0  # after which a stream counts as lost
TIME_TOLERANCE = 1e-4  # seconds; printed times are rounded to this, and still have to name their frames
_LONGEST_LIVE_JUMP = 10.0  # seconds by which a live timestamp may outrun the frames' arrival


class Length(NamedTuple):
    """What a recording says of itself, which may be a little off."""

    frames: int
    fps: float


class SourceFrame(NamedTuple):
    number: int  # from 1, counting dropped frames
    time: float  # seconds since the first frame
    pixels: Callable[[], Pixels]  # RGB or one channel; a function, so that a dropped frame is never converted
    live: bool = False  # whether its source runs on without waiting, which is known only once that has been opened
    length: Length | None = None  # of the whole recording, if it states one


Frames = Generator[SourceFrame, None, None]


@dataclass(frozen=True)
class VideoSource:
    """A video, folder, camera, stream or pipeline that has not been opened yet.

    Args:
        name: What messages call it. It holds no password.
        read_from: Opens it, and gives its frames until it ends. It may leave out any before the given time.
        files: The files on this machine that it reads.
        frame_labels: For a folder, the number in the name of each frame's file.
    """

    name: str
    read_from: Callable[[float], Frames]
    files: Sequence[Path] = ()
    frame_labels: Sequence[int] | None = None

    @property
    def is_on_disk(self) -> bool:
        """Whether it is a recording that never keeps its reader waiting, as a stream or a named pipe may."""
        return bool(self.files) and self.files[0].is_file()

    def read(self) -> Frames:
        """Every frame, in the caller's thread. Nothing is dropped, and a lost stream is not opened again."""
        return self.read_from(0.0)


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
