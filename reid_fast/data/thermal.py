"""A frame as the thermal detector sees it, in training and in use."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from reid_fast.core.types import Color, Pixels, Size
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


def pyramid_sizes(height: int, width: int) -> Iterator[tuple[Size, int]]:
    """A picture's size and ever smaller ones, until the network could find someone who fills one. Each comes with the
    factor from its pixels to the picture's.
    """
    factor = math.ceil(math.sqrt(height * width / MAX_PIXELS))
    while True:
        size = max(height // factor, 1), max(width // factor, 1)
        yield size, factor
        if max(size) <= LARGEST_PERSON or min(size) < _REDUCTION:
            return
        factor *= _REDUCTION


def pyramid(picture: Pixels) -> Iterator[tuple[Pixels, int]]:
    """The picture at each of `pyramid_sizes`, with that size's factor. Each copy is made from the one before."""
    last_factor = 1
    for (height, width), factor in pyramid_sizes(*picture.shape):
        step, last_factor = factor // last_factor, factor
        if step > 1:
            whole_blocks = picture[: height * step, : width * step]
            picture = cv2.resize(whole_blocks, (width, height), interpolation=cv2.INTER_AREA)
        yield picture, factor


def input_size(height: int, width: int) -> Size:
    """That of the network's input for a picture of this size."""
    return height + -height % SIDE_MULTIPLE, width + -width % SIDE_MULTIPLE


def network_input(picture: Pixels) -> Pixels:
    """(1, 1, H, W) in fp32, padded below and to the right with the picture's mean."""
    below, right = np.subtract(input_size(*picture.shape), picture.shape).tolist()
    if below or right:
        picture = cv2.copyMakeBorder(picture, 0, below, 0, right, cv2.BORDER_CONSTANT, value=cv2.mean(picture))
    return picture.astype(np.float32)[None, None]
