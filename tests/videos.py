"""Making, serving and reading small videos. Importing this needs the video extra."""

import io
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache

import av
import pytest

from reid_fast.onboard.video.sources import find_source
from tests.doubles import patch


@cache
def _has_element(name):
    inspect = shutil.which("gst-inspect-1.0")
    return bool(inspect) and subprocess.run([inspect, "--exists", name], check=False).returncode == 0


def needs_gstreamer(*elements):
    missing = [name for name in ("videoconvert", "gdppay", *elements) if not _has_element(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs GStreamer with {', '.join(missing)}")


def shades(count):
    return [patch((5 * k, 99, 0), (60, 80)) for k in range(count)]


def encode(target, frames, codec="h264", pixels="yuv420p", form="rgb24", rate=25, options=None, ticks=None, **settings):
    with av.open(target, "w", **settings) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {"g": "1"})
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixels
        for tick, picture in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, form)
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return target


def read(source, **settings):
    return [
        (frame.number, round(frame.time, 3), frame.pixels()) for frame in find_source(str(source), **settings).read()
    ]


@contextmanager
def live_stream():
    """MPEG-TS over TCP. Each connection gets 40 frames, and is then cut."""
    data = encode(io.BytesIO(), shades(40), format="mpegts").getvalue()

    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as connection, suppress(ConnectionError):
                    for start in range(0, len(data), len(data) // 40):
                        connection.sendall(data[start : start + len(data) // 40])
                        time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        server.shutdown(socket.SHUT_RDWR)
