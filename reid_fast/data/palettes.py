"""Recovering a thermal picture's intensity from the false colour in which the camera recorded it."""

import cv2
import numpy as np

from reid_fast.core.types import Pixels

_MAPS = cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_INFERNO, cv2.COLORMAP_RAINBOW


def intensity_of(rgb: Pixels) -> Pixels | None:
    """The palette position of each pixel, or None for a picture that is in no palette."""
    from scipy.spatial import KDTree

    sample = rgb[:: max(len(rgb) // 32, 1), :: max(rgb.shape[1] // 32, 1)].reshape(-1, 3)
    if np.ptp(sample, axis=1).mean() < 30:
        return None
    for code in _MAPS:
        palette = KDTree(cv2.applyColorMap(np.arange(256, dtype=np.uint8), code).reshape(-1, 3)[:, ::-1])
        if np.median(palette.query(sample)[0]) < 8:
            return palette.query(rgb)[1].astype(np.uint8)
    return None
