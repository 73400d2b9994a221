"""SYSU-MM01: cam1..cam6/<identity>/*.jpg, with identity lists in exp/."""

from itertools import product
from pathlib import Path
from typing import Any

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset, Protocol, Sample, Trial, marked
from reid_fast.data.layouts.draws import TRIALS, camera_folders, drawn_trials, incompleteness, joined
from reid_fast.data.layouts.index import Locator

_VISIBLE, _INFRARED = (1, 2, 4, 5), (3, 6)
_SEARCHES = {"all-search": _VISIBLE, "indoor": (1, 2)}
_SHOTS = {"single-shot": 1, "multi-shot": 10}
_PERMUTATIONS = "rand_perm_cam.mat"


def read(root: Path, trial: int) -> Dataset | None:
    files = Locator(root)
    if not files.find("exp/test_id.txt"):
        return None
    # The published results train on the training and validation lists together.
    trained = sorted(files.identities("exp/train_id.txt") + files.identities("exp/val_id.txt"))
    train = camera_folders(files, "", trained, _VISIBLE, "visible") + camera_folders(
        files, "", trained, _INFRARED, "infrared"
    )
    tested = files.identities("exp/test_id.txt")
    infrared = camera_folders(files, "", tested, _INFRARED, "infrared")
    query = joined(infrared)
    visible = camera_folders(files, "", tested, _VISIBLE, "visible")
    if not query and not visible:
        return Dataset(root, "sysu-mm01", joined(train), [])

    official = next(
        filter(None, (files.find(f"{folder}/{_PERMUTATIONS}") for folder in (".", "exp", "data_split"))), None
    )
    permutations = _load_permutations(official) if official else None
    python_draws, official_draws = [], []
    for (shot, shots), (search, cameras) in product(_SHOTS.items(), _SEARCHES.items()):
        folders = [images for images in visible if images[0].camera in cameras]
        name = f"SYSU-MM01 {search}, {shot}"
        python_draws.append(Protocol(f"{name}, Python draw", "sysu", drawn_trials(query, folders, shots)))
        if official:
            trials = [
                Trial(query, joined([_permuted(f, permutations, t)[:shots] for f in folders])) for t in range(TRIALS)
            ]
            official_draws.append(Protocol(f"{name}, official draw", "sysu", trials))
    caveat = incompleteness(visible + infrared, tested, cameras=6)
    return Dataset(root, "sysu-mm01", joined(train), marked(python_draws + official_draws, caveat))


def _load_permutations(path: Path) -> Any:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return loadmat(path)["rand_perm_cam"]
    except (MatReadError, KeyError, OSError, ValueError) as error:
        raise ReidError(f"{path} is damaged ({error}). Restore it, or remove it to use Python's draw alone.") from error


def _permuted(images: list[Sample], permutations: Any, trial: int) -> list[Sample]:
    of_camera, row = permutations[images[0].camera - 1, 0], int(images[0].identity) - 1
    order = of_camera[row, 0][trial].tolist() if row < len(of_camera) else []
    if len(order) != len(images):
        raise ReidError(
            f"{images[0].path.parent} has {len(images)} images, and {_PERMUTATIONS} expects {len(order)}. "
            "Unpack the data set again, or remove that file to use Python's draw alone."
        )
    return [images[place - 1] for place in order]
