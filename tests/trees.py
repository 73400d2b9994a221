"""Made-up folders of data sets, and a summary by which to compare what is read from them."""

import shutil
from collections import Counter


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def summary(dataset):
    trial = dataset.protocols[0].trials[0]
    return [Counter((s.identity, s.modality) for s in part) for part in (dataset.train, trial.query, trial.gallery)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def regdb_tree(root, data, separator="/", ending="\n"):
    """Two trials of the generated people, which train on each other's test identities."""
    for modality, folder in (("visible", "Visible"), ("infrared", "Thermal")):
        shutil.copytree(data / "train" / modality, root / folder)
        people = sorted((root / folder).iterdir())
        for trial, halves in enumerate([(people[:6], people[6:]), (people[6:], people[:6])], 1):
            for split, half in zip(("train", "test"), halves, strict=True):
                lines = [
                    f"{p.relative_to(root)} {label}"
                    for label, person in enumerate(half)
                    for p in sorted(person.iterdir())
                ]
                write(
                    root / "idx" / f"{split}_{folder.lower()}_{trial}.txt",
                    ending.join([*lines, ""]).replace("/", separator),
                )
    return root
