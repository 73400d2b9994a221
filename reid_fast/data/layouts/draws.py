"""Camera folders, and the galleries that SYSU-MM01 and LLCM draw from them."""

import random
from collections.abc import Iterable

from reid_fast.core.types import Modality
from reid_fast.data.dataset import Sample, Trial
from reid_fast.data.folders import images_in
from reid_fast.data.layouts.index import Locator

TRIALS = 10


def camera_folders(
    files: Locator, prefix: str, identities: Iterable[int], cameras: Iterable[int], modality: Modality
) -> list[list[Sample]]:
    """The images of each <prefix>cam<camera>/<identity> that has any, identities outermost."""
    folders = []
    for identity in identities:
        for camera in cameras:
            if folder := files.find(f"{prefix}cam{camera}/{identity:04d}"):
                folders.append([Sample(path, f"{identity:04d}", modality, camera) for path in images_in(folder)])
    return [images for images in folders if images]


def joined(folders: list[list[Sample]]) -> list[Sample]:
    return [sample for images in folders for sample in images]


def incompleteness(folders: list[list[Sample]], identities: list[int], cameras: int) -> str:
    """The caveat for a copy that lacks test identities or whole cameras."""
    found = len({images[0].identity for images in folders}), len({images[0].camera for images in folders})
    if found == (len(identities), cameras):
        return ""
    return f"incomplete copy: {found[0]} of {len(identities)} identities, {found[1]} of {cameras} cameras"


def drawn_trials(query: list[Sample], folders: list[list[Sample]], shots: int) -> list[Trial]:
    """The draw that most papers use: Python's generator, seeded with the trial, picks from each folder in turn."""
    trials = []
    for trial in range(TRIALS):
        rng = random.Random(trial)
        picks = [[rng.choice(f)] if shots == 1 else rng.sample(f, min(shots, len(f))) for f in folders]
        trials.append(Trial(query, joined(picks)))
    return trials
