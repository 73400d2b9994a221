"""The images on which a build is calibrated and checked."""

from collections.abc import Sequence

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, modality_codes
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.generated import Appearance, draw
from reid_fast.data.preprocess import ImageSource, preprocess_batch, preprocess_crop
from reid_fast.embedder import Embedder
from reid_fast.evaluation.protocols import samples_of
from reid_fast.runtime.parity import Probes

_GENERATED_PEOPLE = 8
_GRAIN_LEVELS = 8
_CHECKED_PER_MODALITY, _CALIBRATED_PER_MODALITY = 32, 64


def generated_probes(reference: Embedder, extremes: bool, grainy: bool = False) -> Probes:
    """Drawn people, which can be stored as they show nobody.

    Args:
        reference: Embeds them.
        extremes: Add black, white and noise.
        grainy: Black and white get a sensor's grain. A network that divides a picture by its own deviation, as Intel's
            do, makes nothing but rounding errors of a flat one.
    """
    rng = np.random.default_rng(1)
    people = [Appearance.random(rng) for _ in range(_GENERATED_PEOPLE)]
    shape = (*reference.size, 3)
    others = [np.zeros(shape, np.uint8), np.full(shape, 255, np.uint8), rng.integers(256, size=shape, dtype=np.uint8)]
    if grainy:
        grain = others[2] % _GRAIN_LEVELS
        others[:2] = grain, 255 - grain
    pictures = {m: [draw(person, m, rng) for person in people] for m in reference.modalities}
    if extremes:
        for modality in pictures:  # infrared noise is made grey here, as many colours would be refused
            pictures[modality] += [preprocess_crop(picture, reference.size, modality) for picture in others]
    return _probes(reference, [(picture, m) for m in pictures for picture in pictures[m]])


def real_probes(reference: Embedder, dataset: Dataset) -> Probes:
    """Every second training image may be checked."""
    return _spread(reference, _usable(dataset)[1::2], _CHECKED_PER_MODALITY, dataset)


def calibration_probes(reference: Embedder, dataset: Dataset) -> Probes:
    """The other training images may calibrate, so that the check is on images that int8 was not fitted to."""
    return _spread(reference, _usable(dataset)[0::2], _CALIBRATED_PER_MODALITY, dataset)


def _usable(dataset: Dataset) -> Sequence[Sample]:
    """Test images are used only where there are no others."""
    return dataset.train or samples_of(dataset.protocols)


def _spread(reference: Embedder, samples: Sequence[Sample], count: int, dataset: Dataset) -> Probes:
    chosen: list[tuple[ImageSource, Modality]] = []
    for modality in reference.modalities:
        paths = [sample.path for sample in samples if sample.modality == modality]
        if len(paths) < 2:
            raise ReidError(
                f"{dataset.root} has too few {modality} training images to build with. Give another --data."
            )
        chosen += [(paths[row], modality) for row in np.linspace(0, len(paths) - 1, min(len(paths), count)).astype(int)]
    return _probes(reference, chosen)


def _probes(reference: Embedder, images: Sequence[tuple[ImageSource, Modality]]) -> Probes:
    sources, modalities = zip(*images, strict=True)
    pixels, codes = preprocess_batch(sources, reference.size, modalities), modality_codes(modalities)
    probes = Probes(pixels, codes, reference.embed_pixels(pixels, codes))
    # An imported network that ends in a ReLU may give zeros for a blank picture, and those have no cosine.
    probes = probes[np.flatnonzero(probes.embeddings.any(axis=1))]
    if len(probes.images) < 2:
        raise ReidError(f"{reference.folder} gives embeddings of zeros. Check its --preset or --scale.")
    return probes
