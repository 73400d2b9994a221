"""Tracks as JSON Lines, as MOT text and drawn on the video. Each is written as it comes, so a kill loses little."""

import errno
import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from io import TextIOBase
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import av

from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_writable, open_output
from reid_fast.core.types import Modality, Pixels
from reid_fast.onboard.detection.mot import mot_lines
from reid_fast.onboard.record.recorder import Recorder
from reid_fast.onboard.tracking.events import Event, Events
from reid_fast.onboard.tracking.results import Box, Track, View, in_infrared
from reid_fast.onboard.tracking.two_cameras.alignment import Alignment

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


class PairResult(NamedTuple):
    """What a second camera adds to a `FrameResult`."""

    infrared_number: int | None
    alignment: Alignment | None


class FrameResult(NamedTuple):
    """What is known after one frame, or after the frames of one moment from two cameras."""

    time: float  # seconds since the first frame
    tracks: list[Track]
    views: Mapping[Modality, View]  # of the cameras that gave a frame
    number: int | None  # the frame's; with two cameras, the visible one's latest, or None while that gives none
    unix_time: float | None = None  # for a live source
    is_unreadable: bool = False
    pair: PairResult | None = None  # with two cameras


class Sink(Protocol):
    """Where a frame loop's results go: to `Outputs`, or into a harvest."""

    @property
    def wants_pictures(self) -> bool:
        """Whether the tracks are to be drawn on the frames."""

    @property
    def all_gone(self) -> bool:
        """Whether nothing more is wanted, which ends the loop."""

    def write_picture(self, picture: Pixels, time: float) -> None: ...

    def write_tracks(self, result: FrameResult, is_last: bool = False) -> None: ...


def json_line(result: FrameResult, events: Sequence[Event] = ()) -> str:
    line: dict[str, Any] = {"frame": result.number, "time": _rounded(result.time, 4)}
    if result.unix_time:
        line["unix_time"] = result.unix_time
    if result.is_unreadable:
        line["unreadable"] = True
    if result.pair:
        alignment = result.pair.alignment
        line["infrared_frame"] = result.pair.infrared_number
        line["alignment"] = alignment and {
            "matrix": alignment.matrix.round(4).tolist(),
            "time_offset": _rounded(alignment.time_offset, 3),
        }
    line["tracks"] = [_track_fields(track, result.pair is not None) for track in result.tracks]
    if events:
        line["events"] = [event.as_json() for event in events]
    return json.dumps(line, allow_nan=False)


def _track_fields(track: Track, has_two_cameras: bool) -> dict[str, Any]:
    fields = {"id": track.id, "box": _rounded_box(track.box), "confidence": _rounded(track.confidence, 4)}
    if has_two_cameras:
        fields["infrared_box"] = _rounded_box(track.infrared_box)
        fields["infrared_confidence"] = _rounded(track.infrared_confidence, 4)
    return fields | {
        "predicted": track.predicted,
        "name": track.name,
        "basis": track.basis,
        "nearest": track.nearest,
        "score": _rounded(track.score, 4),
        "reason": track.reason,
    }


def _rounded_box(box: Box | None) -> list[float | None] | None:
    return None if box is None else [_rounded(coordinate, 2) for coordinate in box]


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


class _MotWriter:
    """One camera's tracks as MOT text. The file is opened for the first frame."""

    def __init__(self, path: Path | None, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite  # no path once its reader has gone
        self._file: BinaryIO | None = None

    def write(self, number: int | None, tracks: Iterable[Track]) -> None:
        if self.path is None or number is None:
            return
        self._file = self._file or open_output(self.path, self._overwrite)
        try:
            rows = [(track.id, track.box, track.confidence) for track in tracks if track.box]
            self._file.write(mot_lines(number, rows).encode())
            self._file.flush()
        except BrokenPipeError:
            self.path = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Outputs:
    """Where the tracks go. An output whose reader goes away is dropped, and the others carry on.

    No file is opened before its first frame, so a run that fails to start leaves earlier files as they were.

    Args:
        lines: Takes a line of JSON per frame.
        mot: A file for MOT text.
        video: An .mp4 or .mkv file for the annotated frames.
        overwrite: Whether to replace those files if they exist.
        infrared_mot: With two cameras, a file for the MOT text of the infrared one.

    Attributes:
        recorder: Set it to keep a record too. It is closed with the others.
    """

    def __init__(
        self,
        lines: TextIOBase,
        mot: Path | None = None,
        video: Path | None = None,
        overwrite: bool = False,
        infrared_mot: Path | None = None,
    ) -> None:
        for path in filter(None, (mot, video, infrared_mot)):
            check_writable(path)
        self.recorder: Recorder | None = None
        self._lines: TextIOBase | None = lines
        self._mot, self._infrared_mot = _MotWriter(mot, overwrite), _MotWriter(infrared_mot, overwrite)
        self._video = VideoWriter(video, overwrite) if video else None
        self._events = Events()
        self._last: FrameResult | None = None

    @property
    def wants_pictures(self) -> bool:
        return self._video is not None

    @property
    def all_gone(self) -> bool:
        return not (self._lines or self._mot.path or self._infrared_mot.path or self._video or self.recorder)

    def write_picture(self, picture: Pixels, time: float) -> None:
        """Add an RGB picture to the video."""
        if self._video is not None:
            try:
                self._video.write(picture, time)
            except BrokenPipeError:
                with suppress(BrokenPipeError):
                    self._video.close()
                self._video = None

    def write_tracks(self, result: FrameResult, is_last: bool = False) -> None:
        """The JSON goes last, so that a frame that has been printed is in the MOT text too."""
        if self.recorder:
            self.recorder.update(result.time, result.tracks, result.views, result.unix_time)
        if result.pair is None or "visible" in result.views:
            self._mot.write(result.number, result.tracks)
        if result.pair and "infrared" in result.views:
            self._infrared_mot.write(result.pair.infrared_number, map(in_infrared, result.tracks))
        events = self._events.update(result.time, result.tracks)
        self._print(json_line(result, events + self._events.finish() if is_last else events))
        self._last = result

    def close(self) -> None:
        """If the last frame was not known to be the last, its line is printed again for those who are now lost."""
        with ExitStack() as stack:
            if self.recorder:  # it is closed last, as it raises if the disk was full
                stack.callback(self.recorder.close)
            for output in (self._mot, self._infrared_mot, self._video):
                if output is not None:
                    stack.enter_context(suppress(BrokenPipeError))
                    stack.callback(output.close)
            if self._last and (events := self._events.finish()):
                self._print(json_line(self._last, events))

    def _print(self, line: str) -> None:
        if self._lines is None:
            return
        try:
            self._lines.write(line + "\n")
            self._lines.flush()
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.EIO:  # a terminal that has closed
                raise
            self._lines = None
            if not self.all_gone:
                logger.info("Nothing reads standard output any more. The files are still being written.")
