"""Recognising a data set's layout. Each reader returns None for a folder that is not its kind."""

from pathlib import Path

from reid_fast.data.dataset import Dataset
from reid_fast.data.folders import subfolders
from reid_fast.data.layouts import market, own
from reid_fast.errors import ReidError

_READERS = (market.read, own.read)
_MAX_WRAPPING_FOLDERS = 3
_EXPECTED = (
    "Arrange the crops as [train|test]/{visible,infrared}/<identity>/*.jpg, "
    "or as Market-1501 does (bounding_box_train/, query/, bounding_box_test/)."
)


def read_dataset(root: Path) -> Dataset:
    if not root.is_dir():
        raise ReidError(f"There is no folder {root}. Give the folder that holds the data set.")
    folder = root
    for _ in range(_MAX_WRAPPING_FOLDERS + 1):
        for read in _READERS:
            if dataset := read(folder):
                if not dataset.train and not dataset.protocols:
                    raise ReidError(f"{folder} holds no images. {_EXPECTED}")
                return dataset
        inner = subfolders(folder)
        if len(inner) != 1:
            break
        folder = inner[0]
    cause = "is in no known layout" if any(root.iterdir()) else "is empty"
    raise ReidError(f"{root} {cause}. {_EXPECTED}")
