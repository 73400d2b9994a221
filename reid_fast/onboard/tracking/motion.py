"""Following boxes from frame to frame by their motion alone, with the camera's own motion taken out."""

import cv2
import numpy as np
import trackforge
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
        self._previous: tuple[Pixels, NDArray[np.float32]] | None = None

    def update(self, frame: Pixels, boxes: Boxes) -> Affine | None:
        """None where it cannot be told, as on the first frame or over featureless ground."""
        height, width = frame.shape[:2]
        scale = min(np.sqrt(_THUMBNAIL_PIXELS / (height * width)), 1)
        small = cv2.resize(frame, (max(round(scale * width), 1), max(round(scale * height), 1)))
        small = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY) if small.ndim == 3 else small
        small = cv2.blur(stretch(small) if small.dtype == np.uint16 else small, (3, 3))
        grid = _GRID * (width, height)
        x, y = grid[:, :1], grid[:, 1:]
        covered = np.any((x >= boxes[:, 0]) & (y >= boxes[:, 1]) & (x <= boxes[:, 2]) & (y <= boxes[:, 3]), axis=1)
        previous, self._previous = self._previous, (small, (scale * grid[~covered]).astype(np.float32))
        if previous is None or previous[0].shape != small.shape or len(previous[1]) < _MIN_POINTS:
            return None
        before, points = previous
        moved, status, _ = cv2.calcOpticalFlowPyrLK(
            before, small, points, None, winSize=(16, 16), maxLevel=2, criteria=_FLOW_STOP
        )
        if (found := status.ravel() > 0).sum() < _MIN_POINTS:
            return None
        affine, agree = cv2.estimateAffinePartial2D(points[found], moved[found], ransacReprojThreshold=1, maxIters=100)
        if affine is None or agree.sum() < max(_MIN_POINTS, found.sum() / 3):
            return None
        return np.asarray(affine / (1, 1, scale), np.float64)


class Association:
    """trackforge's BoT-SORT, on motion alone. What it follows without a break is a tracklet."""

    def __init__(self, frames_kept: int = 5, min_overlap: float = 0.3) -> None:
        """The defaults give a tracklet up early: appearance mends a break more easily than a wrong join."""
        self.frames_kept = frames_kept
        self._tracker = trackforge.BOTSORT(track_buffer=frames_kept, match_thresh=1 - min_overlap)

    def update(self, boxes: Boxes, sure: NDArray[np.bool_], motion: Affine | None) -> dict[int, int]:
        """Each tracked row's tracklet. A box that is not `sure` may continue one, but starts none."""
        corners_and_sizes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
        found = [(box, 1.0 if high else 0.25, 0) for box, high in zip(corners_and_sizes, sure, strict=True)]
        tracks = self._tracker.update(found, [], None if motion is None else motion.ravel().tolist())
        return dict(sorted((row, tracklet) for tracklet, _, _, _, row in tracks if row is not None))


def covered_shares(boxes: Boxes) -> NDArray[np.float64]:
    """At [i, j], the share of box i that box j covers, or 0 where i is j."""
    x1, y1, x2, y2 = boxes.T
    widths = np.minimum(x2[:, None], x2) - np.maximum(x1[:, None], x1)
    heights = np.minimum(y2[:, None], y2) - np.maximum(y1[:, None], y1)
    shares = np.maximum(widths, 0) * np.maximum(heights, 0) / ((x2 - x1) * (y2 - y1))[:, None]
    np.fill_diagonal(shares, 0)
    return shares
