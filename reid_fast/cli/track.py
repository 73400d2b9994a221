"""`reid-fast track`."""

import logging
import math
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import reid_fast
from reid_fast.cli.console import StandardOutput, discard_unsent
from reid_fast.cli.options import (
    BackendChoice,
    BackendOption,
    BlackHot,
    DetectorFamily,
    ModalityName,
    Model,
    Overwrite,
    Tiles,
    color_of,
    modality_of,
)
from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_outputs

if TYPE_CHECKING:
    from reid_fast.core.types import Color, Modality
    from reid_fast.embedder import Embedder
    from reid_fast.onboard.detection.mot import MotFile
    from reid_fast.onboard.video.pair_pipeline import PairSummary
    from reid_fast.onboard.video.pairs import SideBySide, TwoSources
    from reid_fast.onboard.video.pipeline import Camera, Stages, Summary
    from reid_fast.onboard.video.reader import Video

logger = logging.getLogger(__name__)


class FrameNumbers(str, Enum):
    from_1 = "from-1"
    from_0 = "from-0"
    names = "names"


def track(
    model: Model,
    source: Annotated[
        str, Argument(help="A video, a folder of frames, a camera's number, a URL or a GStreamer pipeline.")
    ],
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Of the video.")] = None,
    infrared: Annotated[
        str | None,
        Option(
            metavar="SOURCE",
            help="A thermal camera on the same mount as the visible SOURCE. If that shows both side by side: left or "
            "right, with a width in pixels unless it is half, as in right:640.",
        ),
    ] = None,
    gallery: Annotated[Path | None, Option(help="The people to recognise.")] = None,
    detections: Annotated[Path | None, Option(help="Take the boxes from this MOT file.")] = None,
    detector: Annotated[
        Path | None, Option(help="Find the boxes with this ONNX detector. Default for infrared: the built-in one.")
    ] = None,
    mot: Annotated[Path | None, Option(help="Write the tracks as MOT text too.")] = None,
    video: Annotated[Path | None, Option(help="Draw the tracks into this .mp4 or .mkv.")] = None,
    record: Annotated[
        Path | None, Option(metavar="DIR", help="Keep everyone's times, vectors and best crops, to review and search.")
    ] = None,
    start: Annotated[
        str | None, Option(metavar="TIME", help="Begin at this time of a recording: seconds, M:SS or H:MM:SS.")
    ] = None,
    end: Annotated[
        str | None, Option(metavar="TIME", help="Stop at this time, counted from the source's first frame.")
    ] = None,
    overwrite: Overwrite = False,
    black_hot: BlackHot = False,
    min_score: Annotated[float, Option(help="The score with which a box starts a track.")] = 0.5,
    memory: Annotated[float, Option(min=0, help="Seconds for which someone who left is remembered.")] = 120.0,
    every: Annotated[
        int, Option(min=1, metavar="N", help="Detect in every Nth frame, and predict the boxes in between.")
    ] = 1,
    hidden: Annotated[bool, Option(help="Report people who are behind someone else, at their predicted place.")] = True,
    tiles: Tiles = 1,
    detector_family: DetectorFamily = None,
    person_class: Annotated[int | None, Option(min=0, help="The detector's or MOT file's class for people.")] = None,
    frame_numbers: Annotated[
        FrameNumbers | None, Option(help="How the MOT file numbers the frames, if that is not clear from it.")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames a second. Default: the source's own, or else 30.")] = None,
    backend: BackendOption = BackendChoice.auto,
    infrared_detector: Annotated[
        Path | None, Option(help="The thermal camera's detector. Default: the built-in one.")
    ] = None,
    infrared_detector_family: Annotated[str | None, Option(help="As --detector-family, for that detector.")] = None,
    infrared_person_class: Annotated[int | None, Option(min=0, help="As --person-class, for that camera.")] = None,
    infrared_detections: Annotated[Path | None, Option(help="Take its boxes from this MOT file.")] = None,
    infrared_mot: Annotated[Path | None, Option(help="Write its boxes as MOT text, with the ids of --mot.")] = None,
    expected_offset: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="About how much later the thermal recording starts, if the two are over 15 seconds apart.",
        ),
    ] = None,
) -> None:
    """Follow people through a video and name those who are enrolled. Prints a line of JSON per frame."""
    from reid_fast.formats.record import check_record_folder, record_files
    from reid_fast.onboard.video.outputs import Outputs
    from reid_fast.onboard.video.pair_pipeline import track_pair
    from reid_fast.onboard.video.pipeline import track_video

    finder = _Finder(detections, detector, tiles, person_class, detector_family, frame_numbers)
    infrared_finder = _Finder(
        infrared_detections, infrared_detector, tiles, infrared_person_class, infrared_detector_family, frame_numbers
    )
    if infrared is None:
        _refuse_second_cameras_options(
            infrared_detector,
            infrared_detector_family,
            infrared_person_class,
            infrared_detections,
            infrared_mot,
            expected_offset,
        )
    elif modality == ModalityName.infrared:
        raise ReidError("With --infrared, the first source is the visible camera. Leave out --modality.")
    known_modality = modality_of(modality, black_hot) if infrared is None else "visible"
    finder.check("--", known_modality, offers_thermal=infrared is None)
    infrared_finder.check("--infrared-", "infrared")

    frames = reid_fast.read_video(source, _seconds(start, "--start") or 0.0, _seconds(end, "--end"), fps)
    pair = None if infrared is None else _pair(frames, source, infrared, expected_offset or 0.0, fps)
    outputs = Outputs(StandardOutput(), mot, video, overwrite, infrared_mot)
    inputs = [model, *frames.source.files, *(pair.videos["infrared"].source.files if pair else [])]
    inputs += _with_companions(gallery, "-journal") + finder.files + infrared_finder.files
    if record:
        check_record_folder(record, overwrite)
        if record.resolve() in [file.resolve() for file in (mot, infrared_mot, video) if file]:
            raise ReidError(f"{record} is named for two outputs. Give each a name of its own.")
    check_outputs([mot, infrared_mot, video, *(record_files(record) if record else [])], inputs, overwrite)

    finder.read_detections(frames, min_score)
    if pair:
        infrared_finder.read_detections(pair.videos["infrared"], min_score)
    embedder = reid_fast.load(model, backend.value, None if pair else known_modality)
    enrolled = reid_fast.Gallery(gallery, embedder, create=False) if gallery else None
    if enrolled and not enrolled.calibration:
        logger.warning(f"{gallery} has no threshold, so tracks get no names. Run: reid-fast gallery calibrate")
    if record:
        has_own_times = len(frames.source.files) == 1 and fps is None  # to which a telemetry file refers
        outputs.recorder = reid_fast.Recorder(
            record, embedder, frames.source.files[0] if has_own_times else None, overwrite
        )
    settings = reid_fast.TrackerSettings(min_score=min_score, memory=memory, report_hidden=hidden)

    if pair is None:
        camera = finder.camera(embedder, backend, known_modality, color_of(black_hot), every)
        tracker = reid_fast.Tracker(embedder, enrolled, settings=settings)
        with _stopping(frames.stop), closing(outputs), frames:
            summary, stages = track_video(frames, camera, tracker, outputs)
        discard_unsent(sys.stdout)
        if not outputs.all_gone:  # after `| head`, nothing more is wanted
            _log_frames(summary, "frames")
            _log_stages(stages)
        finder.check_length(summary)
        return

    pair_tracker = reid_fast.TwoCameraTracker(embedder, enrolled, settings, expected_offset or 0.0)
    cameras: dict[Modality, Camera] = {
        "visible": finder.camera(embedder, backend, "visible", "rgb", every),
        "infrared": infrared_finder.camera(embedder, backend, "infrared", color_of(black_hot), every),
    }
    with _stopping(pair.stop), closing(outputs):
        both = track_pair(pair, cameras, pair_tracker, outputs)
    discard_unsent(sys.stdout)
    if not outputs.all_gone:
        _log_pair(both)
    for failed, error in pair.errors.items():
        raise ReidError(f"The {failed} camera failed, and the other was tracked without it. {error}")
    finder.check_length(both.cameras["visible"])
    infrared_finder.check_length(both.cameras["infrared"])


@dataclass
class _Finder:
    """Where one camera's boxes come from: a MOT file, an ONNX detector, or else the built-in thermal one."""

    detections: Path | None
    detector: Path | None
    tiles: int
    person_class: int | None
    family: str | None
    frame_numbers: FrameNumbers | None
    _mot_file: "MotFile | None" = None

    @property
    def files(self) -> list[Path]:
        return _with_companions(self.detections) + _with_companions(self.detector, ".data", "_data")

    def check(self, prefix: str, modality: "Modality | None", offers_thermal: bool = False) -> None:
        """Refuse options that give no source of boxes, or two. Their names begin with `prefix`."""
        either = f"Give either {prefix}detections or {prefix}detector"
        if self.detections and self.detector:
            raise ReidError(f"{either}, not both.")
        if not (self.detections or self.detector or modality == "infrared"):
            rest = ", or --modality infrared for the built-in thermal detector" if offers_thermal else ""
            raise ReidError(f"{either}{rest}. To get a detector for visible video, run: reid-fast detector")

    def read_detections(self, video: "Video", min_score: float) -> None:
        from reid_fast.onboard.detection.mot import MotFile, Numbering

        if self.detections:
            numbering: Numbering | None = self.frame_numbers.value if self.frame_numbers else None
            self._mot_file = MotFile(self.detections, self.person_class, video.source.frame_labels, numbering)
            self._mot_file.check_scores(min_score)

    def camera(
        self, model: "Embedder", backend: BackendChoice, modality: "Modality | None", color: "Color", every: int
    ) -> "Camera":
        from reid_fast.onboard.video.pipeline import Camera, boxes_from_detector, boxes_from_file

        if self._mot_file:
            return Camera(model, boxes_from_file(self._mot_file), modality, color, every, self._mot_file.frame_number)
        detector = reid_fast.Detector(self.detector, backend.value, self.tiles, self.person_class, self.family)
        return Camera(model, boxes_from_detector(detector, color), modality, color, every)

    def check_length(self, summary: "Summary") -> None:
        if self._mot_file and summary.last_number:
            self._mot_file.check_length(summary.last_number)


def _refuse_second_cameras_options(*values: object) -> None:
    if any(value is not None for value in values):
        raise ReidError(
            "--expected-offset and the --infrared-... options need a second camera. Give --infrared SOURCE."
        )


def _pair(visible: "Video", source: str, infrared: str, offset: float, fps: float | None) -> "TwoSources | SideBySide":
    """The two cameras' frames. The infrared video covers the visible one's range of time, at the expected `offset`."""
    from reid_fast.onboard.video.pairs import SideBySide, TwoSources

    if part := re.fullmatch(r"(left|right)(?::([0-9]{1,6}))?", infrared):
        return SideBySide(visible, "left" if part[1] == "left" else "right", int(part[2]) if part[2] else None)
    if infrared == source:
        raise ReidError(
            "Both cameras have the same source. If it shows them side by side, give --infrared left or right."
        )
    if not math.isfinite(offset) or offset >= visible.end:
        raise ReidError(f"An offset of {offset} seconds leaves no infrared frame to track. Correct --expected-offset.")
    start = max(visible.start - offset, 0) if visible.start else 0
    end = None if visible.end == math.inf else visible.end - offset
    return TwoSources(visible, reid_fast.read_video(infrared, start, end, fps))


def _seconds(text: str | None, option: str) -> float | None:
    """A time as seconds, or as the annotated video's clock shows it."""
    if text is None:
        return None
    if not re.fullmatch(r"([0-9]+(:[0-5]?[0-9]){0,2}(\.[0-9]*)?|\.[0-9]+)", text):
        raise ReidError(f"{option} {text} is not a time. Give seconds, M:SS or H:MM:SS, such as 90.5 or 1:30.5.")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def _with_companions(file: Path | None, *endings: str) -> list[Path]:
    """The file, and those beside it that belong to it."""
    return [file, *(Path(f"{file}{ending}") for ending in endings)] if file else []


def _log_frames(summary: "Summary", frames: str) -> None:
    logger.info(
        f"Tracked {summary.frames:,} {frames}" + (f" and dropped {summary.dropped:,}." if summary.dropped else ".")
    )
    if summary.unreadable:
        logger.warning(f"Nobody was looked for in {summary.unreadable:,} of them, which could not be read.")


def _log_stages(stages: "Stages") -> None:
    logger.info(f"{'stage':<16}{'p50 ms':>9}{'p99 ms':>9}")
    for stage, (p50, p99) in stages.items():
        logger.info(f"{stage:<16}{p50:>9.2f}{p99:>9.2f}")


def _log_pair(summary: "PairSummary") -> None:
    for modality, camera in summary.cameras.items():
        _log_frames(camera, f"{modality} frames")
    if summary.alignment is None:
        logger.warning(
            "The two cameras were never aligned, so nobody was joined. Both have to see someone at the same time. "
            "If the recordings start more than 15 seconds apart, give --expected-offset."
        )
    else:
        offset = summary.alignment.time_offset
        about_offset = "Nobody's motion showed the time offset" if offset is None else f"Time offset: {offset:+.2f} s"
        logger.info(f"The two cameras were aligned for {summary.aligned_share:.0%} of the frames. {about_offset}.")
    _log_stages(summary.stages)


@contextmanager
def _stopping(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C call `stop`, so that the frame in hand is finished and the outputs are closed."""

    def handle(number: int, _: object) -> None:
        stop()
        signal.signal(number, signal.SIG_DFL)  # a second one ends even a read that never returns

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
