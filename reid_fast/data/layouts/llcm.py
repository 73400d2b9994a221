"""LLCM: training lists in idx/, and test_vis/ and test_nir/ by camera and identity."""

import re
from pathlib import Path

from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset, Protocol, Sample, marked
from reid_fast.data.layouts.draws import camera_folders, drawn_trials, incompleteness, joined
from reid_fast.data.layouts.index import Locator

_SHORT: dict[Modality, str] = {"visible": "vis", "infrared": "nir"}


def read(root: Path, trial: int) -> Dataset | None:
    files = Locator(root)
    if not files.find("idx/test_id.txt"):
        return None
    train = [
        Sample(path, f"train-{label}", modality, _camera(path))
        for modality, short in _SHORT.items()
        for path, label in files.labelled(f"idx/train_{short}.txt")
    ]
    tested = files.identities("idx/test_id.txt")
    test = {m: camera_folders(files, f"test_{short}/", tested, range(1, 10), m) for m, short in _SHORT.items()}
    directions: list[tuple[Modality, Modality]] = [("infrared", "visible"), ("visible", "infrared")]
    protocols = [
        Protocol(f"LLCM, all {a} queries on a drawn {b} gallery", "llcm", drawn_trials(joined(test[a]), test[b], 1))
        for a, b in directions
    ]
    caveat = incompleteness(test["visible"] + test["infrared"], tested, cameras=9)
    return Dataset(root, "llcm", train, marked(protocols, caveat))


def _camera(path: Path) -> int:
    found = re.search(r"_c(\d+)", path.name)
    return int(found[1]) if found else 0
