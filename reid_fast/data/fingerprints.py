"""Telling which people of a data set a model was trained on, by the contents of their pictures.

Labels cannot tell, as every set has a person 0001. Paths cannot either, as sets are moved and copied.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from reid_fast.core.files import sha256, staged
from reid_fast.data.dataset import Dataset, Sample, identities_of
from reid_fast.data.layouts import read_dataset
from reid_fast.data.runs import data_of, listing_digest, training_listing
from reid_fast.formats.run import FINGERPRINTS, Run, has_started

logger = logging.getLogger(__name__)

_PICTURES_PER_PERSON = 16
_DIGITS = 16  # of a file's SHA-256


def fingerprints_of(samples: Sequence[Sample]) -> set[str]:
    """Short hashes of some of each person's files, spread evenly over them."""
    paths = defaultdict(list)
    for sample in samples:
        paths[sample.identity].append(sample.path)
    chosen = {own[len(own) * k // _PICTURES_PER_PERSON] for own in paths.values() for k in range(_PICTURES_PER_PERSON)}
    return {sha256(path)[:_DIGITS] for path in chosen}


def save_fingerprints(fingerprints: set[str], folder: Path) -> None:
    """Store them in a run or a bundle, one to a line."""
    with staged(folder / FINGERPRINTS) as draft:
        draft.write_text("".join(f"{fingerprint}\n" for fingerprint in sorted(fingerprints)))


def training_fingerprints(model: Path, dataset: Dataset | None = None) -> set[str]:
    """Those of the people whom a run or a bundle was trained on. Empty where that cannot be known.

    A run that stores none gets them from its data: `dataset` if that is a copy of it, or else where it was trained.
    """
    if (model / FINGERPRINTS).is_file():
        return set((model / FINGERPRINTS).read_text(errors="replace").split())
    if not has_started(model):
        return set()
    run = Run.open(model)
    if dataset is None or not _is_data_of(run, dataset):
        if not data_of(run).exists():
            return set()
        dataset = read_dataset(data_of(run), run.recipe.trial)
    held_out = set(run.metadata.validation_identities)
    return fingerprints_of([sample for sample in dataset.train if sample.identity not in held_out])


def _is_data_of(run: Run, dataset: Dataset) -> bool:
    return listing_digest(training_listing(dataset)) == run.metadata.data_digest


def without_training_people(samples: Sequence[Sample], dataset: Dataset, model: Path) -> list[Sample]:
    """Drop everyone who has a picture, among `samples` or in `dataset`'s training split, that `model` learnt from."""
    fingerprints = training_fingerprints(model, dataset)
    if not fingerprints:
        logger.warning(
            f"{model} does not record whom it was trained on. Make sure that {dataset.root} has none of them."
        )
        return list(samples)
    wanted, trained_on = set(identities_of(samples)), set()
    for sample in (*dataset.train, *samples):
        undecided = sample.identity in wanted and sample.identity not in trained_on
        if undecided and sha256(sample.path)[:_DIGITS] in fingerprints:
            trained_on.add(sample.identity)
    if trained_on:
        logger.info(f"Leaving out {len(trained_on)} of the {len(wanted)} people, whom the model was trained on.")
    return [sample for sample in samples if sample.identity not in trained_on]
