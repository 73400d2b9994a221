"""Keeping up with a live source: only its newest frame waits, and a lost one is opened again."""

import logging
import threading
import time
from collections import deque
from contextlib import closing

from reid_fast.core.errors import ReidError
from reid_fast.onboard.video.sources import Frames, VideoFrame, VideoSource

logger = logging.getLogger(__name__)

_RETRY, _POLL = 0.5, 0.1  # seconds


def newest_frames(source: VideoSource, stop: threading.Event) -> Frames:
    """Until `stop` is set. Frames are timed as they arrive. A source that never gives one is an error."""
    newest: deque[VideoFrame | Exception] = deque(maxlen=1)
    arrived, done = threading.Event(), threading.Event()

    def read() -> None:
        number, start = 0, 0.0
        while not done.is_set():
            before, cause = number, f"{source.name} has ended. Check the source."
            try:
                with closing(source.read()) as frames:
                    for frame in frames:
                        if done.is_set():
                            return
                        if number == before > 0:
                            logger.info(f"{source.name} is back.")
                        number, start = number + 1, start or time.monotonic()
                        newest.append(VideoFrame(number, time.monotonic() - start, frame.pixels))
                        arrived.set()
            except ReidError as error:
                cause = str(error)
            if not number:
                raise ReidError(cause)
            if number > before:
                logger.warning(f"{source.name} was lost after frame {number}. Reconnecting.")
            done.wait(_RETRY)

    def guarded() -> None:
        try:
            read()
        except Exception as error:
            newest.append(error)
            arrived.set()

    reader = threading.Thread(target=guarded, daemon=True)
    reader.start()
    try:
        while not stop.is_set():
            if newest or arrived.wait(_POLL):
                arrived.clear()
                if newest:
                    if isinstance(item := newest.pop(), Exception):
                        raise item
                    yield item
    finally:
        done.set()
        reader.join(_RETRY)
