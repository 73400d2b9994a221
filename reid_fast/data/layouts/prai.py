"""PRAI-1581 as images/ with partitions.pkl. Its Market-style form is read as Market-1501."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset, Protocol, Trial
from reid_fast.data.layouts.index import Locator
from reid_fast.data.layouts.market import named_samples

_QUERY, _GALLERY = 0, 1


class _DataOnly(pickle.Unpickler):
    """A pickle runs code only through what it imports."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to import {module}.{name}")


def read(root: Path, trial: int) -> Dataset | None:
    files = Locator(root)
    index = files.find("partitions.pkl")
    if not index:
        return None
    try:
        with index.open("rb") as file:
            partitions: Any = _DataOnly(file, encoding="latin1").load()
        tested = list(zip(partitions["test_im_names"], partitions["test_marks"], strict=True))
        names = [partitions["trainval_im_names"], *([n for n, m in tested if m == mark] for mark in (_QUERY, _GALLERY))]
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
        raise ReidError(
            f"{index} cannot be used ({error}). It has to hold plain lists named trainval_im_names, "
            "test_im_names and test_marks; or arrange the images as Market-1501 does."
        ) from error
    train, query, gallery = (named_samples([files.require(f"images/{n}", index.name) for n in part]) for part in names)
    return Dataset(root, "prai-1581", train, [Protocol("PRAI-1581", "market", [Trial(query, gallery)])])
