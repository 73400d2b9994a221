"""Users' own crops: [train|test]/{visible,infrared}/<identity>/*."""

from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Dataset, Sample, marked, overlap, protocols_among, split_off_test
from reid_fast.data.folders import MODALITY_FOLDERS, fold_label, images_in, images_under, subfolder, subfolders


def read(root: Path, trial: int) -> Dataset | None:
    splits = [subfolder(root, name) for name in ("train", "test")]
    if any(split and _has_modality_folder(split) for split in splits):
        if _has_modality_folder(root):
            raise ReidError(f"{root} has modality folders beside train/ or test/. Move them into one of those.")
        train, test = (samples_in(split) if split else [] for split in splits)
    elif _has_modality_folder(root):
        samples = samples_in(root)
        one_split = {"train": (samples, []), "test": ([], samples)}
        train, test = one_split.get(root.resolve().name.lower()) or split_off_test(samples)
    else:
        return None
    protocols = protocols_among(test)
    return Dataset(root, "own", train, marked(protocols, overlap(train, protocols)))


def _has_modality_folder(folder: Path) -> bool:
    return any(inner.name.lower() in MODALITY_FOLDERS for inner in subfolders(folder))


def samples_in(split: Path) -> list[Sample]:
    """Cameras are unknown, so each image gets its own: the Market rule then drops only the query itself."""
    samples: list[Sample] = []
    for folder in subfolders(split):
        modality = MODALITY_FOLDERS.get(folder.name.lower())
        if modality is None:
            if images_under(folder):
                raise ReidError(
                    f"{folder} holds images, but its name is not a modality. "
                    "Put them under visible/<identity>/ or infrared/<identity>/, or move the folder away."
                )
            continue
        if loose := images_in(folder):
            raise ReidError(f"{loose[0]} has no identity. Move it to {folder / '<identity>'}.")
        for person in subfolders(folder):
            identity = fold_label(person.name)
            for path in images_under(person):
                samples.append(Sample(path, identity, modality, camera=len(samples)))
    return samples
