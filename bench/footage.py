"""Clips at larger sizes, and clips sent as a live camera sends them."""

import io
import itertools
import socket
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av

from reid_fast.core.files import staged


def _resized_frames(video, height, count):
    """The first `count` frames at this height. A shorter clip starts again."""
    while count:
        with av.open(str(video)) as container:
            for frame in itertools.islice(container.decode(video=0), count):
                count -= 1
                yield frame.reformat(frame.width * height // frame.height, height, "yuv420p", interpolation="BICUBIC")


def _encode(container, frames, rate, options):
    """Write `frames` as H.264, and yield after each."""
    stream = container.add_stream("libx264", rate=rate, options={"preset": "veryfast", **options})
    for number, frame in enumerate(frames):
        if not number:
            stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
        frame.pts, frame.time_base, frame.pict_type = number, 1 / Fraction(rate), av.video.frame.PictureType.NONE
        container.mux(stream.encode(frame))
        yield
    container.mux(stream.encode())


def enlarged(video, height, count, folder):
    """A file in `folder` with the first `count` frames at this height. It is made once."""
    target = folder / f"{video.parent.name}-{height}-{count}.mp4"
    if not target.exists():
        with av.open(str(video)) as source, staged(target) as draft, av.open(str(draft), "w", "mp4") as container:
            rate = source.streams.video[0].average_rate
            list(_encode(container, _resized_frames(video, height, count), rate, {}))
    return target


class LiveCamera:
    """Sends a clip over TCP at `RATE` frames a second, as H.264 that holds no frame back.

    Attributes:
        sent: When each frame was handed to the socket, by `time.perf_counter`.
    """

    RATE = 30

    def __init__(self, video, height, count):
        self.sent, self._chunks, buffer = [], [], io.BytesIO()
        # In FLV each frame states its length, so the reader need not wait for the start of the next.
        with av.open(buffer, "w", "flv", options={"flush_packets": "1", "flvflags": "no_duration_filesize"}) as stream:
            for _ in _encode(stream, _resized_frames(video, height, count), self.RATE, {"tune": "zerolatency"}):
                self._chunks.append(buffer.getvalue()[sum(map(len, self._chunks)) :])

    @contextmanager
    def serving(self):
        """Gives its URL, for one connection."""
        self.sent = []
        with socket.create_server(("127.0.0.1", 0)) as server:
            threading.Thread(target=self._send, args=[server], daemon=True).start()
            yield f"tcp://127.0.0.1:{server.getsockname()[1]}"

    def _send(self, server):
        with suppress(OSError), server.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            began = time.perf_counter()
            for number, chunk in enumerate(self._chunks):
                time.sleep(max(began + number / self.RATE - time.perf_counter(), 0))
                self.sent.append(time.perf_counter())
                connection.sendall(chunk)
