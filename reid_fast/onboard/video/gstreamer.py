"""GStreamer pipelines, run in the system's gst-launch-1.0, which on a Jetson has the camera and decoder plugins."""

import atexit
import itertools
import os
import re
import select
import shlex
import shutil
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels
from reid_fast.core.urls import file_of_url, without_secrets
from reid_fast.onboard.video.ffmpeg import UrlReader
from reid_fast.onboard.video.frames import SILENCE_SECONDS, FrameClock, Frames, SourceFrame, VideoSource

_START_UP_SECONDS = 30.0
_MAX_MESSAGE_BYTES = 1 << 16
_LAYOUTS = {"RGB": ("u1", 3), "GRAY8": ("u1", 1), "GRAY16_LE": ("<u2", 1)}  # sample type and channels
# gdppay sends each frame with its timestamp, in the GStreamer Data Protocol.
_ENDING = ["!", "videoconvert", "!", f"video/x-raw,format={{{','.join(_LAYOUTS)}}}", "!", "gdppay", "!", "fdsink"]
_GDP_HEADER = struct.Struct(">4xHIq44x")  # the payload's type and length, and nanoseconds (-1 for none)
_GDP_BUFFER, _GDP_CAPS = 1, 2
# GStreamer does not call these sources live, yet their sender does not wait for us.
_RECEIVER = re.compile(r"(tcp|shm|rtmp|srt|\w*http)\w*(src\b|://)")
_FRAME_NUMBER = re.compile(r"%0?[0-9]*[diu]")  # in the location of a multifilesrc


def pipeline_source(pipeline: str, fps: float | None) -> VideoSource:
    """A pipeline in gst-launch's syntax, with no sink or with OpenCV's appsink.

    Args:
        pipeline: Its text.
        fps: Replaces a recording's own frame times.
    """
    try:
        words = shlex.split(re.sub(r"!\s*appsink[^!]*$", "", pipeline))
    except ValueError as error:
        raise ReidError(f"The pipeline cannot be read ({error}). Check its quotes.") from error
    element = re.split(r"\W", words[0])[0]
    name = f"The {element} pipeline"
    url = next((value for value in _values(words) if re.match("(https?|rtsp)://", value)), None)
    server = UrlReader(url, name) if url else None
    return VideoSource(name, partial(_read, words, server, fps), list(_files(words)))


def _values(words: list[str]) -> list[str]:
    """Each word, without the name of the property that it sets."""
    return [re.sub(r"^[\w-]*=", "", word) for word in words]


def _files(words: list[str]) -> Iterator[Path]:
    """The files that the pipeline names, as a path, a file URL, or a pattern with a frame number or a wildcard."""
    names_file = [
        "=" in word or before.endswith("=") or "://" in word for before, word in itertools.pairwise(["", *words])
    ]
    for value in itertools.compress(_values(words), names_file):
        path = file_of_url(value) or Path(value)
        with suppress(OSError, ValueError):  # most values are not paths
            if path.is_file():
                yield path
            elif _FRAME_NUMBER.search(path.name) or "*" in path.name:
                yield from path.parent.glob(_FRAME_NUMBER.sub("*", path.name))


def _is_live(words: list[str], server: UrlReader | None, reported_live: bool) -> bool:
    """GStreamer calls every RTSP source live and no HTTP source, so for those the server is asked."""
    if server is None:
        return reported_live or any(map(_RECEIVER.match, _values(words)))
    try:
        return server.is_live()
    except ReidError:  # such as a camera that takes one client, or whose password is in another property
        return True


class _Caps(NamedTuple):
    """What a pipeline says about the frames that follow."""

    layout: str
    width: int
    height: int
    fps: float  # 0 if it is not known

    @classmethod
    def parse(cls, text: str) -> "_Caps":
        fields = dict(re.findall(r"([\w-]+)=\(\w+\)([\w/]+)", text))
        frames, seconds = map(int, fields.get("framerate", "0/1").split("/"))
        return cls(fields["format"], int(fields["width"]), int(fields["height"]), frames / seconds)

    def pixels(self, buffer: bytearray) -> Pixels:
        sample_type, channels = _LAYOUTS[self.layout]
        row_samples = self.width * channels
        stride = (row_samples * np.dtype(sample_type).itemsize + 3) // 4 * 4  # rows are padded to four bytes
        rows = np.frombuffer(buffer, np.uint8, self.height * stride).reshape(self.height, stride).view(sample_type)
        shape = (self.height, self.width) if channels == 1 else (self.height, self.width, channels)
        return np.ascontiguousarray(rows[:, :row_samples].reshape(shape))


def _read(words: list[str], server: UrlReader | None, fps: float | None, start: float) -> Frames:
    """gst-launch cannot seek, so the frames come from the beginning whatever `start` is."""
    number, live, clock = 0, False, None
    with closing(_Launch(words)) as launch:
        while packet := launch.next_packet(SILENCE_SECONDS if live else _START_UP_SECONDS):
            kind, timestamp, payload = packet
            if kind == _GDP_CAPS:
                caps = _Caps.parse(payload.decode(errors="replace"))
            elif kind == _GDP_BUFFER:
                if clock is None:
                    live = _is_live(words, server, launch.reported_live)
                    clock = FrameClock(caps.fps, fps, live)
                number += 1
                yield SourceFrame(number, clock.time_of(number, timestamp), partial(caps.pixels, payload), live)
        launch.check_success()


class _Launch:
    """A running gst-launch-1.0. Frames come over a pipe of their own, as plugins print to standard output."""

    def __init__(self, words: list[str]) -> None:
        if shutil.which("gst-launch-1.0") is None:
            raise ReidError("A pipeline needs gst-launch-1.0. Install gstreamer1.0-tools and gstreamer1.0-plugins-bad.")
        self.reported_live = False
        self._words, self._messages = words, b""
        reading_end, writing_end = os.pipe()
        self._frames = os.fdopen(reading_end, "rb", buffering=0)
        # It has its own session, so that Ctrl-C reaches us alone. If we are killed, it ends at its next frame.
        with os.fdopen(writing_end, "wb"):
            self._process = subprocess.Popen(
                ["gst-launch-1.0", *words, *_ENDING, f"fd={writing_end}"],
                bufsize=0,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[writing_end],
                env=os.environ | {"LANGUAGE": "en"},  # we read its messages
                start_new_session=True,
            )
        assert self._process.stdout is not None
        self._output = self._process.stdout
        atexit.register(self._process.kill)

    def close(self) -> None:
        with self._process, self._frames:
            self._process.kill()
        atexit.unregister(self._process.kill)

    def next_packet(self, timeout: float) -> tuple[int, float | None, bytearray] | None:
        """Its type, its timestamp in seconds and its payload; None at the end."""
        header = self._receive(_GDP_HEADER.size, timeout)
        if header is None:
            return None
        kind, length, nanoseconds = _GDP_HEADER.unpack(header)
        payload = self._receive(length, timeout)
        return None if payload is None else (kind, nanoseconds / 1e9 if nanoseconds >= 0 else None, payload)

    def check_success(self) -> None:
        """Once the frames have ended."""
        while self._read_messages():
            pass
        if self._process.wait():
            found = re.search(r"^(?:ERROR|WARNING(?=: erroneous)): (.*)", self._messages.decode(errors="replace"), re.M)
            cause = re.sub(r"^from element \S*:(?=\w+: )", "", found[1]) if found else "it gave no reason"
            raise ReidError(
                f"The GStreamer pipeline failed ({without_secrets(cause, self._words).rstrip('.')}). "
                "Leave the sink out of it, and check it with gst-launch-1.0."
            )

    def _receive(self, length: int, timeout: float) -> bytearray | None:
        data = bytearray(length)
        missing, deadline = memoryview(data), time.monotonic() + timeout
        while missing:
            ready = select.select([self._output, self._frames], [], [], max(deadline - time.monotonic(), 0))[0]
            if self._frames not in ready and time.monotonic() >= deadline:
                raise ReidError("The GStreamer pipeline gives no frames. Check its source.")
            if self._output in ready:
                self._read_messages()
            if self._frames in ready:
                count = self._frames.readinto(missing)
                if not count:
                    return None
                missing = missing[count:]
        return data

    def _read_messages(self) -> bool:
        text = self._output.read(_MAX_MESSAGE_BYTES)
        self._messages = self._messages[-_MAX_MESSAGE_BYTES:] + text
        self.reported_live = self.reported_live or b"Pipeline is live" in self._messages
        return bool(text)
