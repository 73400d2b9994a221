"""Areas and overlaps of boxes, given as x1, y1, x2 and y2."""

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Boxes


def areas_of(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """(first, second): the area that each pair of boxes shares."""
    widths = np.minimum(first[:, 2:3], second[:, 2]) - np.maximum(first[:, 0:1], second[:, 0])
    heights = np.minimum(first[:, 3:4], second[:, 3]) - np.maximum(first[:, 1:2], second[:, 1])
    return np.asarray(np.maximum(widths, 0) * np.maximum(heights, 0))


def ious(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """(first, second): the intersection over union of each pair of boxes."""
    shared = intersections(first, second)
    return np.asarray(shared / (areas_of(first)[:, None] + areas_of(second) - shared))
