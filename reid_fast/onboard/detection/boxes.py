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

# Two precisions of a detector agree if every person whom one scores this high has such a twin in the other.
_CONFIDENT_SCORE = 0.3
_TWIN_IOU = 0.85
_TWIN_SCORE_GAP = 0.05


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


def same_people(exact: Detections, fast: Detections) -> bool | None:
    """Whether two precisions of a detector find the same people in a picture. None if the exact one finds nobody.

    Args:
        exact: The full precision's boxes before suppression.
        fast: The lower precision's boxes before suppression. Rounding may change which of two near ties survives it,
            so a person's twin is looked for among them all.
    """
    if not (exact.scores >= _CONFIDENT_SCORE).any():
        return None
    return _have_twins(suppress(exact), fast) and _have_twins(suppress(fast), exact)


def _have_twins(people: Detections, others: Detections) -> bool:
    for box, score in zip(*people.select(people.scores >= _CONFIDENT_SCORE), strict=True):
        boxes = others.boxes[np.abs(others.scores - score) <= _TWIN_SCORE_GAP]
        shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
        union = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        if not (shared >= _TWIN_IOU * union).any():
            return False
    return True
