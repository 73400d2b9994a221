"""Scored boxes around people, and the two things done with any of them: suppression and comparison."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Boxes

MIN_SCORE = 0.1
MAX_DETECTIONS = 1000
_SAME_PERSON_IOU = 0.6


class Tolerance(NamedTuple):
    """Two precisions of a detector agree if every person whom one is confident of has a twin in the other.

    Args:
        confident_score: From which a person counts.
        iou: The least overlap of a twin's box.
        score_gap: The most by which a twin's score differs.
    """

    confident_score: float
    iou: float
    score_gap: float


_STRICT = Tolerance(confident_score=0.3, iou=0.85, score_gap=0.05)
# By the precision of the detector's file. An fp32 file is compared with the fp16 form that TensorRT makes of it.
TOLERANCES = {"fp32": _STRICT, "fp16": _STRICT, "int8": Tolerance(confident_score=0.5, iou=0.7, score_gap=0.25)}


class Detections(NamedTuple):
    """The people in one frame: (N, 4) boxes as x1, y1, x2 and y2 in pixels, and their (N,) scores."""

    boxes: Boxes
    scores: NDArray[np.float64]

    def select(self, rows: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows])

    @staticmethod
    def joined(parts: Sequence["Detections"]) -> "Detections":
        return Detections(np.vstack([part.boxes for part in parts]), np.hstack([part.scores for part in parts]))


def suppress(found: Detections) -> Detections:
    """Non-maximum suppression: of boxes that show the same person, the best stays. Best first."""
    corners_and_sizes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
    kept = cv2.dnn.NMSBoxes(corners_and_sizes, found.scores.astype(np.float32), 0, _SAME_PERSON_IOU)  # type: ignore[arg-type]
    return found.select(np.array(kept, np.intp)[:MAX_DETECTIONS])


def same_people(exact: Detections, fast: Detections, tolerance: Tolerance) -> bool | None:
    """Whether two precisions of a detector find the same people in a picture. None if the exact one finds nobody.

    Args:
        exact: The full precision's boxes before suppression.
        fast: The lower precision's boxes before suppression. Rounding may change which of two near ties survives it,
            so a person's twin is looked for among them all.
        tolerance: How near a twin has to be.
    """
    of_exact = twin_overlaps(exact, fast, tolerance)
    if not len(of_exact):
        return None
    return bool((np.concatenate([of_exact, twin_overlaps(fast, exact, tolerance)]) >= tolerance.iou).all())


def confident_people(found: Detections, tolerance: Tolerance) -> Detections:
    """Those who count in a comparison, from boxes before suppression."""
    return suppress(found.select(found.scores >= tolerance.confident_score))


def twin_overlaps(found: Detections, others: Detections, tolerance: Tolerance) -> NDArray[np.float64]:
    """For each confident person in `found`, the highest IoU with one of the `others` whose score is near enough."""
    overlaps = []
    for box, score in zip(*confident_people(found, tolerance), strict=True):
        boxes = others.boxes[np.abs(others.scores - score) <= tolerance.score_gap]
        shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
        union = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        is_point = union <= 0  # two boxes without area are alike
        overlaps.append(np.where(is_point, 1, shared / np.where(is_point, 1, union)).max(initial=0))
    return np.array(overlaps, np.float64)
