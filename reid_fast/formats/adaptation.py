"""What an adapted bundle stores about its cameras, and what follows for its embeddings and its calibration."""

import hashlib
from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from reid_fast.core.types import Modality, Vectors
from reid_fast.core.vectors import unit
from reid_fast.formats.calibration import Calibration, Pair, Subspace

CLOSEST_SHARE = 0.05  # of the pairs of strangers: few enough to stand for the tail, and enough to measure
_LEAST = 1e-6  # keeps a distance or a score that is divided by above 0


class CameraStatistics(msgspec.Struct, frozen=True):
    """One camera, as measured on unlabelled crops. It holds no picture and no single vector."""

    crops: int  # how many were measured
    mean: bytes  # what is subtracted from the unadapted embeddings: D little-endian float32 values
    closest_score: float  # which the closest 5% of the pairs of strangers exceed, once adapted
    subspace: Subspace  # in which the adapted embeddings lie


Adaptation = Mapping[Modality, CameraStatistics]  # a drone has a camera for each modality


def centred(vectors: Vectors, mean: Vectors) -> Vectors:
    """Adapted embeddings: each row less the mean, at unit length again. A row of zeros stays one."""
    return unit((vectors - mean) * vectors.any(axis=1, keepdims=True))


def adapted_checksum(of_weights: str) -> str:
    """What galleries are tied to. It is the same for every camera, whose vectors are made to be compared."""
    return hashlib.sha256(f"centred/{of_weights}".encode()).hexdigest()


def adapted_calibration(unadapted: Calibration, adaptation: Adaptation) -> Calibration:
    """Carry a calibration over to adapted embeddings, for which its pictures are no longer at hand.

    Subtracting a mean leaves the differences between vectors as they are, and puts the median pair of strangers at a
    cosine distance of 1. So it stretches all distances by about one factor, and their tail keeps its shape. Where a
    camera's own strangers differ in fewer directions, their scores spread wider, and the tail is widened to match.
    """
    pairs = []
    for pair in unadapted.pairs:
        if pair.query in adaptation and pair.enrolled in adaptation:
            widening = max(_widening(unadapted, adaptation, side) for side in (pair.query, pair.enrolled))
            pairs.append(replace(pair, scores=np.tanh(widening * _fisher_z(_stretched(pair).scores)).tolist()))
    return replace(
        unadapted,
        pairs=pairs,
        min_height={modality: height for modality, height in unadapted.min_height.items() if modality in adaptation},
        subspaces={modality: camera.subspace for modality, camera in adaptation.items()},
    )


def _stretched(pair: Pair) -> Pair:
    """With every distance divided by the median one."""
    median_distance = max(1 - pair.scores[0], _LEAST)
    return replace(pair, scores=[1 - (1 - score) / median_distance for score in pair.scores])


def _fisher_z(scores: ArrayLike) -> NDArray[np.float64]:
    """Cosines on a scale where having fewer directions widens their spread by about one factor throughout."""
    return np.arctanh(np.clip(scores, _LEAST, 1 - _LEAST))


def _widening(unadapted: Calibration, adaptation: Adaptation, modality: Modality) -> float:
    """How much wider a camera's strangers' scores spread than the calibration predicts, and at least 1."""
    pair = unadapted.pair(modality, modality)
    assert pair is not None  # every modality that was measured was compared with itself
    predicted = _stretched(pair).score_exceeded_by(CLOSEST_SHARE)
    return max(float(_fisher_z(adaptation[modality].closest_score) / _fisher_z(predicted)), 1)
