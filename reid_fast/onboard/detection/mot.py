"""MOTChallenge's text format, read and written.

A line is: frame, id, left, top, width, height, and optionally a score and up to three more numbers. The format counts
pixels from 1 and this package from 0. Ground truth has a "consider" flag in the score's place. Since 2016 it goes on
with a class and a visibility; before, and in detections, with three world coordinates or -1.
"""

import contextlib
import logging
import math
import re
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.data.text import find_separator, read_text, split_row
from reid_fast.onboard.detection.boxes import Detections

logger = logging.getLogger(__name__)

Numbering = Literal["from-1", "from-0", "names"]
Table = NDArray[np.float64]  # a row for each line, with NaN for the cells that it leaves out

MAX_BYTES = 1 << 30
_MAX_LINE = 500  # characters that are read; the ten cells that matter are far shorter
_MAX_FRAME = 2**53  # a float holds every whole number up to this
_MAX_COORDINATE = 1e6
_FIRST_PIXEL = 1
_PEDESTRIAN = 1
_NOT_GIVEN = -1
_FRAME, _LEFT, _TOP, _WIDTH, _HEIGHT, _SCORE, _CLASS, _VISIBILITY, _WORLD_Z = range(9)  # the id is not kept
_COLUMNS = 9
_FORM = "Each line needs frame, id, left, top, width, height and, optionally, a score, as numbers in that order."
_HEADER = re.compile(
    r"""\W* frame\w*(\ (id|number))? \W+ (\w+\ )?\w*id
    \W+ (\w+\ )?\w*(left|x)\w* \W+ (\w+\ )?\w*(top|y)\w* \W+ (\w+\ )?\w*w(idth)? \W+ (\w+\ )?\w*h(eight)?\b
    (?!\W+(class|cls|label|category))  # in the score's place, it would be taken for one
    """,
    re.IGNORECASE | re.VERBOSE,
)


def mot_lines(number: int, rows: Iterable[tuple[int, Sequence[float], float | None]]) -> str:
    """One frame's tracks as MOT text.

    Args:
        number: The frame's number.
        rows: Each track's id, its box as x1, y1, x2 and y2, and the detector's score, or None where there is none.
    """
    lines = []
    for track_id, (x1, y1, x2, y2), score in rows:
        box = f"{x1 + _FIRST_PIXEL:.2f},{y1 + _FIRST_PIXEL:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
        known_score = score if score is not None and math.isfinite(score) else _NOT_GIVEN
        lines.append(f"{number},{track_id},{box},{round(known_score, 4):g},-1,-1,-1\n")
    return "".join(lines)


class MotFile:
    """The people in a MOT file, frame by frame. A box without a score gets 1.

    Args:
        path: Detections, tracks or ground truth.
        person_class: The class to keep, if the file has classes. By default it is MOTChallenge's pedestrian, 1.
        frame_labels: For a folder of frames, the number in each file's name, in the frames' order.
        numbering: What the file's frame numbers are: places in the video counted "from-1" or "from-0", or the frames'
            "names". By default the numbers themselves decide, and the file is refused if they cannot.
    """

    def __init__(
        self,
        path: Path,
        person_class: int | None = None,
        frame_labels: Sequence[int] | None = None,
        numbering: Numbering | None = None,
    ) -> None:
        if not path.is_file():
            raise ReidError(f"There is no file {path}. Give a MOT file of detections.")
        if path.stat().st_size > MAX_BYTES:
            raise ReidError(f"{path} is larger than {MAX_BYTES >> 30} GB. Split it, and the video with it.")
        table = _read_table(path)
        numbering = numbering or _find_numbering(path, np.unique(table[:, _FRAME]), frame_labels)
        if numbering == "names" and not frame_labels:
            raise ReidError("The source is not a folder of frames with numbers in their names. Drop --frame-numbers.")
        if numbering == "from-1" and table[:, _FRAME].min() == 0:
            raise ReidError(f"{path} has a frame 0, so it does not count from 1. Drop --frame-numbers.")
        self._path = path
        self._labels = frame_labels if numbering == "names" else None
        self._first_number = 0 if numbering == "from-0" else 1

        table = _usable_rows(path, _people(path, table, person_class))
        table = table[np.argsort(table[:, _FRAME], kind="stable")]
        corners = table[:, [_LEFT, _TOP]] - _FIRST_PIXEL
        self._frames = table[:, _FRAME].copy()
        self.has_scores = _has_scores(table)
        self._people = Detections(np.hstack([corners, corners + table[:, [_WIDTH, _HEIGHT]]]), _scores(table))
        if self._labels and not np.isin(self._frames, self._labels).any():
            raise ReidError(f"No frame with a person in {path} is in the folder. Check that the two belong together.")

    def __call__(self, place: int) -> Detections:
        """The people in the frame at this place in the video, counted from 1."""
        number = self._labels[place - 1] if self._labels else place - 1 + self._first_number
        start, end = np.searchsorted(self._frames, number, "left"), np.searchsorted(self._frames, number, "right")
        return self._people.select(slice(start, end))

    def frame_number(self, place: int) -> int:
        """The number to report for a frame: its name's where the file goes by names, or else its place from 1."""
        return self._labels[place - 1] if self._labels else place

    def check_scores(self, min_score: float) -> None:
        """Raise if no box has the score that it takes to start a track."""
        best = self._people.scores.max()
        if best < min_score:
            raise ReidError(f"The best score in {self._path} is {best:g}, so no track would start. Lower --min-score.")

    def check_length(self, frames: int) -> None:
        """Raise if a whole video of this many frames met none of the file's people, and warn if it left some over."""
        last_number = max(self._labels) if self._labels else frames - 1 + self._first_number
        remedy = "Check that the video is whole, and that the two belong together."
        if self._frames[0] > last_number:
            raise ReidError(f"{self._path} starts at frame {self._frames[0]:,.0f}, after the video's end. {remedy}")
        if self._frames[-1] > last_number:
            logger.warning(f"{self._path} goes on to frame {self._frames[-1]:,.0f}. {remedy}")


def _read_table(path: Path) -> Table:
    values, separator = array("d"), None
    for number, whole_line in enumerate(read_text(path).split("\n"), 1):
        line = whole_line[:_MAX_LINE]
        is_blank = not line.strip(" \t\xa0,;|\"'\x1a")
        if is_blank or line.lstrip().startswith("#") or _HEADER.match(line):
            continue
        separator = separator or find_separator(line, lambda cells: _numbers(cells) is not None)
        row = _numbers(split_row(line, separator)) if separator else None
        if row is None:
            if separator is None and _is_title(line):
                continue
            raise ReidError(f"Line {number} of {path} is not a detection: {line[:60]!r}. {_FORM}")
        if not (0 <= row[_FRAME] < _MAX_FRAME and row[_FRAME].is_integer()):
            raise ReidError(f"Line {number} of {path} is for frame {row[_FRAME]:g}. Count whole frames, from 1.")
        values.extend(row)
    if not values:
        raise ReidError(f"{path} holds no detections. {_FORM}")
    return np.array(values).reshape(-1, _COLUMNS)


def _numbers(cells: list[str]) -> list[float] | None:
    """A line's cells as a row of the table, or None if they are not a detection's."""
    if len(cells) < 6 or not all(cells[2:6]):
        return None
    try:
        row = [_number(cell) for cell in [cells[0], *cells[2:8]]]
    except ValueError:
        return None
    with contextlib.suppress(ValueError):  # the cells after the class may hold notes
        row += [_number(cell) for cell in cells[8:10]]
    return row + [math.nan] * (_COLUMNS - len(row))


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if cell else math.nan


def _is_title(line: str) -> bool:
    """Free text above the table, as opposed to a broken first row or a header that names other columns."""
    starts_with_number = re.match(r'\s*"?[-+.\d]+"?([\s,;|]|$)', line)
    filled_cells = [cell for cell in re.split(r"[,;|\t]", line) if cell.strip()]
    return not starts_with_number and len(filled_cells) < 6 and not re.match(r"\W*frame\w*\s+\w*id\b", line, re.I)


def _find_numbering(path: Path, numbers: Table, labels: Sequence[int] | None) -> Numbering:
    """What the file's sorted frame `numbers` stand for, judged by which reading has a frame for each of them."""
    first = 0 if numbers[0] == 0 else 1
    by_place: Numbering = "from-0" if first == 0 else "from-1"
    if not labels or list(labels) == list(range(first, first + len(labels))):
        return by_place
    is_a_name = np.isin(numbers, labels)
    if not is_a_name.any():
        return by_place
    places_fit = numbers[-1] < first + len(labels)
    # A few files may be missing from the folder.
    names_fit = min(labels) <= numbers[0] and numbers[-1] <= max(labels) and is_a_name.mean() > 0.5
    if places_fit != names_fit:
        return by_place if places_fit else "names"
    # The file covers more than the folder. Its names tell which part it is, unless they only count the files.
    names_only_count = min(labels) <= 1 and max(labels) - min(labels) == len(labels) - 1
    if not places_fit and not names_only_count:
        return "names"
    raise ReidError(
        f"{path} has frames {numbers[0]:.0f} to {numbers[-1]:.0f}, and the folder's {len(labels):,} files are named "
        f"{min(labels)} to {max(labels)}, so its numbers may be those names or count the files. "
        f"Give --frame-numbers names or --frame-numbers {by_place}."
    )


def _people(path: Path, table: Table, person_class: int | None) -> Table:
    """The rows of the people's class, less those that ground truth flags as not to be considered."""
    kept = np.ones(len(table), bool)
    if np.isin(table[:, _SCORE], (0, 1)).all():
        kept = table[:, _SCORE] == 1
        if not kept.any():
            raise ReidError(f'{path} has 0, for "ignore", as the score of every box. Give them scores, or -1.')
    classes = _classes(table)
    if not classes:
        return table[kept]
    listed = ", ".join(map(str, classes[:20]))
    if person_class is None and classes[0] == 0 and len(classes) > 1:
        raise ReidError(
            f"{path} has the classes {listed}, and MOTChallenge's have no 0. Say which is people with --person-class."
        )
    if person_class is None:
        person_class = 0 if classes == [0] else _PEDESTRIAN
    has_no_class = ~(table[:, _CLASS] >= 0)
    kept &= has_no_class | (table[:, _CLASS] == person_class)
    if not kept.any():
        raise ReidError(
            f"{path} has no box to consider in class {person_class}. Its classes are {listed}: "
            "say which is people with --person-class."
        )
    return table[kept]


def _classes(table: Table) -> list[int]:
    """The classes in the eighth column. There are none if it is absent, -1 throughout, or a world coordinate."""
    values = np.unique(table[np.isfinite(table[:, _CLASS]), _CLASS])
    could_be_classes = (values % 1 == 0).all() and (values >= _NOT_GIVEN).all()
    # Where ten columns have a class, the ninth is a visibility or a grade of truncation, from -1 to 2.
    ninth_of_ten = table[~np.isnan(table[:, _WORLD_Z]), _VISIBILITY]
    are_coordinates = ((ninth_of_ten < _NOT_GIVEN) | (ninth_of_ten > 2)).any()
    return [int(value) for value in values if value >= 0] if could_be_classes and not are_coordinates else []


def _usable_rows(path: Path, table: Table) -> Table:
    usable = (np.abs(table[:, _LEFT : _HEIGHT + 1]) < _MAX_COORDINATE).all(axis=1)
    usable &= (table[:, [_WIDTH, _HEIGHT]] >= 1).all(axis=1) & ~np.isinf(table[:, _SCORE])
    needs = "A box needs finite numbers, and a width and height of at least one pixel."
    if not usable.any():
        raise ReidError(f"{path} has no usable box. {needs}")
    if not usable.all():
        logger.warning(f"{path}: {(~usable).sum():,} of {len(table):,} boxes are left out. {needs}")
    return table[usable]


def _has_scores(table: Table) -> bool:
    scores = table[:, _SCORE]
    return not (np.isnan(scores) | (scores == _NOT_GIVEN)).all()  # beside other scores, -1 is just a low one


def _scores(table: Table) -> NDArray[np.float64]:
    scores = table[:, _SCORE]
    is_missing = np.isnan(scores) | (not _has_scores(table))
    return np.where(is_missing, 1.0, scores)
