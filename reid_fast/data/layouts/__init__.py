"""Recognising a data set's layout. Each reader returns None for a folder that is not its kind."""

from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset
from reid_fast.data.folders import subfolders
from reid_fast.data.layouts import envi, harvested, own, table
from reid_fast.data.layouts.market import read_market, read_prai
from reid_fast.data.layouts.visible_infrared import read_llcm, read_regdb, read_sysu

_READERS = (harvested.read, read_sysu, read_regdb, read_llcm, read_market, read_prai, envi.read, table.read, own.read)
_MAX_WRAPPING_FOLDERS = 3
_EXPECTED = (
    "Arrange the crops as train/<identity>/*.jpg or [train|test]/{visible,infrared}/<identity>/*.jpg, "
    "list them in a CSV file with the columns path, identity and modality, or unpack "
    "SYSU-MM01, RegDB, LLCM, Market-1501, PRAI-1581 or Matiwan Village there."
)


def read_dataset(root: Path, trial: int = 1) -> Dataset:
    """Read a data set in any known layout.

    Args:
        root: Its folder, a folder that wraps that one, or a CSV list.
        trial: Which of RegDB's ten splits to read. Other sets have only one.
    """
    if root.suffix.lower() in table.SUFFIXES and root.is_file():
        dataset = table.read_list(root)
    elif root.is_dir():
        dataset = _recognise(root, trial)
    else:
        raise ReidError(f"There is no folder {root}. Give the folder that holds the data set, or a CSV list.")
    if not dataset.train and not dataset.protocols:
        raise ReidError(f"{root} holds no images. {_EXPECTED}")
    return dataset


def _recognise(root: Path, trial: int) -> Dataset:
    folder = root
    for _ in range(_MAX_WRAPPING_FOLDERS + 1):
        for read in _READERS:
            if dataset := read(folder, trial):
                return dataset
        inner = subfolders(folder)
        if len(inner) != 1:
            break
        folder = inner[0]
    cause = "is in no known layout" if any(root.iterdir()) else "is empty"
    raise ReidError(f"{root} {cause}. {_EXPECTED}")
