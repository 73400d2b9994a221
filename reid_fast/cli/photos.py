"""The options with which a command takes whole photos, and settling who is meant in each."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import reid_fast
from reid_fast.core.errors import ReidError

if TYPE_CHECKING:
    from reid_fast.core.types import Color, Modality, Pixels
    from reid_fast.onboard.detection.boxes import Detections
    from reid_fast.onboard.detection.detector import Detector
    from reid_fast.onboard.photos.photo import Photo
    from reid_fast.runtime.backends import BackendName

DetectorFile = Annotated[Path | None, Option("--detector", help="Find the person in each photo with this detector.")]
PersonClass = Annotated[int | None, Option(min=0, help="The detector's class for people.")]
BoxTexts = Annotated[
    list[str] | None,
    Option(
        "--box",
        metavar="X1,Y1,X2,Y2|whole",
        help="Where the person is, in pixels. Give one for all the photos, or one for each.",
    ),
]
PickTexts = Annotated[
    list[str] | None,
    Option("--pick", metavar="[PHOTO=]N", help="Who is meant where the detector finds several, counted from the left."),
]

# A scene in one of these needs no --detector: `Detector()` without a path looks at it.
_BUILT_IN_DETECTOR_MODALITIES: "tuple[Modality, ...]" = ("infrared",)
_WHOLE = "whole"
_MAX_UNSETTLED = 10  # photos that are drawn and listed in one error


@dataclass(frozen=True)
class PhotoOptions:
    """How the person in each picture is to be found. With neither a detector nor boxes, the pictures are crops.

    Args:
        detector: --detector.
        boxes: Each --box.
        picks: Each --pick.
        backend: The detector's back end.
        tiles: --tiles.
        person_class: --person-class.
        family: --detector-family.
    """

    detector: Path | None = None
    boxes: Sequence[str] = ()
    picks: Sequence[str] = ()
    backend: "BackendName" = "auto"
    tiles: int = 1
    person_class: int | None = None
    family: str | None = None

    @property
    def finds_people(self) -> bool:
        """Whether the user said how to find the person in a picture."""
        return bool(self.detector or self.boxes or self.picks)


def crops_of(
    paths: Sequence[Path], modalities: "Sequence[Modality]", color: "Color", options: PhotoOptions
) -> "list[Path | Pixels]":
    """One person from each picture: the file itself if it is a crop, or else the pixels that were cut out of it.

    Where a photo shows several people, a terminal is asked which. It is an error if any photo is left unsettled.

    Args:
        paths: The pictures.
        modalities: One for each.
        color: "black-hot" for thermal pictures in which hot is dark.
        options: What the user gave.
    """
    from reid_fast.onboard.photos.photo import Photo

    if options.boxes and (options.detector or options.picks):
        raise ReidError("--box says where the person is, so no detector runs. Leave out --detector and --pick.")
    if options.boxes:
        return [
            path if box is None else Photo(path, modality, color).crop(box)
            for path, modality, box in zip(paths, modalities, _boxes(options.boxes, len(paths)), strict=True)
        ]
    rows = list(range(len(paths))) if options.detector else _scenes(paths, modalities)
    picks = _picks(options.picks, [paths[row] for row in rows])
    crops: list[Path | Pixels] = list(paths)
    if not rows:
        return crops

    detector, unsettled = _open_detector(options), []
    with closing(detector):
        for row in rows:
            photo = Photo(paths[row], modalities[row], color)
            people = photo.find_people(detector, options.tiles)
            try:
                number = _choose(photo, people, picks.get(photo.path))
                crops[row] = photo.crop(people.boxes[number - 1].tolist())
            except _Unsettled as problem:
                unsettled.append(str(problem))
                if len(unsettled) == _MAX_UNSETTLED:
                    break
    if unsettled:
        raise ReidError("\n".join(["It is not clear who is meant, so nothing was done.", *unsettled]))
    return crops


class _Unsettled(Exception):
    """Who is meant in one photo is not known. The others are still looked at, so that one error names them all."""


def _scenes(paths: Sequence[Path], modalities: "Sequence[Modality]") -> list[int]:
    """The rows of the scenes that a built-in detector can look at. Any other scene is refused."""
    from reid_fast.onboard.photos.scenes import why_a_scene

    rows = []
    for row, (path, modality) in enumerate(zip(paths, modalities, strict=True)):
        if not (evidence := why_a_scene(path)):
            continue
        if modality not in _BUILT_IN_DETECTOR_MODALITIES:
            raise ReidError(
                f"{path} looks like a scene and not a crop of one person: it {evidence}. Add --detector FILE.onnx to "
                f"find the person, or --box X1,Y1,X2,Y2 to say where they are. If it is a crop, add --box {_WHOLE}."
            )
        rows.append(row)
    return rows


def _open_detector(options: PhotoOptions) -> "Detector":
    return reid_fast.Detector(options.detector, options.backend, options.tiles, options.person_class, options.family)


def _choose(photo: "Photo", people: "Detections", pick: int | None) -> int:
    """The number, from 1, of the person who is meant."""
    from reid_fast.onboard.photos.photo import SURE_SCORE

    count = len(people.scores)
    if not count:
        raise _Unsettled(
            f"Nobody was found in {photo.path}. Leave it out, try --tiles 2 if the person is small, "
            "or give it by itself with --box X1,Y1,X2,Y2."
        )
    if pick is not None and pick <= count:
        return pick
    if pick is None and count == 1 and people.scores[0] >= SURE_SCORE:
        return 1
    drawing = photo.draw_people(people.boxes)
    found = f"{photo.path} shows {count} people" if count > 1 else f"{photo.path} may show one person"
    if pick is not None or not _is_attended():
        option = shlex.quote(f"{photo.path}=N")
        raise _Unsettled(f"{found}, numbered in {drawing}. Add --pick {option}, with N from 1 to {count}.")
    try:
        return _ask(f"{found}, numbered in {drawing}", count)
    finally:
        drawing.unlink(missing_ok=True)


def _is_attended() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def _ask(question: str, count: int) -> int:
    print(question, file=sys.stderr)
    while True:
        print(f"Which one? Type a number from 1 to {count}, or nothing to stop: ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline().strip()
        if not answer:
            raise ReidError("Nobody was picked, so nothing was done. If the person has no number, give --box.")
        if answer in map(str, range(1, count + 1)):
            return int(answer)


def _boxes(texts: Sequence[str], count: int) -> list[list[float] | None]:
    """A box for each picture, or None for all of it."""
    if len(texts) not in (1, count):
        raise ReidError(f"{len(texts)} boxes came with {count} pictures. Give --box once, or once for each, in order.")
    return [_box(text) for text in texts] * (count // len(texts))


def _box(text: str) -> list[float] | None:
    if text.strip().lower() == _WHOLE:
        return None
    try:
        x1, y1, x2, y2 = map(float, re.split(r"[\s,]+", text.strip(" []()")))  # also as pasted from track's JSON
    except ValueError:
        raise ReidError(f"--box {text} is not four numbers. Give X1,Y1,X2,Y2 in pixels, or {_WHOLE}.") from None
    if not (1 <= x2 - x1 < math.inf and 1 <= y2 - y1 < math.inf):
        raise ReidError(f"--box {text} is empty. Give left, top, right and bottom in pixels, not a width and a height.")
    return [x1, y1, x2, y2]


def _picks(texts: Sequence[str], photos: Sequence[Path]) -> dict[Path, int]:
    """The numbers that were picked. A photo is named by its path, or by its file's name if no other has that."""
    picks: dict[Path, int] = {}
    if texts and not photos:
        raise ReidError("--pick chooses among the people whom a detector finds. Add --detector FILE.onnx.")
    for text in texts:
        name, _, number = text.rpartition("=")
        if not re.fullmatch("[1-9][0-9]{0,5}", number):
            raise ReidError(f"--pick {text} does not end in a person's number. Give PHOTO=N, with N from 1.")
        by_path = {path for path in photos if os.path.realpath(path) == os.path.realpath(name)}
        named = by_path or {path for path in photos if name in ("", path.name)}
        if len(named) != 1:
            raise ReidError(f"--pick {text} does not name one of the photos. Give PHOTO=N, with the photo's path.")
        if picks.setdefault(named.pop(), int(number)) != int(number):
            raise ReidError(f"--pick {text} is a second person in that photo. Pick one in each.")
    return picks
