"""The camera's own motion between two frames."""

import cv2
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Boxes, Pixels
from reid_fast.data.preprocess import stretch

Affine = NDArray[np.float64]  # 2x3, from the previous frame's pixels to this one's

_THUMBNAIL_PIXELS = 256 * 144
_GRID = np.stack(np.meshgrid(np.linspace(0.1, 0.9, 8), np.linspace(0.12, 0.88, 6)), axis=2).reshape(-1, 2)
_MIN_POINTS = 6
_FLOW_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03)


class CameraMotion:
    """Shift, turn and zoom, from the optical flow of a grid of background points in a thumbnail."""

    def __init__(self) -> None:
        self._thumbnail: Pixels | None = None
        self._points = np.empty((0, 2), np.float32)

    def update(self, frame: Pixels, boxes: Boxes) -> Affine | None:
        """The motion since the last call, or None where it cannot be told, as over featureless ground.

        Args:
            frame: The next frame.
            boxes: The people in it, whose motion is not the camera's.
        """
        height, width = frame.shape[:2]
        scale = min(np.sqrt(_THUMBNAIL_PIXELS / (height * width)), 1)
        before, points = self._thumbnail, self._points
        self._thumbnail = grey_thumbnail(frame, scale)
        self._points = (scale * _outside(_GRID * (width, height), boxes)).astype(np.float32)
        if before is None or before.shape != self._thumbnail.shape or len(points) < _MIN_POINTS:
            return None
        moved, status, _ = cv2.calcOpticalFlowPyrLK(
            before, self._thumbnail, points, None, winSize=(16, 16), maxLevel=2, criteria=_FLOW_STOP
        )
        found = status.ravel() > 0
        if found.sum() < _MIN_POINTS:
            return None
        affine, agree = cv2.estimateAffinePartial2D(
            points[found], moved[found], ransacReprojThreshold=1, maxIters=100, refineIters=1
        )
        if affine is None or agree.sum() < max(_MIN_POINTS, found.sum() / 3):
            return None
        return np.asarray(affine / (1, 1, scale), np.float64)


def grey_thumbnail(frame: Pixels, scale: float) -> Pixels:
    """The frame at `scale` times its size, in 8-bit grey and a little blurred."""
    height, width = frame.shape[:2]
    small = cv2.resize(frame, (max(round(scale * width), 1), max(round(scale * height), 1)))
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY) if small.ndim == 3 else small
    return cv2.blur(grey if grey.dtype == np.uint8 else stretch(grey), (3, 3))


def _outside(points: NDArray[np.float64], boxes: Boxes) -> NDArray[np.float64]:
    x, y = points[:, :1], points[:, 1:]
    covered = (x >= boxes[:, 0]) & (y >= boxes[:, 1]) & (x <= boxes[:, 2]) & (y <= boxes[:, 3])
    return points[~covered.any(axis=1)]
