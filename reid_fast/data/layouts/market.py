"""Market-1501's layout: three flat folders, with identity and camera in each file's name."""

import re
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset, Protocol, Sample, Trial
from reid_fast.data.folders import images_in, subfolder

_NAME = re.compile(r"(-1|\d+)_c?(\d+)", re.IGNORECASE)
_JUNK = -1


def read(root: Path, trial: int) -> Dataset | None:
    folders = [subfolder(root, name) for name in ("bounding_box_train", "query", "bounding_box_test")]
    if not (folders[0] or folders[2]):
        return None
    train, query, gallery = (named_samples(images_in(folder)) if folder else [] for folder in folders)
    protocols = [Protocol("Market-1501, single query", "market", [Trial(query, gallery)])]
    return Dataset(root, "market1501", train, protocols if query or gallery else [])


def named_samples(paths: list[Path]) -> list[Sample]:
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
