"""Tracks as JSON Lines, as MOT text and drawn on the video. Each is written as it comes, so a kill loses little."""

import errno
import json
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from io import TextIOBase
from pathlib import Path
from typing import Any, BinaryIO

import av

from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_writable, open_output
from reid_fast.core.types import Pixels
from reid_fast.onboard.detection.mot import mot_lines
from reid_fast.onboard.tracking.results import Track
from reid_fast.onboard.video.annotation import Annotator

logger = logging.getLogger(__name__)

_TICKS_PER_SECOND = 1000
_TICK = Fraction(1, _TICKS_PER_SECOND)
# FFmpeg's format and options by suffix. Each frame is a fragment of its own, which plays without the file's end.
_CONTAINERS = {
    ".mp4": ("mp4", {"movflags": "frag_every_frame+empty_moov+default_base_moof", "flush_packets": "1"}),
    ".mkv": ("matroska", {"cluster_size_limit": "0", "flush_packets": "1"}),
}
_BT601 = 5  # the matrix by which FFmpeg converts RGB; unless a file says so, players take HD video for BT.709
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "g": "30"}  # it holds no frame back


def json_line(number: int, time: float, tracks: Sequence[Track], **more: float) -> str:
    """One frame's tracks as JSON.

    Args:
        number: The frame's number.
        time: Seconds since the first frame.
        tracks: Those of this frame.
        more: Further fields of the frame.
    """
    rows = [
        {
            "id": track.id,
            "box": [_rounded(coordinate, 2) for coordinate in track.box],
            "confidence": _rounded(track.confidence, 4),
            "predicted": track.predicted,
            "name": track.name,
            "nearest": track.nearest,
            "score": _rounded(track.score, 4),
            "reason": track.reason,
        }
        for track in tracks
    ]
    return json.dumps({"frame": number, "time": _rounded(time, 4), **more, "tracks": rows}, allow_nan=False)


def _rounded(value: float | None, digits: int) -> float | None:
    """JSON has no NaN and no infinity."""
    return round(float(value), digits) if value is not None and math.isfinite(value) else None


class VideoWriter:
    """H.264 with each frame at its own time, in a file that plays even if it is never closed.

    Args:
        path: An .mp4 or .mkv file. It is opened for the first frame.
        overwrite: Whether to replace it if it exists.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        if path.suffix.lower() not in _CONTAINERS:
            raise ReidError(f"A video cannot be saved as {path.name}. End the name with .mp4 or .mkv.")
        self._path, self._overwrite = path, overwrite
        self._cleanup = ExitStack()
        self._container: Any = None
        self._first_time = 0.0
        self._last_tick = -1

    def write(self, picture: Pixels, time: float) -> None:
        """Add an RGB picture, at `time` seconds. The file begins with the first picture, whatever its time."""
        if self._container is None:
            self._open(*picture.shape[:2])
            self._first_time = time
        tick = max(round((time - self._first_time) * _TICKS_PER_SECOND), self._last_tick + 1)
        # FFmpeg writes a frame once it has the next. Where frames are over a second apart, a copy pushes each one out.
        ticks = [tick, tick + 1] if tick - max(self._last_tick, 0) > _TICKS_PER_SECOND else [tick]
        frame = av.VideoFrame.from_ndarray(picture, "rgb24")
        frame.time_base = _TICK
        for frame_tick in ticks:
            frame.pts = frame_tick
            self._container.mux(self._stream.encode(frame))
        self._file.flush()
        self._last_tick = ticks[-1]

    def close(self) -> None:
        self._cleanup.close()

    def _open(self, height: int, width: int) -> None:
        self._file = self._cleanup.enter_context(open_output(self._path, self._overwrite))
        container_format, options = _CONTAINERS[self._path.suffix.lower()]
        self._container = self._cleanup.enter_context(av.open(self._file, "w", container_format, options=options))
        self._stream = self._container.add_stream("h264", rate=30, options=_ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.height, codec.width = height + height % 2, width + width % 2  # yuv420p has even sides
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        codec.colorspace = _BT601


class Outputs:
    """Where the tracks go. An output whose reader goes away is dropped, and the others carry on.

    No file is opened before its first frame, so a run that fails to start leaves earlier files as they were.

    Args:
        lines: Takes a line of JSON per frame.
        mot: A file for MOT text.
        video: An .mp4 or .mkv file for the annotated frames.
        overwrite: Whether to replace those files if they exist.
    """

    def __init__(
        self, lines: TextIOBase, mot: Path | None = None, video: Path | None = None, overwrite: bool = False
    ) -> None:
        for path in filter(None, (mot, video)):
            check_writable(path)
        self._lines: TextIOBase | None = lines
        self._mot_path, self._overwrite = mot, overwrite
        self._mot: BinaryIO | None = None
        self._video = VideoWriter(video, overwrite) if video else None
        self._annotator = Annotator()

    @property
    def wants_pictures(self) -> bool:
        return self._video is not None

    @property
    def all_gone(self) -> bool:
        return not (self._lines or self._mot_path or self._video)

    def write_picture(self, picture: Pixels, time: float, tracks: Sequence[Track], unix_time: float | None) -> None:
        """Add an RGB picture to the video, with its tracks drawn on it."""
        if self._video is not None:
            try:
                self._video.write(self._annotator.draw(picture, tracks, time, unix_time), time)
            except BrokenPipeError:
                with suppress(BrokenPipeError):
                    self._video.close()
                self._video = None

    def write_text(self, number: int, time: float, tracks: Sequence[Track], **more: float) -> None:
        """Write the MOT text and then the JSON, so that a frame that has been printed is in the files too."""
        if self._mot_path is not None:
            self._mot = self._mot or open_output(self._mot_path, self._overwrite)
            try:
                rows = [(track.id, track.box, track.confidence) for track in tracks]
                self._mot.write(mot_lines(number, rows).encode())
                self._mot.flush()
            except BrokenPipeError:
                self._mot_path = None
        if self._lines is not None:
            try:
                self._lines.write(json_line(number, time, tracks, **more) + "\n")
                self._lines.flush()
            except OSError as error:
                if not isinstance(error, ConnectionError) and error.errno != errno.EIO:  # a terminal that has closed
                    raise
                self._lines = None
                if not self.all_gone:
                    logger.info("Nothing reads standard output any more. The files are still being written.")

    def close(self) -> None:
        with ExitStack() as stack:
            for output in (self._mot, self._video):
                if output is not None:
                    stack.enter_context(suppress(BrokenPipeError))
                    stack.callback(output.close)
