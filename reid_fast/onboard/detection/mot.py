"""Boxes from a MOTChallenge file: frame, id, left, top, width, height and, optionally, a score."""

import re
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes
from reid_fast.data.text import read_text

MAX_BYTES = 1 << 30
_FORM = "Each line needs frame, id, left, top, width, height and, optionally, a score."
_HEADER = re.compile(r"\W*frame\w*\W+\w*id\W+\w*(left|x)\w*\W+\w*(top|y)\w*\W+\w*w(idth)?\W+\w*h(eight)?\b", re.I)


class Detections(NamedTuple):
    boxes: Boxes
    scores: NDArray[np.float64]


class MotFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ReidError(f"There is no file {path}. Give a MOT file of detections.")
        if path.stat().st_size > MAX_BYTES:
            raise ReidError(f"{path} is larger than {MAX_BYTES >> 30} GB. Split it, and the video with it.")
        rows = _read(path)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        self._frames, self._boxes = rows[:, 0].copy(), np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])
        self._scores = np.full(len(rows), np.inf) if (rows[:, 6] == -1).all() else rows[:, 6]  # -1 is "not given"
        self.last_frame = int(self._frames.max(initial=0))

    def __call__(self, frame: int, pixels: object = None) -> Detections:
        rows = slice(*np.searchsorted(self._frames, (frame, frame + 1)))
        return Detections(self._boxes[rows], self._scores[rows])


def _cells(line: str) -> list[str]:
    """Where semicolons, bars or tabs part the cells, a comma is a decimal one."""
    line = line.strip().replace('"', "")
    separator = next((mark for mark in ";|\t" if line.count(mark) >= 5), "," if line.count(",") >= 5 else None)
    return [cell.strip().replace(",", ".") for cell in line.split(separator)]


def _read(path: Path) -> NDArray[np.float64]:
    values, skipped = array("d"), False
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = _cells(line)
        if not any(cells) or line.lstrip().startswith("#") or _HEADER.match(line):
            continue
        try:
            frame, _, *box = cells[:6]
            row = [float(frame), 0, *map(float, box), float(cells[6] or -1) if len(cells) > 6 else -1]
        except ValueError:
            row = []
        is_title = not values and sum(map(bool, cells)) < 6 and not re.fullmatch(r"[-+.\d]+", cells[0])
        is_title = is_title or (not values and not any(mark in line for mark in ",;|\t") and not cells[0][0].isdigit())
        if len(row) == 7 and row[0] >= 1 and row[0] % 1 == 0:
            values.extend(row)
        elif len(row) == 7:
            raise ReidError(f"Line {number} of {path} is for frame {cells[0]}. Count whole frames, from 1.")
        elif is_title:
            skipped = True
        else:
            raise ReidError(f"Line {number} of {path} is not a detection: {line[:60]!r}. {_FORM}")
    if skipped and not values:
        raise ReidError(f"{path} holds no detections. {_FORM}")
    return np.array(values).reshape(-1, 7)
