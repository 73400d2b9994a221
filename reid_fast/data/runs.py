"""The data that a run was trained on."""

import hashlib
import json
import os
from pathlib import Path

from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.formats.run import Run


def data_of(run: Run) -> Path:
    """The data set's path when the run started. It may have moved since."""
    return Path(run.metadata.data) if run.metadata.data else generated_set()


def training_listing(dataset: Dataset) -> list[object]:
    """The training images with their labels, in a form that stays the same when the data set is moved."""
    return [(os.path.relpath(sample.path, dataset.root), sample.identity, sample.modality) for sample in dataset.train]


def listing_digest(listing: list[object]) -> str:
    """What a run stores as its `data_digest`."""
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def was_trained_on(run: Run, dataset: Dataset) -> bool:
    """Whether this is the data at the run's own path, or has the same training images as the CSV list there."""
    own = data_of(run).resolve()
    if any(path and path.resolve() == own for path in (dataset.root, dataset.list_file)):
        return True
    return own.is_file() and _training_images(read_dataset(own)) == _training_images(dataset)


def _training_images(dataset: Dataset) -> list[tuple[Path, str]]:
    return [(sample.path.resolve(), sample.identity) for sample in dataset.train]


def validation_samples(run: Run, dataset: Dataset) -> list[Sample]:
    """The images of the identities that the run held out of `dataset`, its own data."""
    names = set(run.metadata.validation_identities)
    return [sample for sample in dataset.train if sample.identity in names]
