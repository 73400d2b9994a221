"""Whether an engine still computes what the reference does.

Cosines alone are too kind: a network's embeddings can all lie close together, and then a broken layer
hardly turns them. So the distances between images are compared as well, across both modalities.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from reid_fast.data.dataset import MODALITIES
from reid_fast.data.preprocess import Pixels
from reid_fast.errors import ReidError
from reid_fast.runtime.bundle import Precision
from reid_fast.runtime.embedder import Codes, Embedder, Vectors

MIN_COSINE = {"fp32": 0.9999, "fp16": 0.999}
MAX_DISTANCE_ERROR = {"fp32": 0.001, "fp16": 0.02}


@dataclass(frozen=True)
class Probes:
    """Preprocessed images, their modality codes, and the reference's embeddings of them."""

    images: Pixels
    modality: Codes
    embeddings: Vectors

    @classmethod
    def load(cls, path: Path) -> "Probes":
        return cls(**load_file(path))

    def save(self, path: Path) -> None:
        save_file(vars(self), path)


class Parity(msgspec.Struct, frozen=True):
    engine: str
    inputs: str
    images: int
    min_cosine: dict[str, float]  # by modality
    distance_error: float  # the largest change in a distance, as a share of the median distance
    passed: bool

    def __str__(self) -> str:
        cosines = ", ".join(f"{cosine:.7f} {modality}" for modality, cosine in self.min_cosine.items())
        return (
            f"{self.engine} on {self.images} {self.inputs} images: lowest cosine {cosines}; "
            f"distance error {self.distance_error:.4%}"
        )


def compare(vectors: Vectors, probes: Probes, precision: Precision, engine: str, inputs: str) -> Parity:
    got, want = vectors.astype(np.float64), probes.embeddings.astype(np.float64)
    with np.errstate(all="ignore"):  # an overflow gives NaN, which fails every comparison below
        cosines = (got * want).sum(axis=1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
        expected = _distances(want)
        error = float(np.abs(_distances(got) - expected).max() / np.median(expected))
    lowest = {str(MODALITIES[code]): float(cosines[probes.modality == code].min()) for code in set(probes.modality)}
    passed = bool(cosines.min() >= MIN_COSINE[precision] and error <= MAX_DISTANCE_ERROR[precision])
    return Parity(engine, inputs, len(got), lowest, error, passed)


def _distances(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    squares = np.square(vectors).sum(axis=1)
    pairs = np.triu_indices(len(vectors), 1)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * vectors @ vectors.T, 0)[pairs])


def require_parity(model: Embedder, probe_sets: dict[str, Probes], precision: Precision) -> Sequence[Parity]:
    """Compare on each named set of probes, and raise if any comparison fails."""
    results = []
    for inputs, probes in probe_sets.items():
        # One image goes alone, since an engine may take another path at batch 1.
        parts = [model.embed_pixels(probes.images[rows], probes.modality[rows]) for rows in (np.s_[:1], np.s_[1:])]
        result = compare(np.concatenate(parts), probes, precision, model.backend, inputs)
        if not result.passed:
            remedy = "Build without --fp16" if precision == "fp16" else "Try another --backend"
            raise ReidError(
                f"Parity failed for {result}. {precision} needs a cosine of at least {MIN_COSINE[precision]} "
                f"and a distance error of at most {MAX_DISTANCE_ERROR[precision]:.1%}. {remedy}, or train "
                "for longer: a barely trained model puts all images too close together to keep them apart."
            )
        results.append(result)
    return results
