"""What an adapted bundle stores about its cameras, and what follows for its embeddings and its calibration."""

import hashlib
from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec.structs import replace

from reid_fast.core.types import Modality, Vectors
from reid_fast.formats.calibration import Calibration, Pair, Subspace

CLOSEST_SHARE = 0.05  # of the pairs of strangers: few enough to stand for the tail, and enough to measure
_LEAST_DISTANCE = 1e-6


class CameraStatistics(msgspec.Struct, frozen=True):
    """One camera, as measured on unlabelled crops. It holds no picture and no single vector."""

    crops: int  # how many were measured
    mean: bytes  # of the unadapted embeddings: D little-endian float32 values
    closest_distance: float  # within which lie the closest 5% of the pairs of strangers, once adapted
    subspace: Subspace  # in which the adapted embeddings lie


Adaptation = Mapping[Modality, CameraStatistics]  # a drone has a camera for each modality


def centred(vectors: Vectors, mean: Vectors) -> Vectors:
    """Adapted embeddings: each row less the mean, at unit length again. A row of zeros stays one."""
    differences = (vectors - mean) * vectors.any(axis=1, keepdims=True)
    return differences / np.maximum(np.linalg.norm(differences, axis=1, keepdims=True), 1e-12)


def adapted_checksum(of_weights: str) -> str:
    """What galleries are tied to. It is the same for every camera, whose vectors are made to be compared."""
    return hashlib.sha256(f"centred/{of_weights}".encode()).hexdigest()


def adapted_calibration(unadapted: Calibration, adaptation: Adaptation) -> Calibration:
    """Carry a calibration over to adapted embeddings, for which its pictures are no longer at hand.

    Subtracting a mean leaves the differences between vectors as they are, and puts the median pair of strangers at a
    cosine distance of 1. So it stretches all distances by about one factor, and their tail keeps its shape. Where a
    camera's own strangers lie closer than that predicts, the distances shrink to match.
    """
    pairs = []
    for pair in unadapted.pairs:
        if pair.query in adaptation and pair.enrolled in adaptation:
            closeness = min(_closeness(unadapted, adaptation, side) for side in (pair.query, pair.enrolled))
            stretch = closeness / _median_distance(pair)
            pairs.append(replace(pair, scores=[1 - stretch * (1 - score) for score in pair.scores]))
    return replace(
        unadapted,
        pairs=pairs,
        min_height={modality: height for modality, height in unadapted.min_height.items() if modality in adaptation},
        subspaces={modality: camera.subspace for modality, camera in adaptation.items()},
    )


def _median_distance(pair: Pair) -> float:
    return max(1 - pair.scores[0], _LEAST_DISTANCE)


def _closeness(unadapted: Calibration, adaptation: Adaptation, modality: Modality) -> float:
    """The distance of a camera's closest strangers as a share of what the calibration predicts, and at most 1."""
    pair = unadapted.pair(modality, modality)
    assert pair is not None  # every modality that was measured was compared with itself
    predicted = max(1 - pair.score_exceeded_by(CLOSEST_SHARE), _LEAST_DISTANCE) / _median_distance(pair)
    return min(adaptation[modality].closest_distance / predicted, 1)
