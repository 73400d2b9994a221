"""RegDB: ten splits, each listed in idx/{train,test}_{visible,thermal}_<trial>.txt."""

from pathlib import Path

from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset, Protocol, Sample, protocols_among
from reid_fast.data.layouts.index import Locator

TRIALS = 10
_LISTS: dict[Modality, str] = {"visible": "visible", "infrared": "thermal"}


def read(root: Path, trial: int) -> Dataset | None:
    files = Locator(root)
    if not any(files.find(f"idx/train_visible_{number}.txt") for number in (1, trial)):
        return None
    # Labels restart at 0 in each split, so the split is part of the identity.
    train, test = (
        [
            Sample(path, f"{split}-{label}", modality, camera)
            for camera, (modality, name) in enumerate(_LISTS.items(), 1)
            for path, label in files.labelled(f"idx/{split}_{name}_{trial}.txt")
        ]
        for split in ("train", "test")
    )
    protocols = [Protocol(f"RegDB {p.name}", p.rule, p.trials) for p in protocols_among(test)]
    return Dataset(root, "regdb", train, protocols, splits=TRIALS)
