"""The data that a run was trained on."""

from pathlib import Path

from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.formats.run import Run


def data_of(run: Run) -> Path:
    """The data set's path when the run started. It may have moved since."""
    return Path(run.metadata.data) if run.metadata.data else generated_set()


def was_trained_on(run: Run, dataset: Dataset) -> bool:
    """Whether this is the data at the run's own path. A CSV list's root is its folder, which may hold other lists."""
    own = data_of(run).resolve()
    if not own.is_file():
        return dataset.root.resolve() == own
    listed, given = ([(s.path.resolve(), s.identity) for s in each.train] for each in (read_dataset(own), dataset))
    return listed == given


def validation_samples(run: Run, dataset: Dataset) -> list[Sample]:
    """The images of the identities that the run held out of `dataset`, its own data."""
    names = set(run.metadata.validation_identities)
    return [sample for sample in dataset.train if sample.identity in names]
