"""`reid-fast track`."""

import logging
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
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
    from reid_fast.onboard.video.pipeline import Summary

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
    gallery: Annotated[Path | None, Option(help="The people to recognise.")] = None,
    detections: Annotated[Path | None, Option(help="Take the boxes from this MOT file.")] = None,
    detector: Annotated[
        Path | None, Option(help="Find the boxes with this ONNX detector. Default for infrared: the built-in one.")
    ] = None,
    mot: Annotated[Path | None, Option(help="Write the tracks as MOT text too.")] = None,
    video: Annotated[Path | None, Option(help="Draw the tracks into this .mp4 or .mkv.")] = None,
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
) -> None:
    """Follow people through a video and name those who are enrolled. Prints a line of JSON per frame."""
    from reid_fast.onboard.detection.mot import MotFile, Numbering
    from reid_fast.onboard.video.outputs import Outputs
    from reid_fast.onboard.video.pipeline import boxes_from_detector, boxes_from_file, track_video

    known_modality, color = modality_of(modality, black_hot), color_of(black_hot)
    if detections and detector:
        raise ReidError("Give either --detections or --detector, not both.")
    if not (detections or detector or known_modality == "infrared"):
        raise ReidError(
            "Give either --detections or --detector, or --modality infrared for the built-in thermal detector. "
            "To get a detector for visible video, run: reid-fast detector"
        )
    frames = reid_fast.read_video(source, _seconds(start, "--start") or 0.0, _seconds(end, "--end"), fps)
    outputs = Outputs(StandardOutput(), mot, video, overwrite)
    inputs = [model, detections, *frames.source.files]
    inputs += _with_companions(gallery, "-journal") + _with_companions(detector, ".data", "_data")
    check_outputs([mot, video], inputs, overwrite)

    mot_file = None
    if detections:
        numbering: Numbering | None = frame_numbers.value if frame_numbers else None
        mot_file = MotFile(detections, person_class, frames.source.frame_labels, numbering)
        mot_file.check_scores(min_score)
        detect = boxes_from_file(mot_file)
    embedder = reid_fast.load(model, backend.value, known_modality)
    enrolled = reid_fast.Gallery(gallery, embedder, create=False) if gallery else None
    if enrolled and not enrolled.calibration:
        logger.warning(f"{gallery} has no threshold, so tracks get no names. Run: reid-fast gallery calibrate")
    if not detections:
        from reid_fast.onboard.detection.detector import Detector

        detect = boxes_from_detector(Detector(detector, backend.value, tiles, person_class, detector_family), color)
    settings = reid_fast.TrackerSettings(min_score=min_score, memory=memory, report_hidden=hidden)
    tracker = reid_fast.Tracker(embedder, enrolled, settings=settings)

    frame_number = mot_file.frame_number if mot_file else int
    with _stopping(frames.stop), closing(outputs), frames:
        summary = track_video(frames, detect, tracker, outputs, known_modality, color, every, frame_number)
    discard_unsent(sys.stdout)
    if not outputs.all_gone:  # after `| head`, nothing more is wanted
        _log_summary(summary)
    if mot_file and summary.last_number:
        mot_file.check_length(summary.last_number)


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


def _log_summary(summary: "Summary") -> None:
    logger.info(
        f"Tracked {summary.frames:,} frames" + (f" and dropped {summary.dropped:,}." if summary.dropped else ".")
    )
    if summary.unreadable:
        logger.warning(f"Nobody was looked for in {summary.unreadable:,} of them, which could not be read.")
    logger.info(f"{'stage':<16}{'p50 ms':>9}{'p99 ms':>9}")
    for stage, (p50, p99) in summary.milliseconds.items():
        logger.info(f"{stage:<16}{p50:>9.2f}{p99:>9.2f}")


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
