"""The public visible/infrared sets, SYSU-MM01, RegDB and LLCM, with the galleries that their protocols draw."""

import random
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset, Protocol, Sample, Trial, protocols_among, with_caveat
from reid_fast.data.folders import Locator, images_in

_SYSU_VISIBLE, _SYSU_INFRARED = (1, 2, 4, 5), (3, 6)
_SYSU_SEARCHES = {"all-search": _SYSU_VISIBLE, "indoor": (1, 2)}
_SYSU_SHOTS = {"single-shot": 1, "multi-shot": 10}
_SYSU_PERMUTATIONS = "rand_perm_cam.mat"

_REGDB_SPLITS = 10
_REGDB_NAMES: dict[Modality, str] = {"visible": "visible", "infrared": "thermal"}

_LLCM_NAMES: dict[Modality, str] = {"visible": "vis", "infrared": "nir"}

_DRAWS = 10  # SYSU-MM01 and LLCM average over this many random galleries


def read_sysu(root: Path, trial: int) -> Dataset | None:
    """cam1 to cam6/<identity>/*.jpg, with identity lists in exp/."""
    files = Locator(root)
    if not files.find("exp/test_id.txt"):
        return None
    # The published results train on the training and validation lists together.
    trained = sorted(files.identities("exp/train_id.txt") + files.identities("exp/val_id.txt"))
    train = _camera_folders(files, "", trained, _SYSU_VISIBLE, "visible")
    train += _camera_folders(files, "", trained, _SYSU_INFRARED, "infrared")
    tested = files.identities("exp/test_id.txt")
    infrared = _camera_folders(files, "", tested, _SYSU_INFRARED, "infrared")
    query = _flattened(infrared)
    visible = _camera_folders(files, "", tested, _SYSU_VISIBLE, "visible")
    if not query and not visible:
        return Dataset(root, "sysu-mm01", _flattened(train), [])

    places = (files.find(f"{folder}/{_SYSU_PERMUTATIONS}") for folder in (".", "exp", "data_split"))
    official = next(filter(None, places), None)
    permutations = _load_permutations(official) if official else None
    python_draws, official_draws = [], []
    for (shot, shots), (search, cameras) in product(_SYSU_SHOTS.items(), _SYSU_SEARCHES.items()):
        folders = [images for images in visible if images[0].camera in cameras]
        name = f"SYSU-MM01 {search}, {shot}"
        python_draws.append(Protocol(f"{name}, Python draw", "sysu", drawn_trials(query, folders, shots)))
        if official:
            trials = [
                Trial(query, _flattened([_permuted(f, permutations, t)[:shots] for f in folders]))
                for t in range(_DRAWS)
            ]
            official_draws.append(Protocol(f"{name}, official draw", "sysu", trials))
    caveat = _incomplete_caveat(visible + infrared, tested, cameras=6)
    return Dataset(root, "sysu-mm01", _flattened(train), with_caveat(python_draws + official_draws, caveat))


def _load_permutations(path: Path) -> Any:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return loadmat(path)["rand_perm_cam"]
    except (MatReadError, KeyError, OSError, ValueError) as error:
        raise ReidError(f"{path} is damaged ({error}). Restore it, or remove it to use Python's draw alone.") from error


def _permuted(images: list[Sample], permutations: Any, trial: int) -> list[Sample]:
    """One camera's images of one identity, in the order that the official evaluation gives them in this trial."""
    of_camera = permutations[images[0].camera - 1, 0]
    row = int(images[0].identity) - 1
    order = of_camera[row, 0][trial].tolist() if row < len(of_camera) else []
    if len(order) != len(images):
        raise ReidError(
            f"{images[0].path.parent} has {len(images)} images, and {_SYSU_PERMUTATIONS} expects {len(order)}. "
            "Unpack the data set again, or remove that file to use Python's draw alone."
        )
    return [images[place - 1] for place in order]


def read_regdb(root: Path, trial: int) -> Dataset | None:
    """Ten splits, each listed in idx/{train,test}_{visible,thermal}_<trial>.txt."""
    files = Locator(root)
    if not any(files.find(f"idx/train_visible_{number}.txt") for number in (1, trial)):
        return None
    # Labels restart at 0 in each split, so the split is part of the identity.
    train, test = (
        [
            Sample(path, f"{split}-{label}", modality, camera)
            for camera, (modality, name) in enumerate(_REGDB_NAMES.items(), 1)
            for path, label in files.labelled(f"idx/{split}_{name}_{trial}.txt")
        ]
        for split in ("train", "test")
    )
    protocols = [Protocol(f"RegDB {p.name}", p.rule, p.trials) for p in protocols_among(test)]
    return Dataset(root, "regdb", train, protocols, splits=_REGDB_SPLITS)


def read_llcm(root: Path, trial: int) -> Dataset | None:
    """Training lists in idx/, and test_vis/ and test_nir/ by camera and identity."""
    files = Locator(root)
    if not files.find("idx/test_id.txt"):
        return None
    train = [
        Sample(path, f"train-{label}", modality, _llcm_camera(path))
        for modality, short in _LLCM_NAMES.items()
        for path, label in files.labelled(f"idx/train_{short}.txt")
    ]
    tested = files.identities("idx/test_id.txt")
    test = {m: _camera_folders(files, f"test_{short}/", tested, range(1, 10), m) for m, short in _LLCM_NAMES.items()}
    directions: list[tuple[Modality, Modality]] = [("infrared", "visible"), ("visible", "infrared")]
    protocols = [
        Protocol(f"LLCM, all {a} queries on a drawn {b} gallery", "llcm", drawn_trials(_flattened(test[a]), test[b], 1))
        for a, b in directions
    ]
    caveat = _incomplete_caveat(test["visible"] + test["infrared"], tested, cameras=9)
    return Dataset(root, "llcm", train, with_caveat(protocols, caveat))


def _llcm_camera(path: Path) -> int:
    found = re.search(r"_c(\d+)", path.name)
    return int(found[1]) if found else 0


def _camera_folders(
    files: Locator, prefix: str, identities: Iterable[int], cameras: Iterable[int], modality: Modality
) -> list[list[Sample]]:
    """The images of each <prefix>cam<camera>/<identity> that has any, identities outermost."""
    folders = []
    for identity in identities:
        for camera in cameras:
            if folder := files.find(f"{prefix}cam{camera}/{identity:04d}"):
                folders.append([Sample(path, f"{identity:04d}", modality, camera) for path in images_in(folder)])
    return [images for images in folders if images]


def _flattened(folders: list[list[Sample]]) -> list[Sample]:
    return [sample for images in folders for sample in images]


def _incomplete_caveat(folders: list[list[Sample]], identities: list[int], cameras: int) -> str:
    """The caveat for a copy that lacks test identities or whole cameras."""
    found = len({images[0].identity for images in folders}), len({images[0].camera for images in folders})
    if found == (len(identities), cameras):
        return ""
    return f"incomplete copy: {found[0]} of {len(identities)} identities, {found[1]} of {cameras} cameras"


def drawn_trials(query: list[Sample], folders: list[list[Sample]], shots: int) -> list[Trial]:
    """The draw that most papers use: Python's generator, seeded with the trial, picks from each folder in turn."""
    trials = []
    for trial in range(_DRAWS):
        rng = random.Random(trial)
        picks = [[rng.choice(f)] if shots == 1 else rng.sample(f, min(shots, len(f))) for f in folders]
        trials.append(Trial(query, _flattened(picks)))
    return trials
