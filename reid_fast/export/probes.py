"""The images on which a build is checked."""

from collections.abc import Sequence

import numpy as np

from reid_fast.data.dataset import Dataset, Modality
from reid_fast.data.generated import Person, draw
from reid_fast.data.preprocess import Source, preprocess_batch
from reid_fast.errors import ReidError
from reid_fast.evaluation.protocols import samples_of
from reid_fast.runtime.embedder import Embedder, modality_codes
from reid_fast.runtime.parity import Probes

_GENERATED_PEOPLE = 8
_REAL_IMAGES_PER_MODALITY = 32


def generated_probes(reference: Embedder) -> Probes:
    """Drawn people, plus black, white and noise as extremes. They can be stored: they show nobody."""
    rng = np.random.default_rng(1)
    people = [Person.random(rng) for _ in range(_GENERATED_PEOPLE)]
    shape = (*reference.size, 3)
    extremes = [
        np.zeros(shape, np.uint8),
        np.full(shape, 255, np.uint8),
        rng.integers(256, size=shape, dtype=np.uint8),
    ]
    pictures = {m: [*(draw(person, m, rng) for person in people), *extremes] for m in reference.modalities}
    return _probes(reference, [(picture, m) for m in pictures for picture in pictures[m]])


def real_probes(reference: Embedder, dataset: Dataset) -> Probes:
    """Training images, spread evenly over the set. Test images are used only where there are no others."""
    samples = dataset.train or samples_of(dataset.protocols)
    chosen: list[tuple[Source, Modality]] = []
    for modality in reference.modalities:
        paths = [sample.path for sample in samples if sample.modality == modality]
        rows = np.linspace(0, len(paths) - 1, min(len(paths), _REAL_IMAGES_PER_MODALITY)).astype(int)
        chosen += [(paths[row], modality) for row in rows]
    if len(chosen) < 2:
        wanted = " or ".join(reference.modalities)
        raise ReidError(f"{dataset.root} has fewer than two {wanted} images to compare. Give another --data.")
    return _probes(reference, chosen)


def _probes(reference: Embedder, images: Sequence[tuple[Source, Modality]]) -> Probes:
    sources, modalities = zip(*images, strict=True)
    pixels, codes = preprocess_batch(sources, reference.size, modalities), modality_codes(modalities)
    return Probes(pixels, codes, reference.embed_pixels(pixels, codes))
