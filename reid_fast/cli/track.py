"""`reid-fast track`."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import reid_fast
from reid_fast.cli.console import discard_unsent
from reid_fast.cli.options import Backend, BackendName, BlackHot, ModalityName, Model, Overwrite, color_of, modality_of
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
    detector: Annotated[Path | None, Option(help="Find the boxes with this ONNX detector.")] = None,
    mot: Annotated[Path | None, Option(help="Write the tracks as MOT text too.")] = None,
    video: Annotated[Path | None, Option(help="Draw the tracks into this .mp4 or .mkv.")] = None,
    overwrite: Overwrite = False,
    black_hot: BlackHot = False,
    min_score: Annotated[float, Option(help="The score with which a box starts a track.")] = 0.5,
    memory: Annotated[float, Option(min=0, help="Seconds for which someone who left is remembered.")] = 120.0,
    every: Annotated[
        int, Option(min=1, metavar="N", help="Detect in every Nth frame, and predict the boxes in between.")
    ] = 1,
    tiles: Annotated[int, Option(min=1, max=16, help="Also detect in N x N tiles, for small people.")] = 1,
    detector_family: Annotated[
        str | None, Option(help="The kind of detector, such as yolox, if its file does not say.")
    ] = None,
    person_class: Annotated[int | None, Option(min=0, help="The detector's or MOT file's class for people.")] = None,
    frame_numbers: Annotated[
        FrameNumbers | None, Option(help="How the MOT file numbers the frames, if that is not clear from it.")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames a second. Default: the source's own, or else 30.")] = None,
    backend: Backend = BackendName.auto,
) -> None:
    """Follow people through a video and name those who are enrolled. Prints a line of JSON per frame."""
    from reid_fast.onboard.detection.mot import MotFile, Numbering
    from reid_fast.onboard.video.outputs import Outputs
    from reid_fast.onboard.video.pipeline import boxes_from_detector, boxes_from_file, track_video
    from reid_fast.onboard.video.sources import find_source

    if (detections is None) == (detector is None):
        raise ReidError("Give either --detections or --detector. To get a detector, run: reid-fast detector")
    video_source, color = find_source(source, fps), color_of(black_hot)
    outputs = Outputs(sys.stdout, mot, video, overwrite)
    inputs = [model, detections, *video_source.files]
    inputs += _with_companions(gallery, "-journal") + _with_companions(detector, ".data", "_data")
    check_outputs([mot, video], inputs, overwrite)

    mot_file = None
    if detections:
        numbering: Numbering | None = frame_numbers.value if frame_numbers else None
        mot_file = MotFile(detections, person_class, video_source.frame_labels, numbering)
        mot_file.check_scores(min_score)
        detect = boxes_from_file(mot_file)
    embedder = reid_fast.load(model, backend.value)
    enrolled = reid_fast.Gallery(gallery, embedder, create=False) if gallery else None
    if enrolled and not enrolled.calibration:
        logger.warning(f"{gallery} has no threshold, so tracks get no names. Run: reid-fast gallery calibrate")
    if detector:
        from reid_fast.onboard.detection.detector import Detector

        detect = boxes_from_detector(Detector(detector, backend.value, tiles, person_class, detector_family), color)
    tracker = reid_fast.Tracker(embedder, enrolled, min_score=min_score, memory=memory)

    with _stopping() as stop, closing(outputs):
        summary = track_video(
            video_source,
            detect,
            tracker,
            outputs,
            modality_of(modality, black_hot),
            color,
            every=every,
            stop=stop,
            frame_number=mot_file.frame_number if mot_file else int,
        )
    discard_unsent(sys.stdout)
    if not outputs.all_gone:  # after `| head`, nothing more is wanted
        _log_summary(summary)
    if mot_file and summary.finished:
        mot_file.check_length(summary.frames + summary.dropped)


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
def _stopping() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C set the event, so that the frame in hand is finished and the outputs are closed."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # a second one ends even a read that never returns

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
