"""Opening a source, and reading it frame by frame."""

import atexit
import itertools
import logging
import os
import re
import select
import shlex
import shutil
import subprocess
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import av
import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels
from reid_fast.data.folders import images_in, subfolder
from reid_fast.data.preprocess import MAX_PIXELS, decode

logger = logging.getLogger(__name__)

TIMEOUT = 5.0  # seconds of silence after which a live source counts as lost
_START_UP = 30.0  # seconds for a pipeline's first frame
_DEFAULT_FPS = 30.0
_LOW_LATENCY = {"rtsp_transport": "tcp", "flags": "low_delay", "analyzeduration": "500000"}
# Before version 19, which needs Python 3.11, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


class VideoFrame(NamedTuple):
    number: int  # from 1, counting dropped frames
    time: float  # seconds since the first frame
    pixels: Callable[[], Pixels]  # RGB or one channel; a dropped frame is never converted


Frames = Generator[VideoFrame, None, None]


@dataclass(frozen=True)
class VideoSource:
    name: str  # for messages, so without a password
    live: bool
    read: Callable[[], Frames]
    frame_labels: Sequence[int] | None = None  # for a folder, the number in the name of each frame's file


def find_source(text: str, fps: float | None = None) -> VideoSource:
    """`fps` replaces a recording's own frame times."""
    text = unquote(text[7:]) if text.startswith("file://") else text
    path = Path(f"/dev/video{text}" if text.isdecimal() and not Path(text).exists() else text)
    if "!" in text and re.match(r"\w+[ !]", text) and not os.path.exists(text):  # noqa: PTH110  # any length
        element = re.split("[ !]", text)[0]
        return VideoSource(
            f"The {element} pipeline", "filesrc" not in element, partial(_gstreamer, text, fps or _DEFAULT_FPS)
        )
    if url := re.match(r"([a-zA-Z][\w+]*://)(?:.*@)?([\w.:\[\]-]*)", text):
        name, recording = url[1] + url[2], re.match(r"https?://[^?]*\.(mp4|mkv|mov|avi)(\?|$)", text, re.I)
        options = {} if recording else _LOW_LATENCY
        return VideoSource(name, not recording, partial(_container, text, name, fps, options=options, timeout=TIMEOUT))
    if path.is_char_device():
        return VideoSource(str(path), True, partial(_container, str(path), str(path), format="v4l2", timeout=TIMEOUT))
    if path.is_dir():
        paths = _frame_files(subfolder(path, "img1") or path)
        return VideoSource(text, False, partial(_folder, paths, fps or _DEFAULT_FPS), _frame_labels(paths))
    if not path.exists():
        shown = "of that name" if re.search("[@=]", text) else path
        raise ReidError(
            f"There is no file, folder or camera {shown}. Give one, a URL such as rtsp://host/stream, "
            "or a GStreamer pipeline in quotes."
        )
    if path.suffix.lower() in (".tif", ".tiff"):
        raise ReidError(f"Only the first page of {path} would be read. Save each frame as a file, and give the folder.")
    return VideoSource(text, False, partial(_container, f"file:{path}", text, fps))


def _frame_files(folder: Path) -> list[Path]:
    def natural(path: Path) -> list[Any]:  # frame9 comes before frame10
        return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"([0-9]+)", path.stem.lower()))]

    if not (paths := sorted(images_in(folder), key=natural)):
        raise ReidError(f"{folder} holds no images. Give a folder of frames.")
    return paths


def _frame_labels(paths: Sequence[Path]) -> list[int] | None:
    """The number in each name. Of several, as in cam2_0060_v1, it is the last that grows from file to file."""
    numbers = [[int(digits) for digits in reversed(re.findall("[0-9]+", path.stem))] for path in paths]
    for labels in zip(*numbers, strict=False):
        if all(earlier < later for earlier, later in itertools.pairwise(labels)):
            return list(labels)
    return None


def _folder(paths: Sequence[Path], fps: float) -> Frames:
    for index, path in enumerate(paths):
        yield VideoFrame(index + 1, index / fps, partial(decode, path))


def _container(file: Any, name: str, fps: float | None = None, **settings: Any) -> Frames:
    try:
        with av.open(file, **_ANY_TAGS, **settings) as container:
            if not container.streams.video:
                raise ReidError(f"{name} has no video. Check the source.")
            stream = container.streams.video[0]
            if not settings:  # a file: decoding several frames at once would delay a live source
                stream.codec_context.thread_type = "AUTO"
            step, start, time = 1 / float(fps or stream.guessed_rate or _DEFAULT_FPS), None, 0.0
            for index, frame in enumerate(_decoded(container, stream, name)):
                if frame is None:
                    continue
                if frame.width * frame.height > MAX_PIXELS:
                    raise ReidError(f"{name} has frames of more than {MAX_PIXELS:,} pixels. Scale it down.")
                stamp = index * step if fps or frame.time is None else frame.time
                if start is None or stamp - start < time:  # joined recordings start their clocks again
                    start = stamp - (time + step if index else 0)
                time = stamp - start
                yield VideoFrame(index + 1, time, partial(_pixels, frame))
    except av.FFmpegError as error:
        raise ReidError(f"{name} cannot be read as video ({error.strerror}). Check the source.") from None


def _decoded(container: Any, stream: Any, name: str) -> Iterator[av.VideoFrame | None]:
    """A damaged packet gives None, which keeps its frame's number."""
    damaged = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (damaged := damaged + 1) == 1:
                logger.warning(f"{name} has damaged frames, which are skipped.")
            yield None


def _pixels(frame: av.VideoFrame) -> Pixels:
    """Grey stays grey, and sensor counts keep their depth. A phone's recording is turned upright."""
    form = frame.format
    if len(form.components) == 1 and not form.has_palette and not form.is_bayer:
        pixels = frame.to_ndarray(format="gray16le" if form.components[0].bits > 8 else "gray")
    else:
        pixels = frame.to_ndarray(format="rgb48le" if form.components[0].bits > 12 else "rgb24")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90))) if frame.rotation else pixels


def _gstreamer(pipeline: str, fps: float) -> Frames:
    """The system's GStreamer, which on a Jetson has the camera and decoder plugins, hands frames over a pipe."""
    if shutil.which("gst-launch-1.0") is None:
        raise ReidError("A pipeline needs gst-launch-1.0. Install gstreamer1.0-tools and gstreamer1.0-plugins-bad.")
    pipeline = re.sub(r"!\s*appsink[^!]*$", "", pipeline)
    try:
        words = shlex.split(f"{pipeline} ! videoconvert ! pnmenc ! fdsink fd=1")
    except ValueError as error:
        raise ReidError(f"The pipeline cannot be read ({error}). Check its quotes.") from error
    # Its own session, so that Ctrl-C reaches us alone. It ends at the next frame if we are killed.
    with subprocess.Popen(["gst-launch-1.0", "-q", *words], stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout is not None
        atexit.register(process.kill)
        try:
            for number in itertools.count(1):
                if not select.select([process.stdout], [], [], TIMEOUT if number > 1 else _START_UP)[0]:
                    raise ReidError("The GStreamer pipeline gives no frames. Check its source.")
                header = b"".join(process.stdout.readline(20) for _ in range(3))
                if not (found := re.fullmatch(rb"P([56])\n(\d+) (\d+)\n(255|65535)\n", header)):
                    break
                shape = int(found[3]), int(found[2]), *([3] if found[1] == b"6" else [])
                pixels = np.empty(shape, ">u2" if found[4] == b"65535" else "u1")
                if process.stdout.readinto(pixels) < pixels.nbytes:  # type: ignore[attr-defined]
                    break
                yield VideoFrame(
                    number, (number - 1) / fps, partial(pixels.astype, pixels.dtype.newbyteorder("="), copy=False)
                )
            if header or process.wait():
                raise ReidError("The GStreamer pipeline failed; its own message is above. Leave the sink out of it.")
        finally:
            process.kill()
            atexit.unregister(process.kill)
