"""Finding out what kind of source a user named, and reading a folder of frames."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.urls import file_of_url, public_name
from reid_fast.data.folders import images_in, subfolder
from reid_fast.data.preprocess import decode
from reid_fast.data.text import read_text
from reid_fast.onboard.video.ffmpeg import UrlReader, read_camera, read_file
from reid_fast.onboard.video.frames import DEFAULT_FPS, Frames, Length, SourceFrame, VideoSource
from reid_fast.onboard.video.gstreamer import pipeline_source

MIN_FPS, MAX_FPS = 0.01, 1000
_PLAYLIST_STARTS = (b"#EXTM3U", b"ffconcat")


def find_source(text: str, fps: float | None = None) -> VideoSource:
    """The source that `text` names. Nothing is opened or contacted until it is read.

    Args:
        text: A video file, a folder of frames, a camera's number or device, a URL, or a GStreamer pipeline.
        fps: Replaces a recording's own frame times.
    """
    if fps is not None and not MIN_FPS <= fps <= MAX_FPS:
        raise ReidError(f"A frame rate is from {MIN_FPS} to {MAX_FPS}, not {fps}. Correct --fps.")
    if not os.path.exists(text):  # noqa: PTH110  # Path.exists raises for a text that is too long to be a path
        if re.match(r"\w+( .*)?!|\w+ +[\w-]+=|\w+://\S* +!", text, re.S):
            return pipeline_source(text, fps)
        if path := file_of_url(text):
            return _local_source(path, fps)
        if scheme := re.match(r"[a-zA-Z][\w+.-]*://", text):
            url, name = scheme[0].lower() + text[scheme.end() :], public_name(text)
            return VideoSource(name, UrlReader(url, name, fps).read)
        if text.isdecimal():
            return _local_source(Path(f"/dev/video{text}"), fps)
    return _local_source(Path(text), fps)


def _local_source(path: Path, fps: float | None) -> VideoSource:
    if not os.path.exists(path):  # noqa: PTH110
        may_hold_password = re.search("[@=]", str(path))
        raise ReidError(
            f"There is no file, folder or camera {'of that name' if may_hold_password else path}. "
            "Give one, a URL such as rtsp://host/stream, or a GStreamer pipeline in quotes."
        )
    if path.is_char_device():
        return VideoSource(str(path), partial(read_camera, path))
    if path.is_dir():
        return _folder_source(path, fps)
    if path.suffix.lower() in (".tif", ".tiff"):
        raise ReidError(f"Only the first page of {path} would be read. Save each frame as a file, and give the folder.")
    return VideoSource(str(path), partial(read_file, path, fps), list(_with_parts(path, set())))


def _with_parts(path: Path, found: set[Path]) -> Iterator[Path]:
    """The file and, if it is a playlist, the files that it lists."""
    yield path
    found.add(path.resolve())
    if not path.is_file():  # what is read from a pipe is gone
        return
    with path.open("rb") as file:
        if not file.read(8).startswith(_PLAYLIST_STARTS):
            return
        lines = os.fsdecode(file.read()).splitlines()
    for line in lines:
        part = path.parent / re.sub(r"""^file\s+|^#.*URI="|["'](,.*)?$|['"]""", "", line.strip())
        with suppress(OSError, ValueError):  # not every line is a path
            if part.is_file() and part.resolve() not in found:
                yield from _with_parts(part, found)


def _folder_source(folder: Path, fps: float | None) -> VideoSource:
    """A folder of frames, or a MOTChallenge sequence: seqinfo.ini beside the frames' folder, img1."""
    settings_file = _sequence_file(folder)
    settings = _sequence_settings(settings_file) if settings_file else {}
    frames_folder = subfolder(folder, settings.get("imdir", "img1").lower()) or folder
    paths = sorted(images_in(frames_folder), key=_natural_order)
    if not paths:
        raise ReidError(f"{frames_folder} holds no images. Give a folder of frames.")
    if fps is None and settings_file:
        stated = settings.get("framerate", "")
        with suppress(ValueError):
            fps = float(stated.replace(",", "."))
        if fps is None or not MIN_FPS <= fps <= MAX_FPS:
            raise ReidError(f"{settings_file} has the frameRate {stated!r}. Correct it, or give --fps.")
    files = [*paths, settings_file] if settings_file else paths
    return VideoSource(str(folder), partial(_read_folder, paths, fps or DEFAULT_FPS), files, _frame_labels(paths))


def _sequence_file(folder: Path) -> Path | None:
    """The seqinfo.ini in this folder, or the one above it that names it as the frames' folder."""
    if (folder / "seqinfo.ini").is_file():
        return folder / "seqinfo.ini"
    folder = folder.resolve()
    above = folder.parent / "seqinfo.ini"
    is_its_own = above.is_file() and _sequence_settings(above).get("imdir", "img1").lower() == folder.name.lower()
    return above if is_its_own else None


def _sequence_settings(path: Path) -> dict[str, str]:
    """By their names in lower case. Section headings and comments are left out."""
    found = re.findall(r"^[^\S\n]*(\w+)[^\S\n]*[=:]([^;#\n]*)", "\n".join(read_text(path).splitlines()), re.M)
    return {name.lower(): value.strip().strip('"') for name, value in found}


def _natural_order(path: Path) -> list[int | str]:
    """Puts frame9 before frame10."""
    parts = re.split("([0-9]+)", path.stem.lower())  # text and numbers take turns
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _frame_labels(paths: Sequence[Path]) -> list[int] | None:
    """The number in each name. Of several, as in cam2_0060_v1, it is the last that grows from file to file."""
    numbers = [[int(digits) for digits in reversed(re.findall("[0-9]+", path.stem))] for path in paths]
    for labels in zip(*numbers, strict=False):
        if all(earlier < later for earlier, later in itertools.pairwise(labels)):
            return list(labels)
    return None


def _read_folder(paths: Sequence[Path], fps: float, start: float) -> Frames:
    """A file is opened only when its pixels are asked for, so those before `start` cost nothing."""
    length = Length(len(paths), fps)
    for index, path in enumerate(paths):
        yield SourceFrame(index + 1, index / fps, partial(decode, path), length=length)
