"""One frame's boxes, and how far each can be trusted."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.geometry import areas_of, intersections
from reid_fast.core.types import Boxes, Size

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

STARTING_STRENGTH = 1 / 1.7  # that of a box at `min_score`, so that 1.7 times that score is full strength
_MAX_CLEAR_CROWDING = 0.3
BORDER = 2  # pixels from the frame's side within which a person may be cut off
_BORDER_QUALITY = 0.2
_NEAR_BORDER = 0.1  # as a share of the box's longer side
_STRENGTH_POWER = 4
_LEAST_QUALITY = 0.01
_SCORE_SAMPLES = 1000


@dataclass(frozen=True)
class Observations:
    """N boxes, with a value for each in the other arrays. Strengths, shares and qualities run from 0 to 1."""

    boxes: Boxes
    frame_size: Size
    certain: Mask  # whether it has no score, or exactly 1, as a labelled box has
    strong: Mask  # whether it may start a track
    strength: Floats  # its score, on a scale that is the same for every detector
    occlusion: Floats  # the largest share of it that a strong box in front covers
    crowding: Floats  # the same, for a strong box in front or behind
    clear: Mask  # whether it is strong, and hardly crowded
    duplication: Floats  # its largest intersection over union with a box of a higher score
    near_border: Mask  # whether its person may be about to leave the picture
    quality: Floats  # how well its crop shows what one person looks like


class UsualScore:
    """The running mean of the strong boxes' scores, which tells their scale where that is not 0 to 1.

    Args:
        min_score: The score from which a box is strong.
    """

    def __init__(self, min_score: float) -> None:
        self._min_score = min_score
        self._mean, self._samples = 0.0, 0

    def update(self, scores: Floats) -> float:
        """Take in one frame's scores, and give the mean."""
        strong = scores[np.isfinite(scores) & (scores >= self._min_score)]
        if len(strong):
            self._samples = max(min(self._samples + len(strong), _SCORE_SAMPLES), len(strong))
            self._mean += float(((strong - self._mean) / self._samples).sum())
        return self._mean


def observe(boxes: Boxes, scores: Floats, min_score: float, frame_size: Size, usual_score: float = 0) -> Observations:
    """Rate the boxes of one frame.

    Args:
        boxes: x1, y1, x2, y2, inside the frame and not empty.
        scores: The detector's, or infinity for a box that is certain.
        min_score: The score from which a box is strong.
        frame_size: Height and width.
        usual_score: From `UsualScore`. A box needs at least this score for full strength.
    """
    scores = np.where(np.isnan(scores), -np.inf, scores)
    strong = scores >= min_score
    if 0 < min_score < np.inf:
        strength = np.clip(scores / max(min_score / STARTING_STRENGTH, usual_score), 0, 1)
    else:  # such scores have no scale
        strength = np.where(strong, 1.0, STARTING_STRENGTH / 2)

    left, top, right, bottom = boxes.T
    areas, shared = areas_of(boxes), intersections(boxes, boxes)
    np.fill_diagonal(shared, 0)
    covered = shared * strong / areas[:, None]
    in_front = bottom >= bottom[:, None]  # whoever stands lower in the picture is nearer
    occlusion = (covered * in_front).max(axis=1, initial=0)
    crowding = covered.max(axis=1, initial=0)
    overlaps = shared / (areas[:, None] + areas - shared)

    cut_off = (left < BORDER) | (right > frame_size[1] - BORDER)
    margins = np.minimum(np.minimum(left, top), np.minimum(frame_size[1] - right, frame_size[0] - bottom))
    quality = (1 - occlusion) * strength**_STRENGTH_POWER * np.where(cut_off, _BORDER_QUALITY, 1)
    return Observations(
        boxes=boxes,
        frame_size=frame_size,
        certain=(scores == 1) | (scores == np.inf),
        strong=strong,
        strength=strength,
        occlusion=occlusion,
        crowding=crowding,
        clear=strong & (crowding < _MAX_CLEAR_CROWDING),
        duplication=(overlaps * (scores > scores[:, None])).max(axis=1, initial=0),
        near_border=margins < _NEAR_BORDER * np.maximum(right - left, bottom - top),
        quality=np.maximum(quality, _LEAST_QUALITY),
    )


def steadied(given: Boxes, estimates: Boxes, observations: Observations, rows: Indices) -> Boxes:
    """The boxes to report for these `rows`, from those `given` for them and their tracks' `estimates`.

    A detector's box swells with each stride, and where people overlap it may show half of one or both. So a clear box
    keeps its centre and takes the estimate's size, and any other is replaced by the estimate.
    """
    boxes = observations.boxes[rows]
    offsets = (boxes[:, :2] + boxes[:, 2:] - estimates[:, :2] - estimates[:, 2:]) / 2 * observations.clear[rows, None]
    steady = estimates + np.concatenate([offsets, offsets], axis=1)
    agrees = np.abs(steady - boxes).max(axis=1) < 1  # to the whole pixels that the tracks are given
    as_given = agrees | observations.certain[rows] | observations.near_border[rows]
    return np.where(as_given[:, None], given, steady)
