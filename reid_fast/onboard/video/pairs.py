"""The frames of a visible and an infrared camera, a moment at a time: from two sources, or from the halves of one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Literal

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Pixels
from reid_fast.onboard.video.frames import DEFAULT_FPS, SILENCE_SECONDS, TIME_TOLERANCE, SourceFrame
from reid_fast.onboard.video.reader import Video, VideoFrame

logger = logging.getLogger(__name__)

Moment = dict[Modality, VideoFrame]  # a frame of either camera, or one of each
Side = Literal["left", "right"]

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 2.0  # between attempts to open a camera or a stream that has not given a frame yet


class SideBySide:
    """One source whose frames show both cameras' pictures.

    Args:
        video: The source.
        infrared_side: Where the infrared picture is.
        infrared_width: In pixels. The default is half the frame's.
    """

    def __init__(self, video: Video, infrared_side: Side, infrared_width: int | None = None) -> None:
        self.videos: dict[Modality, Video] = {"visible": video, "infrared": video}
        self.errors: dict[Modality, Exception] = {}  # none, as an error of the one source ends both
        self._side, self._width = infrared_side, infrared_width

    def moments(self, offset: Callable[[], float]) -> Generator[Moment, None, None]:
        """Each frame's two parts. They come together, whatever the time `offset` between them."""
        with self.videos["visible"] as video:
            for frame in video:
                yield {
                    modality: VideoFrame(
                        SourceFrame(frame.number, frame.time, partial(self._part, frame, modality), frame.live)
                    )
                    for modality in self.videos
                }

    def stop(self) -> None:
        self.videos["visible"].stop()

    def _part(self, frame: VideoFrame, modality: Modality) -> Pixels:
        whole = frame.pixels.shape[1]
        width = whole // 2 if self._width is None else self._width
        if not 0 < width < whole:
            raise ReidError(f"The frame is {whole} pixels wide, so its infrared part cannot be {width}. Correct that.")
        left, right = np.split(frame.pixels, [width if self._side == "left" else whole - width], axis=1)
        is_left = (modality == "infrared") == (self._side == "left")
        return np.ascontiguousarray(left if is_left else right)


class TwoSources:
    """Two recordings, which are read in step, or two live sources, whose frames are taken as they come.

    When one ends, fails or is silent, the other goes on.

    Args:
        visible: That camera's video.
        infrared: The other's.

    Attributes:
        errors: By camera, what ended its source or kept it from starting.
    """

    def __init__(self, visible: Video, infrared: Video) -> None:
        self.videos: dict[Modality, Video] = {"visible": visible, "infrared": infrared}
        self.errors: dict[Modality, Exception] = {}
        self._stopped = False
        self._changed = threading.Condition()
        self._feeds = {modality: _Feed(video, self._changed) for modality, video in self.videos.items()}
        self._live_origin = math.inf  # when, by the machine's clock, the first live frame of either came

    def moments(self, offset: Callable[[], float]) -> Generator[Moment, None, None]:
        """The frames in the order of time. `offset` gives the seconds to add to an infrared time for a visible one."""
        try:
            for feed in self._feeds.values():
                feed.start()
            while moment := self._next_moment(offset()):
                yield moment
        finally:
            for feed in self._feeds.values():
                feed.close()

    def stop(self) -> None:
        """End the loop. A signal handler may call this."""
        self._stopped = True
        for video in self.videos.values():
            video.stop()

    def _next_moment(self, offset: float) -> Moment:
        """It is empty at the end."""
        began = time.monotonic()
        with self._changed:
            while not self._stopped:
                self._report_errors()
                ready = {modality: feed.frame for modality, feed in self._feeds.items() if feed.frame}
                awaited = [feed for feed in self._feeds.values() if not (feed.frame or feed.has_ended)]
                if len({feed.is_live for feed in self._feeds.values()} - {None}) > 1:
                    raise ReidError("One camera's source is live, and the other is a recording. Give two of a kind.")
                if any(frame.live for frame in ready.values()):
                    return self._take_live(ready)
                for feed in awaited:  # a recording that has stalled is not waited for again until it is back
                    feed.is_stalled |= feed.is_live is not None and time.monotonic() - began > SILENCE_SECONDS
                if not awaited or (ready and all(feed.is_stalled for feed in awaited)):
                    return self._take_earliest(ready, offset)
                self._changed.wait(_POLL_SECONDS)
        return {}

    def _take_earliest(self, ready: Moment, offset: float) -> Moment:
        """With the other camera's frame too, unless that is closer to the next one."""
        times = {modality: frame.time + offset * (modality == "infrared") for modality, frame in ready.items()}
        latest = min(times.values(), default=0) + min(feed.interval for feed in self._feeds.values()) / 2
        return {modality: self._feeds[modality].take() for modality in ready if times[modality] <= latest}

    def _take_live(self, ready: Moment) -> Moment:
        """Both cameras' times are counted from the first frame of either, so one may start long after the other."""
        self._live_origin = min(self._live_origin, *(self._feeds[modality].origin for modality in ready))
        moment: Moment = {}
        for modality in ready:
            feed = self._feeds[modality]
            frame = feed.take()
            frame.time += max(feed.origin - self._live_origin, 0)
            if frame.time >= feed.video.end - TIME_TOLERANCE:
                return {}
            moment[modality] = frame
        return moment

    def _report_errors(self) -> None:
        errors = {modality: feed.error for modality, feed in self._feeds.items() if feed.error}
        for modality, error in errors.items():
            if not isinstance(error, ReidError) or len(errors) == len(self._feeds):
                raise error
            if modality not in self.errors:
                logger.warning(f"The {modality} camera has failed, and the other goes on. {error}")
        self.errors = errors


class _Feed:
    """A thread that keeps one camera's next frame waiting, so that neither camera's silence holds up the other.

    Its attributes are guarded by `changed`, which is notified when they do.
    """

    def __init__(self, video: Video, changed: threading.Condition) -> None:
        self.video, self._changed = video, changed
        self.frame: VideoFrame | None = None
        self.error: Exception | None = None
        self.has_ended = self.is_stalled = False
        self.is_live: bool | None = None  # known from the first frame
        self.origin = math.inf  # when, by the machine's clock, a live source's time was 0
        self.interval = 1 / DEFAULT_FPS  # between the last two frames
        self._last_time: float | None = None
        self._attempt = video
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take(self) -> VideoFrame:
        frame, self.frame = self.frame, None
        self._changed.notify_all()
        assert frame is not None
        return frame

    def close(self) -> None:
        self._closed.set()
        if not self.has_ended:
            self._attempt.stop()
        with self._changed:
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(_RETRY_SECONDS)

    def _run(self) -> None:
        while True:
            error = self._read()
            with self._changed:
                self.error, self.has_ended = error, True
                self._changed.notify_all()
            may_start_later = error and self.is_live is None and not self.video.source.files
            if not may_start_later or self._closed.wait(_RETRY_SECONDS):
                return
            self._attempt = Video(self.video.source, self.video.start, self.video.end)

    def _read(self) -> Exception | None:
        try:
            with self._attempt as video:
                for frame in video:
                    self._offer(frame)
                    if self._closed.is_set():
                        break
        except Exception as error:
            return error
        return None

    def _offer(self, frame: VideoFrame) -> None:
        """A live frame replaces the one that is waiting."""
        with self._changed:
            self._changed.wait_for(lambda: frame.live or self.frame is None or self._closed.is_set())
            if self._last_time is None:
                self.is_live, self.origin = frame.live, time.monotonic() - frame.time
            else:
                self.interval = frame.time - self._last_time
            self.frame, self._last_time = frame, frame.time
            self.error, self.has_ended, self.is_stalled = None, False, False
            self._changed.notify_all()
