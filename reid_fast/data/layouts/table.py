"""A CSV list with the columns path, identity and modality, and optionally camera and split."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset, Protocol, Sample, Trial, marked, overlap, protocols_among, split_off_test
from reid_fast.data.folders import MODALITY_FOLDERS, Locator, entries, fold_label, fold_name
from reid_fast.data.text import SPACES, find_separator, read_text, split_row

SUFFIXES = (".csv", ".tsv")
_REQUIRED = ("path", "identity", "modality")
_COLUMNS = (*_REQUIRED, "camera", "split")
_ALIASES = dict.fromkeys(("cam", "camid", "cameraid"), "camera") | dict.fromkeys(
    ("set", "subset", "partition"), "split"
)
_SPLITS = ("train", "test", "query", "gallery")
_MAX_LINES_ABOVE_HEADER = 50


def read(root: Path, trial: int) -> Dataset | None:
    """A CSV file with other columns is somebody's notes, and is passed over."""
    tables = [path for path in entries(root) if path.suffix.lower() in SUFFIXES and path.is_file()]
    lists = [path for path in tables if _header(io.StringIO(path.read_text("utf-8-sig", "replace")))]
    if len(lists) > 1:
        raise ReidError(f"{root} holds several lists: {', '.join(path.name for path in lists)}. Give one of them.")
    return read_list(lists[0]) if lists else None


def read_list(path: Path) -> Dataset:
    files = Locator(path.parent)
    cameras: dict[str, int] = {}
    seen: dict[Path, tuple[int, tuple[str, Sample]]] = {}
    for line, row in _rows(path):
        where = f"Line {line} of {path}"
        if missing := [name for name, cell in row.items() if not cell]:
            raise ReidError(f"{where} has no {missing[0]}. Fill it in, or delete the line.")
        modality, split = MODALITY_FOLDERS.get(fold_name(row["modality"])), fold_name(row.get("split", "train"))
        if modality is None:
            raise ReidError(f"{where} has the modality {row['modality']!r}. Write visible or infrared.")
        if split not in _SPLITS:
            raise ReidError(f"{where} has the split {row['split']!r}. Write one of {', '.join(_SPLITS)}.")
        image = files.find(row["path"])
        if image is None or not image.is_file():
            raise ReidError(f"{where} names {row['path']!r}, which is not a file under {path.parent}. Correct it.")
        camera = cameras.setdefault(fold_label(row["camera"]) if "camera" in row else str(image), len(cameras))
        entry = split if "split" in row else "", Sample(image, fold_label(row["identity"]), modality, camera)
        if seen.setdefault(image, (line, entry))[1] != entry:
            raise ReidError(f"{where} labels {row['path']} differently from line {seen[image][0]}. Delete one of them.")

    listed = sorted((entry for _, entry in seen.values()), key=lambda entry: entry[1].path)
    unsplit, train, test, query, gallery = ([s for at, s in listed if at == split] for split in ("", *_SPLITS))
    if unsplit:
        train, test = split_off_test(unsplit)
    if test and (query or gallery):
        raise ReidError(f"{path} mixes the split test with query and gallery. Use either one or the other two.")
    protocols = (
        [Protocol("listed queries", "market", [Trial(query, gallery)])] if query or gallery else protocols_among(test)
    )
    return Dataset(path.parent, "csv", train, marked(protocols, overlap(train, protocols)))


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
    return [_ALIASES.get(re.sub(r"[ _-]", "", name), name) for name in map(fold_name, cells)]


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = io.StringIO(read_text(path))
    found = _header(text)
    if found is None:
        raise ReidError(f"{path} has no header. Start it with the line: path,identity,modality,camera")
    above, separator, header = found
    if absent := [name for name in _REQUIRED if name not in header]:
        raise ReidError(f"{path} has no column named {absent[0]}. Add it, or rename the one that holds it.")
    if twice := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ReidError(f"{path} has two columns for the {twice[0]}. Rename one.")
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            number = above + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ReidError(f"Line {number} of {path} has more cells than the header. Quote its path.")
            if any(cell.strip() for cell in cells) and _names(cells) != header:
                padded = zip(header, [*cells, *[""] * len(header)], strict=False)
                yield number, {name: cell.strip() for name, cell in padded if name in _COLUMNS}
    except csv.Error as error:
        raise ReidError(f"{path} is not valid CSV ({error}). Check its quotes.") from error
