"""Identity-balanced batches. A batch depends only on the seed and the step, so a run can resume anywhere."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.progress import progress
from reid_fast.core.types import INFRARED, VISIBLE, Pixels, Size, modality_codes
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.preprocess import preprocess_batch
from reid_fast.formats.recipe import Batch

_IMAGES_PER_WRITE = 256


class PairSampler:
    """Draws rows of `samples` so that image i and image i + B/2 are a pair of one identity.

    The first of a pair is infrared and the second visible. An identity seen in one modality supplies both.

    Args:
        samples: The labelled training images.
        batch: How many identities a batch has, if there are so many, and how many pairs of each.
        seed: With the step, it decides the batch.
    """

    def __init__(self, samples: Sequence[Sample], batch: Batch, seed: int) -> None:
        label_of = {name: label for label, name in enumerate(identities_of(samples))}
        self._identity_of_row = np.array([label_of[sample.identity] for sample in samples])
        self._codes = modality_codes(sample.modality for sample in samples)
        self.classes = len(label_of)
        self._identities = min(batch.identities, self.classes)
        self._pairs = batch.pairs
        self._seed = seed
        self.batch_size = 2 * self._identities * self._pairs
        self.relabel(np.arange(self.classes))

    def relabel(self, labels: NDArray[np.intp]) -> None:
        """Give the identities, in their names' order, these `labels`. Those that share one are one person."""
        self.labels = labels[self._identity_of_row]
        self._labels_in_use = np.unique(labels)
        self._rows: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, key in enumerate(zip(self.labels.tolist(), self._codes.tolist(), strict=True)):
            self._rows[key].append(row)

    def rows(self, step: int) -> NDArray[np.int64]:
        """The batch of this `step`. Identities are shuffled in rounds, and none comes twice within a round."""
        round_, turn = divmod(step, max(len(self._labels_in_use) // self._identities, 1))
        order = np.random.default_rng([self._seed, 0, round_]).permutation(self._labels_in_use)
        rng = np.random.default_rng([self._seed, 1, step])
        halves = []
        # Joining tracks can leave fewer people than a batch has. They are then repeated, so that it keeps its size.
        for label in np.resize(order[turn * self._identities :], self._identities):
            infrared, visible = self._rows[label, INFRARED], self._rows[label, VISIBLE]
            if infrared and visible:
                halves.append([np.resize(rng.permutation(rows), self._pairs) for rows in (infrared, visible)])
            else:
                drawn = np.resize(rng.permutation(infrared or visible), 2 * self._pairs)
                halves.append([drawn[0::2], drawn[1::2]])
        return np.array(halves).swapaxes(0, 1).ravel()


def decode_once(samples: Sequence[Sample], size: Size) -> Pixels:
    """All the images, preprocessed into a mapped temporary file: a corrupt one stops the run before it starts.

    Args:
        samples: The result's rows, in order.
        size: The network's input height and width.
    """
    with tempfile.TemporaryFile() as file, progress("Reading images", len(samples)) as report:
        for start in range(0, len(samples), _IMAGES_PER_WRITE):
            part = samples[start : start + _IMAGES_PER_WRITE]
            file.write(preprocess_batch([s.path for s in part], size, [s.modality for s in part]).data)
            report(start + len(part), "")
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=(len(samples), *size, 3))
