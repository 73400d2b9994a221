"""Users' own crops, with a folder for each identity: [<split>/][<modality>/]<identity>/*."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.dataset import SPLITS, Dataset, Sample, from_splits
from reid_fast.data.folders import MODALITY_FOLDERS, fold_label, images_under, subfolders
from reid_fast.data.layouts.market import camera_in_name
from reid_fast.data.preprocess import is_one_channel

_JUNK = "-1"  # Market-1501's name for false detections


@dataclass(frozen=True)
class _Crop:
    """An image file, and what the folders above it say about it."""

    path: Path
    split: str | None
    modality: Modality | None
    identity: str


def read(root: Path, trial: int) -> Dataset | None:
    splits = read_splits(root)
    return None if splits is None else from_splits(root, "own", splits)


def read_splits(root: Path) -> dict[str | None, list[Sample]] | None:
    """The samples of each split, or None if no folder here is named after a split or a modality."""
    own_name = root.resolve().name.lower()
    own_split = own_name if own_name in ("train", "test") else None
    folders = _data_folders(root, own_split)
    if not folders:
        return None
    crops = [_labelled(root, path) for folder in folders for path in images_under(folder)]
    if len({crop.split is None for crop in crops}) > 1:
        raise ReidError(f"{root} has modality folders beside train/ or test/. Move them into one of those.")
    crops = _with_modalities(root, [crop for crop in crops if crop.identity != _JUNK or crop.split != "gallery"])

    splits: dict[str | None, list[Sample]] = {}
    for crop, camera in zip(crops, _cameras(crops), strict=True):
        assert crop.modality
        sample = Sample(crop.path, crop.identity, crop.modality, camera)
        splits.setdefault(crop.split or own_split, []).append(sample)
    return splits


def _data_folders(root: Path, own_split: str | None) -> list[Path]:
    """The subfolders to read. Beside the splits there may be others, such as val/, which are passed over."""
    folders = subfolders(root)
    names = {folder.name.lower() for folder in folders}
    searched = {"query", "gallery"} <= names and "test" not in names
    splits = names & ({"train", "query", "gallery"} if searched else {"train", "test"})
    if splits:
        return [folder for folder in folders if folder.name.lower() in {*splits, *MODALITY_FOLDERS}]
    holds_identities = own_split and len(folders) > 1  # a single folder may wrap a set in another layout
    return folders if holds_identities or names.intersection(MODALITY_FOLDERS) else []


def _labelled(root: Path, path: Path) -> _Crop:
    """The split and the modality may come in either order, and the modality after the identity too."""
    folders = path.relative_to(root).parts[:-1]
    split, modality, identity = None, None, None
    for depth, folder in enumerate(folders):
        name = folder.lower()
        may_be_split = identity is None and (depth == 0 or depth < len(folders) - 1)  # else a person called "test"
        divides_test = split == "test" and name in ("query", "gallery")
        if may_be_split and name in SPLITS and (split is None or divides_test):
            split = name
        elif modality is None and name in MODALITY_FOLDERS:
            modality = MODALITY_FOLDERS[name]
        elif identity is None:
            identity = fold_label(folder)
    if identity is None:
        raise ReidError(f"{path} has no identity. Move it to {path.parent / '<identity>'}.")
    return _Crop(path, split, modality, identity)


def _with_modalities(root: Path, crops: list[_Crop]) -> list[_Crop]:
    """Where no folder in the set names a modality, the set has one: its own folder's, or else its pictures'."""
    unnamed = [crop for crop in crops if crop.modality is None]
    if not unnamed:
        return crops
    if len(unnamed) < len(crops):
        raise ReidError(
            f"{unnamed[0].path} is in a folder whose name is not a modality, unlike other images. "
            "Put it under visible/<identity>/ or infrared/<identity>/, or move its folder away."
        )
    root_names = [name.lower() for name in reversed(root.resolve().parts[-2:])]
    set_name = root_names[-1] if root_names[0] in SPLITS else root_names[0]
    modality = MODALITY_FOLDERS.get(set_name)
    if modality is None:
        modality = "infrared" if all(is_one_channel(crop.path) for crop in crops) else "visible"
    return [replace(crop, modality=modality) for crop in crops]


def _cameras(crops: list[_Crop]) -> list[int]:
    """Queries and gallery images that are all named as in Market-1501 have their cameras in their names.

    Any other image gets a camera of its own, so that Market's rule drops only the query itself from its ranking.
    """
    searched = [crop for crop in crops if crop.split in ("query", "gallery")]
    named = {crop: camera for crop in searched if (camera := camera_in_name(crop.path)) is not None}
    if len(named) < len(searched):
        named = {}
    training, testing = count(), count()
    return [named.get(crop, next(training if crop.split == "train" else testing)) for crop in crops]
