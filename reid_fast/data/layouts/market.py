"""Market-1501 and PRAI-1581, whose file names give the identity and the camera."""

import pickle
import re
from pathlib import Path
from typing import Any, NoReturn

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset, Protocol, Sample, Trial
from reid_fast.data.folders import Locator, images_in, subfolder

_NAME = re.compile(r"(-1|\d+)_c?(\d+)", re.IGNORECASE)
_JUNK = -1  # the identity of false detections

_QUERY, _GALLERY = 0, 1


def read_market(root: Path, trial: int) -> Dataset | None:
    """Three flat folders. PRAI-1581 is often arranged so too."""
    folders = [subfolder(root, name) for name in ("bounding_box_train", "query", "bounding_box_test")]
    train_folder, _, gallery_folder = folders
    if not (train_folder or gallery_folder):
        return None
    train, query, gallery = (_named_samples(images_in(folder)) if folder else [] for folder in folders)
    protocols = [Protocol("Market-1501, single query", "market", [Trial(query, gallery)])]
    return Dataset(root, "market1501", train, protocols if query or gallery else [])


def camera_in_name(path: Path) -> int | None:
    """The camera of a file that is named like 0002_c1s1_000451_03.jpg."""
    name = re.match(r"(?:-1|\d+)_c(\d+)", path.name, re.IGNORECASE)
    return int(name[1]) if name else None


def _named_samples(paths: list[Path]) -> list[Sample]:
    samples = []
    for path in paths:
        name = _NAME.match(path.name)
        if not name:
            raise ReidError(
                f"{path} does not start with an identity and a camera. "
                "Name it like 0002_c1s1_000451_03.jpg, or move it out of the folder."
            )
        if int(name[1]) != _JUNK:
            samples.append(Sample(path, f"{int(name[1]):04d}", "visible", int(name[2])))
    return samples


class _DataOnly(pickle.Unpickler):
    """A pickle can run code only through what it imports, and this one may import nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to import {module}.{name}")


def read_prai(root: Path, trial: int) -> Dataset | None:
    """images/, with the file names of each split in partitions.pkl."""
    files = Locator(root)
    index = files.find("partitions.pkl")
    if not index:
        return None
    try:
        with index.open("rb") as file:
            partitions: Any = _DataOnly(file, encoding="latin1").load()
        tested = list(zip(partitions["test_im_names"], partitions["test_marks"], strict=True))
        queries = [name for name, mark in tested if mark == _QUERY]
        gallery_names = [name for name, mark in tested if mark == _GALLERY]
        names = [partitions["trainval_im_names"], queries, gallery_names]
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
        raise ReidError(
            f"{index} cannot be used ({error}). It has to hold plain lists named trainval_im_names, "
            "test_im_names and test_marks; or arrange the images as Market-1501 does."
        ) from error
    paths = [[files.require(f"images/{name}", index.name) for name in split] for split in names]
    train, query, gallery = map(_named_samples, paths)
    return Dataset(root, "prai-1581", train, [Protocol("PRAI-1581", "market", [Trial(query, gallery)])])
