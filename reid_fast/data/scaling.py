"""Scaling a picture to a length of its longer side, with its proportions kept."""

import cv2

from reid_fast.core.types import Pixels


def scaled(pixels: Pixels, longer_side: int, smooth: bool = True) -> Pixels:
    """Without `smooth`, shrinking is bilinear too: that is faster, and looks the same down to half the size."""
    scale = longer_side / max(pixels.shape[:2])
    height, width = (max(round(scale * side), 1) for side in pixels.shape[:2])
    return cv2.resize(
        pixels, (width, height), interpolation=cv2.INTER_AREA if smooth and scale < 1 else cv2.INTER_LINEAR
    )


def shrunk(pixels: Pixels, longer_side: int, smooth: bool = True) -> Pixels:
    """As `scaled`, but a picture that is small enough stays as it is."""
    return scaled(pixels, longer_side, smooth) if max(pixels.shape[:2]) > longer_side else pixels
