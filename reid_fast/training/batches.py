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
    """

    def __init__(self, samples: Sequence[Sample], batch: Batch, seed: int) -> None:
        label_of = {name: label for label, name in enumerate(identities_of(samples))}
        self.labels = np.array([label_of[sample.identity] for sample in samples])
        self.codes = modality_codes(sample.modality for sample in samples)
        self.classes = len(label_of)
        self._identities, self.pairs, self._seed = min(batch.identities, self.classes), batch.pairs, seed
        self.batch_size = 2 * self._identities * self.pairs
        self._rows: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, key in enumerate(zip(self.labels.tolist(), self.codes.tolist(), strict=True)):
            self._rows[key].append(row)

    def rows(self, step: int) -> NDArray[np.int64]:
        """Identities take turns: a shuffled round of them is used up before any comes again."""
        round_, turn = divmod(step, self.classes // self._identities)
        order = np.random.default_rng([self._seed, 0, round_]).permutation(self.classes)
        rng = np.random.default_rng([self._seed, 1, step])
        halves = []
        for label in order[turn * self._identities :][: self._identities]:
            infrared, visible = self._rows[label, INFRARED], self._rows[label, VISIBLE]
            if infrared and visible:
                halves.append([np.resize(rng.permutation(rows), self.pairs) for rows in (infrared, visible)])
            else:
                drawn = np.resize(rng.permutation(infrared or visible), 2 * self.pairs)
                halves.append([drawn[0::2], drawn[1::2]])
        return np.array(halves).swapaxes(0, 1).ravel()


def decode_once(samples: Sequence[Sample], size: Size) -> Pixels:
    """All the images, preprocessed into a mapped temporary file: a corrupt one stops the run before it starts."""
    with tempfile.TemporaryFile() as file, progress("Reading images", len(samples)) as report:
        for start in range(0, len(samples), _IMAGES_PER_WRITE):
            part = samples[start : start + _IMAGES_PER_WRITE]
            file.write(preprocess_batch([s.path for s in part], size, [s.modality for s in part]).data)
            report(start + len(part), "")
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=(len(samples), *size, 3))
