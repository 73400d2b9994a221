"""Whether an engine still computes what the reference does.

Cosines alone are too kind: a network's embeddings can all lie close together, and then a broken layer
hardly turns them. So the distances between images are compared as well, across both modalities.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Codes, Modality, Pixels, Vectors, modality_codes
from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import IMAGES, MODALITY, PROBES, Bundle, Precision


class Tolerance(NamedTuple):
    min_cosine: float
    mean_cosine: float
    distance_error: float


TOLERANCES = {
    "fp32": Tolerance(0.9999, 0.9999, 0.001),
    "fp16": Tolerance(0.999, 0.999, 0.02),
    "int8": Tolerance(0.97, 0.99, 0.15),
}
_REMEDIES = {"fp32": "Try another --backend", "fp16": "Build without --fp16", "int8": "Build with --fp16 instead"}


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
        path.write_bytes(save(vars(self)))  # save_file would make it readable by its owner alone

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Probes":
        return Probes(**{name: np.ascontiguousarray(array[rows]) for name, array in vars(self).items()})

    def only(self, modalities: Sequence[Modality]) -> "Probes":
        return self[np.isin(self.modality, modality_codes(modalities))]

    @property
    def inputs(self) -> dict[str, NDArray[Any]]:
        """By the names that a bundle's graph gives them."""
        return {IMAGES: self.images, MODALITY: self.modality}

    def batches(self, size: int) -> Iterator["Probes"]:
        return (self[start : start + size] for start in range(0, len(self.images), size))


def stored_probes(bundle: Bundle, modalities: Sequence[Modality] | None = None) -> dict[str, Probes]:
    return {"generated": Probes.load(bundle.file(PROBES)).only(modalities or bundle.modalities)}


class Parity(msgspec.Struct, frozen=True):
    engine: str
    inputs: str
    images: int
    min_cosine: dict[str, float]  # by modality
    mean_cosine: float  # of the worse modality
    distance_error: float  # the largest change in a distance, as a share of the median distance
    passed: bool

    def __str__(self) -> str:
        cosines = ", ".join(f"{cosine:.6f} {modality}" for modality, cosine in self.min_cosine.items())
        return (
            f"{self.engine} on {self.images} {self.inputs} images: lowest cosine {cosines}; "
            f"mean {self.mean_cosine:.6f}; distance error {self.distance_error:.3%}"
        )


def compare(vectors: Vectors, probes: Probes, precision: Precision, engine: str, inputs: str) -> Parity:
    got, want = vectors.astype(np.float64), probes.embeddings.astype(np.float64)
    with np.errstate(all="ignore"):  # an overflow gives NaN, which fails every comparison below
        cosines = (got * want).sum(axis=1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
        expected = _distances(want)
        error = float(np.abs(_distances(got) - expected).max() / np.median(expected))
    groups = {str(MODALITIES[code]): cosines[probes.modality == code] for code in np.unique(probes.modality)}
    mean = float(np.min([group.mean() for group in groups.values()]))
    limit = TOLERANCES[precision]
    passed = bool(cosines.min() >= limit.min_cosine and mean >= limit.mean_cosine and error <= limit.distance_error)
    return Parity(engine, inputs, len(got), {name: float(c.min()) for name, c in groups.items()}, mean, error, passed)


def _distances(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    squares = np.square(vectors).sum(axis=1)
    pairs = np.triu_indices(len(vectors), 1)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * vectors @ vectors.T, 0)[pairs])


def _required(result: Parity, precision: Precision) -> Parity:
    if not result.passed:
        limit = TOLERANCES[precision]
        raise ReidError(
            f"Parity failed for {result}. {precision} needs a lowest cosine of {limit.min_cosine}, a mean of "
            f"{limit.mean_cosine} and a distance error within {limit.distance_error:.1%}. {_REMEDIES[precision]}, "
            "or train for longer: a barely trained model puts all images too close together to keep them apart. "
            "So does an imported one with the wrong --preset or --scale."
        )
    return result


def require_parity(model: Embedder, probe_sets: dict[str, Probes], precision: Precision) -> list[Parity]:
    """Compare on each named set of probes, and raise if any comparison fails."""
    results = []
    for inputs, probes in probe_sets.items():
        # One image goes alone, since an engine may take another path at batch 1.
        vectors = np.concatenate([model.embed_pixels(p.images, p.modality) for p in (probes[:1], probes[1:])])
        results.append(_required(compare(vectors, probes, precision, model.backend, inputs), precision))
    return results


def require_crop_parity(model: Embedder, probe_sets: dict[str, Probes], precision: Precision) -> list[Parity]:
    """The same through `embed_boxes`, for a back end that crops on the GPU.

    The probes are doubled in size and put side by side in one BGR frame. That frame is then turned into 16-bit counts,
    for which the yardstick is the same engine on the CPU's crops.
    """
    results = []
    height, width = (2 * side for side in model.size)
    for inputs, probes in probe_sets.items():
        from_8_bits, from_16_bits, cropped_on_cpu = np.empty((3, *probes.embeddings.shape), np.float32)
        for code in np.unique(probes.modality):
            rows, modality = probes.modality == code, MODALITIES[code]
            frame = np.hstack(list(probes.images[rows])).repeat(2, axis=0).repeat(2, axis=1)[..., ::-1]
            boxes = [(width * k, 0, width * (k + 1), height) for k in range(rows.sum())]
            from_8_bits[rows] = model.embed_boxes(frame, boxes, modality, "bgr")
            counts = frame[..., 0].astype(np.uint16) * 11 + 7000  # a narrow band, as a sensor gives
            from_16_bits[rows] = model.embed_boxes(counts, boxes, modality)
            cropped_on_cpu[rows] = model.embed(np.hsplit(counts, len(boxes)), modality)
        for title, got, want in (
            ("crops", from_8_bits, probes),
            ("16-bit crops", from_16_bits, replace(probes, embeddings=cropped_on_cpu)),
        ):
            results.append(_required(compare(got, want, precision, f"{model.backend} {title}", inputs), precision))
    return results
