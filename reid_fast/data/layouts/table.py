"""A CSV list with the columns path, identity and modality, and optionally camera and split."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from reid_fast.data.dataset import TEST_SHARE, Dataset, Protocol, Sample, Trial, hold_out, protocols_among
from reid_fast.data.folders import MODALITY_FOLDERS, entries
from reid_fast.data.layouts.index import Locator, fold_name, read_text
from reid_fast.errors import ReidError

SUFFIXES = (".csv", ".tsv")
_REQUIRED = ("path", "identity", "modality")
_COLUMNS = (*_REQUIRED, "camera", "split")
_SPLITS = ("train", "test", "query", "gallery")
_MAX_LINES_ABOVE_HEADER = 50


def read(root: Path, trial: int) -> Dataset | None:
    lists = [path for path in entries(root) if path.suffix.lower() in SUFFIXES]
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
        camera = cameras.setdefault(_label(row["camera"]) if "camera" in row else str(image), len(cameras))
        entry = split if "split" in row else "", Sample(image, _label(row["identity"]), modality, camera)
        if seen.setdefault(image, (line, entry))[1] != entry:
            raise ReidError(f"{where} labels {row['path']} differently from line {seen[image][0]}. Delete one of them.")

    listed = sorted((entry for _, entry in seen.values()), key=lambda entry: entry[1].path)
    unsplit, train, test, query, gallery = ([s for at, s in listed if at == split] for split in ("", *_SPLITS))
    if unsplit:
        train, test = hold_out(unsplit, TEST_SHARE, salt="test")
    if test and (query or gallery):
        raise ReidError(f"{path} mixes the split test with query and gallery. Use either one or the other two.")
    protocols = (
        [Protocol("listed queries", "market", [Trial(query, gallery)])] if query or gallery else protocols_among(test)
    )
    return Dataset(path.parent, "csv", train, protocols)


def _label(cell: str) -> str:
    """Spreadsheets turn 0007 into 7 or 7.0, and all three name one person."""
    number = re.fullmatch(r"'?0*(\d+)(?:[.,]00?)?", cell)
    return number[1] if number else fold_name(cell)


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The lines below the header, which is the first line to name the columns and so shows the separator."""
    text = io.StringIO(read_text(path))
    try:
        for above in range(_MAX_LINES_ABOVE_HEADER):
            line = text.readline()
            for separator in ",;\t|":
                header = [
                    fold_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                ]
                if set(header).issuperset(_REQUIRED):
                    if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                        raise ReidError(f"{path} has two columns named {twice[0]}. Rename one.")
                    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
                    for cells in reader:
                        number = above + 1 + reader.line_num
                        if any(cell.strip() for cell in cells[len(header) :]):
                            raise ReidError(f"Line {number} of {path} has more cells than the header. Quote its path.")
                        if any(cell.strip() for cell in cells) and list(map(fold_name, cells)) != header:
                            padded = zip(header, [*cells, *[""] * len(header)], strict=False)
                            yield number, {name: cell.strip() for name, cell in padded if name in _COLUMNS}
                    return
    except csv.Error as error:
        raise ReidError(f"{path} is not valid CSV ({error}). Check its quotes.") from error
    raise ReidError(f"{path} has no header. Start it with the line: path,identity,modality,camera")
