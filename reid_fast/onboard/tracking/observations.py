"""One frame's boxes, and how far each can be trusted."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Boxes, Size

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

STARTING_STRENGTH = 1 / 1.7  # that of a box at `min_score`, so that 1.7 times that score is full strength
_MAX_CLEAR_CROWDING = 0.3
_BORDER = 2  # pixels from the frame's side within which a person may be cut off
_BORDER_QUALITY = 0.2
_NEAR_BORDER = 0.1  # as a share of the box's longer side
_STRENGTH_POWER = 4
_LEAST_QUALITY = 0.01


@dataclass(frozen=True)
class Observations:
    """N boxes, with a value for each in the other arrays. Strengths, shares and qualities run from 0 to 1."""

    boxes: Boxes
    frame_size: Size
    strong: Mask  # whether it may start a track
    strength: Floats  # its score, on a scale that is the same for every detector
    occlusion: Floats  # the largest share of it that a strong box in front covers
    crowding: Floats  # the same, for a strong box in front or behind
    clear: Mask  # whether it is strong, and hardly crowded
    duplication: Floats  # its largest intersection over union with a box of a higher score
    near_border: Mask  # whether its person may be about to leave the picture
    quality: Floats  # how well its crop shows what one person looks like


def observe(boxes: Boxes, scores: Floats, min_score: float, frame_size: Size) -> Observations:
    """Rate the boxes of one frame.

    Args:
        boxes: x1, y1, x2, y2, inside the frame and not empty.
        scores: The detector's, or infinity for a box that is certain.
        min_score: The score from which a box is strong.
        frame_size: Height and width.
    """
    scores = np.where(np.isnan(scores), -np.inf, scores)
    strong = scores >= min_score
    if 0 < min_score < np.inf:
        strength = np.clip(STARTING_STRENGTH * scores / min_score, 0, 1)
    else:  # such scores have no scale
        strength = np.where(strong, 1.0, STARTING_STRENGTH / 2)

    left, top, right, bottom = boxes.T
    areas = (right - left) * (bottom - top)
    widths = np.minimum(right[:, None], right) - np.maximum(left[:, None], left)
    heights = np.minimum(bottom[:, None], bottom) - np.maximum(top[:, None], top)
    shared = np.maximum(widths, 0) * np.maximum(heights, 0)
    np.fill_diagonal(shared, 0)
    covered = shared * strong / areas[:, None]
    in_front = bottom >= bottom[:, None]  # whoever stands lower in the picture is nearer
    occlusion = (covered * in_front).max(axis=1, initial=0)
    crowding = covered.max(axis=1, initial=0)
    overlaps = shared / (areas[:, None] + areas - shared)

    cut_off = (left < _BORDER) | (right > frame_size[1] - _BORDER)
    margins = np.minimum(np.minimum(left, top), np.minimum(frame_size[1] - right, frame_size[0] - bottom))
    quality = (1 - occlusion) * strength**_STRENGTH_POWER * np.where(cut_off, _BORDER_QUALITY, 1)
    return Observations(
        boxes=boxes,
        frame_size=frame_size,
        strong=strong,
        strength=strength,
        occlusion=occlusion,
        crowding=crowding,
        clear=strong & (crowding < _MAX_CLEAR_CROWDING),
        duplication=(overlaps * (scores > scores[:, None])).max(axis=1, initial=0),
        near_border=margins < _NEAR_BORDER * np.maximum(right - left, bottom - top),
        quality=np.maximum(quality, _LEAST_QUALITY),
    )
