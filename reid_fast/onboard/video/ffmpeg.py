"""Video files, cameras and URLs, read with FFmpeg through PyAV."""

import errno
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels
from reid_fast.data.preprocess import MAX_PIXELS
from reid_fast.onboard.video.decoding import Decoder
from reid_fast.onboard.video.frames import DEFAULT_FPS, SILENCE_SECONDS, FrameClock, Frames, Length, SourceFrame

_STREAM_OPTIONS = {"rtsp_transport": "tcp", "analyzeduration": "500000"}  # half a second, for a quick start
# Before version 19, which needs Python 3.11, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_LOOK_AHEAD_SECONDS = 1.0
_LONGEST_LIVE_BACKLOG = 20.0  # seconds of video; a live server starts with those since the last keyframe


def read_file(path: Path, fps: float | None, start: float) -> Frames:
    with _opened(f"file:{path}", str(path)) as container:
        yield from _frames(container, container.demux(video=0), str(path), fps, start, live=False)


def read_camera(device: Path, start: float) -> Frames:
    with _opened(str(device), str(device), format="v4l2", timeout=SILENCE_SECONDS) as container:
        yield from _frames(container, container.demux(video=0), str(device), None, start, live=True)


class UrlReader:
    """Reads a URL, and tells a live stream from a recording by what the server sends.

    Args:
        url: Any that FFmpeg reads.
        name: What messages call it.
        fps: Replaces a recording's own frame times.
    """

    def __init__(self, url: str, name: str, fps: float | None = None) -> None:
        self._url, self._name, self._fps = url, name, fps
        self._first_packet: tuple[int | None, bytes] | None = None  # of the last connection

    def read(self, start: float) -> Frames:
        with self._connect() as container:
            live, packets = self._classify(container)
            yield from _frames(container, packets, self._name, self._fps, start, live)

    def is_live(self) -> bool:
        with self._connect() as container:
            return self._classify(container)[0]

    @contextmanager
    def _connect(self) -> Iterator[InputContainer]:
        with _opened(self._url, self._name, options=_STREAM_OPTIONS, timeout=SILENCE_SECONDS) as container:
            yield container

    def _classify(self, container: InputContainer) -> tuple[bool, Iterable[av.Packet]]:
        """Whether the source is live, and all its packets, including any that were read to find that out."""
        packets, formats = container.demux(video=0), container.format.name.split(",")
        if "hls" in formats or "dash" in formats:  # FFmpeg gives a playlist a duration only if it is complete
            return not container.duration, packets
        if "mpjpeg" in formats:  # a camera's JPEG stream, whose stated length is made up if it has one
            return True, packets
        # The duration of a fragmented MP4 is only that of the fragments so far.
        is_fragmented = "mp4" in formats and not container.streams.video[0].frames
        has_length, is_web = (container.size or 0) > 0, re.match("https?:", self._url)
        if is_web and not has_length:
            packets = _until_closed(packets, container.streams.video[0])
        if has_length or (container.duration and not is_fragmented):
            return False, packets
        if not is_web:
            return True, packets
        # A web server need not state a file's length, so the packets have to tell.
        ahead, is_download = _look_ahead(packets, float(container.streams.video[0].guessed_rate or DEFAULT_FPS))
        first_packet = (ahead[0].pts, bytes(ahead[0])) if ahead else None
        # After a lost link, an early end is just another loss. Only the same start again gives a recording away.
        is_recording = first_packet == self._first_packet if self._first_packet else is_download
        self._first_packet = first_packet or self._first_packet
        return not is_recording, itertools.chain(ahead, packets)


def _until_closed(packets: Iterator[av.Packet], stream: av.VideoStream) -> Iterator[av.Packet]:
    """A web server that states no length marks the end by closing the connection, which FFmpeg takes for an error."""
    try:
        yield from packets
    except av.FFmpegError as error:
        if error.errno != errno.EIO:
            raise
        end = av.Packet()  # an empty one makes the decoder give up its last frames
        end.stream = stream
        yield end


def _look_ahead(packets: Iterator[av.Packet], fps: float) -> tuple[list[av.Packet], bool]:
    """The first packets, and whether they ended, or came faster than a live source could send them."""
    ahead, deadline = [], time.monotonic() + _LOOK_AHEAD_SECONDS
    for packet in packets:
        ahead.append(packet)
        if time.monotonic() > deadline:
            return ahead, False
        if len(ahead) > _LONGEST_LIVE_BACKLOG * fps:
            break
    return ahead, True


@contextmanager
def _opened(address: str, name: str, **settings: Any) -> Iterator[InputContainer]:
    try:
        with av.open(address, "r", **_ANY_TAGS, **settings) as container:
            if not container.streams.video:
                raise ReidError(f"{name} has no video. Check the source.")
            yield container
    except av.FFmpegError as error:  # its full text holds the address, and so the password
        raise ReidError(f"{name} cannot be read as video ({error.strerror}). Check the source.") from None


def _frames(
    container: InputContainer, packets: Iterable[av.Packet], name: str, fps: float | None, start: float, live: bool
) -> Frames:
    stream = container.streams.video[0]
    if not live:  # decoding several frames at once would delay a live source
        stream.codec_context.thread_type = "AUTO"
    clock = FrameClock(float(stream.guessed_rate or 0), fps, live)
    length = None if live else _stated_length(container, fps)
    for number, seconds, picture in Decoder(container, clock, name).frames(packets, 0.0 if live else start):
        if picture.width * picture.height > MAX_PIXELS:
            raise ReidError(f"{name} has frames of more than {MAX_PIXELS:,} pixels. Scale it down.")
        yield SourceFrame(number, seconds, partial(_pixels, picture), live, length)


def _stated_length(container: InputContainer, forced_fps: float | None) -> Length | None:
    stream = container.streams.video[0]
    fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
    frames = round((container.duration or 0) / av.time_base * fps)
    # A stated count includes the frames that an edit list hides, and in a fragmented file only the first fragment's.
    is_count_plausible = abs(stream.frames - frames) <= fps / 2
    frames = stream.frames if stream.frames and is_count_plausible else frames
    return Length(frames, forced_fps or fps) if frames > 0 else None


def _pixels(frame: av.VideoFrame) -> Pixels:
    """Grey stays grey, and sensor counts keep their depth. A phone's recording is turned upright."""
    layout = frame.format
    bits = layout.components[0].bits
    is_grey = len(layout.components) == 1 and not layout.has_palette and not layout.is_bayer
    if is_grey:
        pixels = frame.to_ndarray(format="gray16le" if bits > 8 else "gray")
    else:
        pixels = frame.to_ndarray(format="rgb48le" if bits > 12 else "rgb24")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90))) if frame.rotation else pixels
