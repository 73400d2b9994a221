"""A frame as the thermal detector sees it, in training and in use."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from reid_fast.core.types import Color, Pixels
from reid_fast.data.preprocess import to_intensity
from reid_fast.formats.thermal import LARGEST_PERSON, SIDE_MULTIPLE

MAX_PIXELS = 2048 * 2048  # a larger frame is reduced first
_REDUCTION = 3
_MAX_HEADROOM = 3  # all but the hottest hundredth of a frame gets at least a third of the grey levels


def to_grey(pixels: Pixels, color: Color = "rgb") -> Pixels:
    """One channel of uint8, with hot as bright, from 8 or 16 bits in grey or false colour."""
    pixels = to_intensity(pixels, color)
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY if color == "bgr" else cv2.COLOR_RGB2GRAY)
    if color == "black-hot":
        pixels = np.invert(pixels)
    return _tone_mapped(pixels) if pixels.dtype == np.uint16 else pixels


def _tone_mapped(counts: Pixels) -> Pixels:
    """Sensor counts as grey levels, up to the hottest few, unless those would leave the rest of the frame black.

    A crop's stretch, which ends at the 99th percentile, would make a distant person as white as the warmest ground.
    """
    places = (np.array([0.01, 0.99, 0.9999]) * (counts.size - 1)).astype(int)
    cold, warm, hottest = np.sort(counts, axis=None)[places].tolist()
    span = min(hottest - cold, _MAX_HEADROOM * (warm - cold))
    return cv2.convertScaleAbs(np.maximum(counts, cold) - cold, alpha=255 / max(span, 1))


def pyramid(picture: Pixels) -> Iterator[tuple[Pixels, int]]:
    """The picture and ever smaller copies, until the network could find someone who fills one. Each comes with the
    factor from its pixels to the picture's.
    """
    factor = math.ceil(math.sqrt(picture.size / MAX_PIXELS))
    picture = _reduced(picture, factor) if factor > 1 else picture
    yield picture, factor
    while max(picture.shape) > LARGEST_PERSON and min(picture.shape) >= _REDUCTION:
        picture, factor = _reduced(picture, _REDUCTION), factor * _REDUCTION
        yield picture, factor


def _reduced(picture: Pixels, factor: int) -> Pixels:
    height, width = (max(side // factor, 1) for side in picture.shape)
    return cv2.resize(picture[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def network_input(picture: Pixels) -> Pixels:
    """(1, 1, H, W) in fp32, padded below and to the right with the picture's mean."""
    below, right = (-side % SIDE_MULTIPLE for side in picture.shape)
    if below or right:
        picture = cv2.copyMakeBorder(picture, 0, below, 0, right, cv2.BORDER_CONSTANT, value=cv2.mean(picture))
    return picture.astype(np.float32)[None, None]
