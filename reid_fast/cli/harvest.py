"""`reid-fast harvest`."""

import logging
import math
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option
from typer.core import TyperCommand

import reid_fast
from reid_fast.cli.footage import (
    SIDE,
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
    parse_time,
    refuse_second_cameras_options,
)
from reid_fast.cli.options import (
    BackendChoice,
    BackendOption,
    BlackHot,
    DetectorFamily,
    ModalityName,
    Tiles,
    color_of,
    model_folder,
)
from reid_fast.core.errors import ReidError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class SplitName(str, Enum):
    train = "train"
    test = "test"


class HarvestCommand(TyperCommand):
    """Lets one --infrared take several videos, as a shell's wildcard gives them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for word in args:
            follows_an_infrared_video = spelt_out[-2:-1] == ["--infrared"] and not word.startswith("-")
            spelt_out += ["--infrared", word] if follows_an_infrared_video else [word]
        return super().parse_args(ctx, spelt_out)


def harvest(
    out: Annotated[Path, Option(metavar="DIR", help="The data set: a new folder, or one to add to or to resume.")],
    videos: Annotated[
        list[str] | None, Argument(help="Video files or folders of frames. With none, the sheets are drawn again.")
    ] = None,
    infrared: Annotated[
        list[str] | None,
        Option(
            metavar="THERMAL...",
            help="For each video in turn, that of a thermal camera on the same mount. If the videos show both side by "
            "side: left or right, with a width in pixels unless it is half, as in right:640.",
        ),
    ] = None,
    camera: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The camera of all the videos; or, repeated, of each. Default: each has its own."),
    ] = None,
    split: Annotated[
        SplitName | None, Option(help="Where the videos go. Default: every fourth of a camera is for testing.")
    ] = None,
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Of the videos.")] = None,
    detector: DetectorFile = None,
    detections: Annotated[
        list[Path] | None, Option(help="Take the boxes from a MOT file. Repeat for each video.")
    ] = None,
    model: Annotated[Path, Option(callback=model_folder, help="The run or bundle that tracks people.")] = Path(
        "starter"
    ),
    start: Start = None,
    end: End = None,
    black_hot: BlackHot = False,
    min_score: MinScore = 0.5,
    every: Every = 1,
    tiles: Tiles = 1,
    detector_family: DetectorFamily = None,
    person_class: PersonClass = None,
    frame_numbers: FrameNumbering = None,
    fps: Fps = None,
    backend: BackendOption = BackendChoice.auto,
    infrared_detector: InfraredDetector = None,
    infrared_detector_family: InfraredDetectorFamily = None,
    infrared_person_class: InfraredPersonClass = None,
    infrared_detections: Annotated[list[Path] | None, Option(help="As --detections, for that camera.")] = None,
    expected_offset: ExpectedOffset = None,
) -> None:
    """Cut the people in your own footage into a data set of model-labelled tracks, to train on."""
    from reid_fast.formats.harvest import is_harvest
    from reid_fast.onboard.harvest.folder import check_harvest_folder, open_harvest

    if not videos:
        if infrared or not is_harvest(out):
            raise ReidError("Give the videos to harvest, before any --infrared.")
        with open_harvest(out):
            _finish(out)
        return

    from reid_fast.cli.harvest_job import Footage, HarvestJob

    if not infrared:
        refuse_second_cameras_options(
            infrared_detector,
            infrared_detector_family,
            infrared_person_class,
            infrared_detections or None,
            expected_offset,
        )
    elif len(infrared) == 1 and SIDE.fullmatch(infrared[0]):
        infrared = infrared * len(videos)
    columns = (
        _one_each(infrared, videos, "--infrared"),
        _one_each(camera * len(videos) if camera and len(camera) == 1 else camera, videos, "--camera"),
        _one_each(detections, videos, "--detections"),
        _one_each(infrared_detections, videos, "--infrared-detections"),
    )
    footage = [Footage(*row) for row in zip(videos, *columns, strict=True)]
    finder = Finder(footage[0].detections, detector, tiles, person_class, detector_family, frame_numbers)
    infrared_finder = Finder(
        footage[0].infrared_detections,
        infrared_detector,
        tiles,
        infrared_person_class,
        infrared_detector_family,
        frame_numbers,
    )
    known_modality = first_modality(modality, black_hot, has_two_cameras=bool(infrared))
    finder.check("--", known_modality, offers_thermal=not infrared)
    infrared_finder.check("--infrared-", "infrared")
    first, last = parse_time(start, "--start") or 0.0, parse_time(end, "--end")
    for each in footage:
        each.check(first, last, fps)
    check_harvest_folder(out)

    embedder = reid_fast.load(model, backend.value, None if infrared else known_modality)
    settings = reid_fast.TrackerSettings(min_score=min_score, report_hidden=True)
    job = HarvestJob(
        embedder, settings, finder, infrared_finder, backend, known_modality, color_of(black_hot), every, fps
    )
    failures = []
    with open_harvest(out) as folder:
        for each in footage:
            try:
                recording = job.recording(folder, each, split.value if split else None)
                if expected_offset is not None:
                    recording.offset = expected_offset
                job.harvest(folder, each, recording, first, math.inf if last is None else last)
            except ReidError as error:  # one damaged file should not waste a night's run
                if len(footage) == 1:
                    raise
                logger.warning(f"{each.video} failed. {error}")
                failures.append(each.video)
            if job.was_stopped:
                raise ReidError(f"Stopped. What was read is in {out}: run the same command again to go on.")
        _finish(out)
    if failures:
        raise ReidError(
            f"{len(failures)} of the {len(footage)} videos failed, for the reasons above: {', '.join(failures)}"
        )


def _one_each(values: Sequence[T] | None, videos: Sequence[str], option: str) -> Sequence[T | None]:
    if values and len(values) != len(videos):
        raise ReidError(
            f"The videos number {len(videos)}, and {option} has {len(values)}. Give one for each, in the same order."
        )
    return values or [None] * len(videos)


def _finish(out: Path) -> None:
    """Draw the sheets, and say what the folder holds."""
    from reid_fast.formats.harvest import SHEETS
    from reid_fast.onboard.harvest.sheets import draw_sheets

    counts = draw_sheets(out)
    for split, (tracks, pictures) in counts.items():
        logger.info(f"{split}: {tracks:,} model-labelled tracks, {pictures:,} pictures")
    if any(tracks for tracks, _ in counts.values()):
        logger.info(f"Check in {out / SHEETS} that each row shows one person. Correct the folders where one does not.")
    else:
        logger.warning(
            "Nobody was seen clearly for long enough. For small or faint people, try --tiles or --min-score."
        )
    print(out)
