"""A CSV list with the columns path, identity and modality, and optionally camera and split.

With the column track in place of identity, it is a list of unlinked tracks.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import SPLITS, Dataset, Sample, from_splits
from reid_fast.data.folders import MODALITY_FOLDERS, Locator, entries, fold_label, fold_name
from reid_fast.data.layouts import track_list
from reid_fast.data.text import SPACES, find_separator, read_text, split_row

SUFFIXES = (".csv", ".tsv")
_REQUIRED = ("path", "identity", "modality")
_COLUMNS = (*_REQUIRED, "camera", "split")
_ALIASES = {
    **dict.fromkeys(("cam", "camid", "cameraid"), "camera"),
    **dict.fromkeys(("set", "subset", "partition"), "split"),
}
_MAX_LINES_ABOVE_HEADER = 50


def read(root: Path, trial: int) -> Dataset | None:
    """A CSV file with other columns is somebody's notes, and is passed over."""
    tables = [path for path in entries(root) if path.suffix.lower() in SUFFIXES and path.is_file()]
    lists = [path for path in tables if _header(io.StringIO(path.read_text("utf-8-sig", "replace")))]
    if len(lists) > 1:
        raise ReidError(f"{root} holds several lists: {', '.join(path.name for path in lists)}. Give one of them.")
    return read_list(lists[0]) if lists else None


class _Row(NamedTuple):
    line: int
    split: str | None
    sample: Sample


def read_list(path: Path) -> Dataset:
    """The data set that one CSV file lists. A row that is repeated counts once."""
    files = Locator(path.parent)
    cameras: dict[str, int] = {}
    rows: dict[Path, _Row] = {}
    track_labels, lists_tracks = track_list.TrackLabels(), False
    for line, cells in _rows(path):
        where = f"Line {line} of {path}"
        if missing := [name for name, cell in cells.items() if not cell]:
            raise ReidError(f"{where} has no {missing[0]}. Fill it in, or delete the line.")
        modality = MODALITY_FOLDERS.get(fold_name(cells["modality"]))
        if modality is None:
            raise ReidError(f"{where} has the modality {cells['modality']!r}. Write visible or infrared.")
        split = fold_name(cells["split"]) if "split" in cells else None
        if split not in (None, *SPLITS):
            raise ReidError(f"{where} has the split {cells['split']!r}. Write one of {', '.join(SPLITS)}.")
        image = files.find(cells["path"])
        if image is None or not image.is_file():
            raise ReidError(f"{where} names {cells['path']!r}, which is not a file under {path.parent}. Correct it.")
        if lists_tracks := "track" in cells:
            sample = track_labels.sample(image, modality, cells, where)
        else:
            camera_name = fold_label(cells["camera"]) if "camera" in cells else str(image)
            camera = cameras.setdefault(camera_name, len(cameras))
            sample = Sample(image, fold_label(cells["identity"]), modality, camera)
        first = rows.setdefault(image, _Row(line, split, sample))
        if (first.split, first.sample) != (split, sample):
            raise ReidError(f"{where} labels {cells['path']} differently from line {first.line}. Delete one of them.")

    splits: dict[str | None, list[Sample]] = {}
    for _, row in sorted(rows.items()):
        splits.setdefault(row.split, []).append(row.sample)
    dataset = track_list.dataset_of(path, splits) if lists_tracks else from_splits(path.parent, "csv", splits)
    return replace(dataset, list_file=path)


def _header(text: io.StringIO) -> tuple[int, str, list[str]] | None:
    """The first line that names two of the required columns: its number, its separator and its names."""
    for number in range(1, _MAX_LINES_ABOVE_HEADER + 2):
        line = text.readline()
        separator = find_separator(line, _is_header)
        if separator and separator != SPACES:  # a title may use the same words
            return number, separator, _names(split_row(line, separator))
    return None


def _is_header(cells: list[str]) -> bool:
    return len(set(_names(cells)).intersection(_REQUIRED)) >= 2


def _names(cells: list[str]) -> list[str]:
    return [_aliased(name, _ALIASES) for name in map(fold_name, cells)]


def _aliased(name: str, aliases: dict[str, str]) -> str:
    return aliases.get(re.sub(r"[ _-]", "", name), name)


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column. Empty rows and repeats of the header are passed over."""
    text = io.StringIO(read_text(path))
    found = _header(text)
    if found is None:
        raise ReidError(f"{path} has no header. Start it with the line: path,identity,modality,camera")
    above, separator, as_written = found
    header = as_written
    columns: tuple[str, ...] = _COLUMNS
    if "identity" not in header:
        header = [_aliased(name, track_list.ALIASES) for name in header]
        columns = track_list.COLUMNS if "track" in header else _COLUMNS
    if absent := [name for name in columns[: len(_REQUIRED)] if name not in header]:
        raise ReidError(f"{path} has no column named {absent[0]}. Add it, or rename the one that holds it.")
    if twice := [name for name in columns if header.count(name) > 1]:
        raise ReidError(f"{path} has two columns for the {twice[0]}. Rename one.")
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            number = above + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ReidError(f"Line {number} of {path} has more cells than the header. Quote its path.")
            if any(cell.strip() for cell in cells) and _names(cells) != as_written:
                padded = zip(header, [*cells, *[""] * len(header)], strict=False)
                yield number, {name: cell.strip() for name, cell in padded if name in columns}
    except csv.Error as error:
        raise ReidError(f"{path} is not valid CSV ({error}). Check its quotes.") from error
