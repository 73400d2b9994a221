"""`reid-fast track`."""

import importlib
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import reid_fast
from reid_fast.cli.console import StandardOutput, discard_unsent
from reid_fast.cli.footage import (
    DetectorFile,
    End,
    Every,
    ExpectedOffset,
    Finder,
    Fps,
    FrameNumbering,
    InfraredDetector,
    InfraredDetectorFamily,
    InfraredPersonClass,
    MinScore,
    PersonClass,
    Start,
    first_modality,
    open_pair,
    parse_time,
    refuse_second_cameras_options,
    stopping,
    with_companions,
)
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
)
from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_outputs
from reid_fast.onboard.tracking.settings import MAX_OFFSET

if TYPE_CHECKING:
    from reid_fast.core.types import Modality
    from reid_fast.onboard.video.camera import Camera, Summary
    from reid_fast.onboard.video.pair_pipeline import PairSummary
    from reid_fast.onboard.video.pipeline import Stages

logger = logging.getLogger(__name__)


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
    detector: DetectorFile = None,
    mot: Annotated[Path | None, Option(help="Write the tracks as MOT text too.")] = None,
    video: Annotated[Path | None, Option(help="Draw the tracks into this .mp4 or .mkv.")] = None,
    record: Annotated[
        Path | None, Option(metavar="DIR", help="Keep everyone's times, vectors and best crops, to review and search.")
    ] = None,
    start: Start = None,
    end: End = None,
    overwrite: Overwrite = False,
    black_hot: BlackHot = False,
    min_score: MinScore = 0.5,
    memory: Annotated[float, Option(min=0, help="Seconds for which someone who left is remembered.")] = 120.0,
    every: Every = 1,
    hidden: Annotated[bool, Option(help="Report people who are behind someone else, at their predicted place.")] = True,
    tiles: Tiles = 1,
    detector_family: DetectorFamily = None,
    person_class: PersonClass = None,
    frame_numbers: FrameNumbering = None,
    fps: Fps = None,
    backend: BackendOption = BackendChoice.auto,
    infrared_detector: InfraredDetector = None,
    infrared_detector_family: InfraredDetectorFamily = None,
    infrared_person_class: InfraredPersonClass = None,
    infrared_detections: Annotated[Path | None, Option(help="Take its boxes from this MOT file.")] = None,
    infrared_mot: Annotated[Path | None, Option(help="Write its boxes as MOT text, with the ids of --mot.")] = None,
    expected_offset: ExpectedOffset = None,
) -> None:
    """Follow people through a video and name those who are enrolled. Prints a line of JSON per frame."""
    from reid_fast.formats.record import check_record_folder, record_files
    from reid_fast.onboard.video.cores import model_threads
    from reid_fast.onboard.video.outputs import Outputs

    finder = Finder(detections, detector, tiles, person_class, detector_family, frame_numbers)
    infrared_finder = Finder(
        infrared_detections, infrared_detector, tiles, infrared_person_class, infrared_detector_family, frame_numbers
    )
    if infrared is None:
        refuse_second_cameras_options(
            infrared_detector,
            infrared_detector_family,
            infrared_person_class,
            infrared_detections,
            infrared_mot,
            expected_offset,
        )
    known_modality = first_modality(modality, black_hot, has_two_cameras=infrared is not None)
    finder.check("--", known_modality, offers_thermal=infrared is None)
    infrared_finder.check("--infrared-", "infrared")

    frames = reid_fast.read_video(source, parse_time(start, "--start") or 0.0, parse_time(end, "--end"), fps)
    pair = None if infrared is None else open_pair(frames, source, infrared, expected_offset or 0.0, fps)
    outputs = Outputs(StandardOutput(), mot, video, overwrite, infrared_mot)
    inputs = [model, *frames.source.files, *(pair.videos["infrared"].source.files if pair else [])]
    inputs += with_companions(gallery, "-journal") + finder.files + infrared_finder.files
    if record:
        check_record_folder(record, overwrite)
        if record.resolve() in [file.resolve() for file in (mot, infrared_mot, video) if file]:
            raise ReidError(f"{record} is named for two outputs. Give each a name of its own.")
    check_outputs([mot, infrared_mot, video, *(record_files(record) if record else [])], inputs, overwrite)

    finder.read_detections(frames, min_score)
    if pair:
        infrared_finder.read_detections(pair.videos["infrared"], min_score)
    with ThreadPoolExecutor(1) as thread:  # the tracker's slowest import goes on while the engine opens
        thread.submit(importlib.import_module, "scipy.optimize")
        embedder = reid_fast.load(model, backend.value, None if pair else known_modality, model_threads(model, frames))
    from reid_fast.onboard.video.pair_pipeline import track_pair
    from reid_fast.onboard.video.pipeline import track_video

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
        camera = finder.camera(embedder, backend, known_modality, color_of(black_hot), every, frames)
        tracker = reid_fast.Tracker(embedder, enrolled, settings=settings)
        with stopping(frames.stop), closing(outputs), frames:
            summary, stages = track_video(frames, camera, tracker, outputs)
        discard_unsent(sys.stdout)
        if not outputs.all_gone:  # after `| head`, nothing more is wanted
            _log_frames(summary, "frames")
            _log_stages(stages)
        finder.check_length(summary)
        return

    thermal = pair.videos["infrared"]
    pair_tracker = reid_fast.TwoCameraTracker(embedder, enrolled, settings, expected_offset or 0.0)
    cameras: dict[Modality, Camera] = {
        "visible": finder.camera(embedder, backend, "visible", "rgb", every, frames),
        "infrared": infrared_finder.camera(embedder, backend, "infrared", color_of(black_hot), every, thermal),
    }
    with stopping(pair.stop), closing(outputs):
        both = track_pair(pair, cameras, pair_tracker, outputs)
    discard_unsent(sys.stdout)
    if not outputs.all_gone:
        _log_pair(both)
    for failed, error in pair.errors.items():
        raise ReidError(f"The {failed} camera failed, and the other was tracked without it. {error}")
    finder.check_length(both.cameras["visible"])
    infrared_finder.check_length(both.cameras["infrared"])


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
            f"If the recordings start more than {MAX_OFFSET} seconds apart, give --expected-offset."
        )
    else:
        offset = summary.alignment.time_offset
        about_offset = "Nobody's motion showed the time offset" if offset is None else f"Time offset: {offset:+.2f} s"
        logger.info(f"The two cameras were aligned for {summary.aligned_share:.0%} of the frames. {about_offset}.")
    _log_stages(summary.stages)
