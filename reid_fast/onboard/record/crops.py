"""Which pictures of a track are worth keeping, and making them small."""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Modality, Pixels
from reid_fast.data.preprocess import for_display
from reid_fast.data.scaling import shrunk
from reid_fast.onboard.tracking.results import Sighting, View

CROPS_KEPT = 4  # for each track, camera and name
_LONGEST_SIDE = 256  # pixels; no model here takes more
_JPEG_QUALITY = 90
_THUMBNAIL_SIDE, _THUMBNAIL_QUALITY = _LONGEST_SIDE // 2, 75
_THUMBNAIL_BYTES = 3000  # a crop within this is its own thumbnail
_CROWDED, _CUT_OFF = 0.2, 0.4  # factors on the quality
_EDGE = 2  # pixels from the frame's edge, within which a person may be cut off
_GOOD_CONTRAST = 25  # the deviation of 8-bit values, below which a crop fades into darkness or smoke
_POOR = 0.6  # as a share of the best crop's quality


def quality_of(sighting: Sighting, view: View) -> float:
    """Above 0, and higher for a person who is large, whole, apart from others and not lost in darkness or smoke."""
    x1, y1, x2, y2 = sighting.box
    height, width = view.pixels.shape[:2]
    is_cut_off = min(x1, y1, width - x2, height - y2) < _EDGE
    quality = math.sqrt(min(y2 - y1, _LONGEST_SIDE)) * (1 if sighting.clear else _CROWDED)
    pixels = pixels_of(sighting, view)
    if pixels is not None and pixels.dtype == np.uint8:  # sensor counts are stretched, whatever their range
        step = 1 + len(pixels) // 64
        quality *= min((1 + float(cv2.meanStdDev(pixels[::step, ::step])[1].max())) / _GOOD_CONTRAST, 1)
    return quality * (_CUT_OFF if is_cut_off else 1)


def pixels_of(sighting: Sighting, view: View) -> Pixels | None:
    """The part of the frame in the box, without a copy. None for a frame on the GPU."""
    x1, y1, x2, y2 = map(int, sighting.box)
    return view.pixels[y1:y2, x1:x2] if isinstance(view.pixels, np.ndarray) else None


def least_useful(times: Sequence[float], qualities: Sequence[float]) -> int:
    """The place of the crop to drop: a poor one if there is any, or else the worse of the two closest in time.

    So the crops spread over the whole track, where they show more sides of a person, and whether it stayed on one.
    """
    places = range(len(times))
    worst = min(places, key=qualities.__getitem__)
    if qualities[worst] < _POOR * max(qualities):
        return worst
    neighbours = itertools.pairwise(sorted(places, key=times.__getitem__))
    closest = min(neighbours, key=lambda pair: times[pair[1]] - times[pair[0]])
    return min(reversed(closest), key=qualities.__getitem__)  # of equals, the one that is stored stays


def to_jpeg(pixels: Pixels, modality: Modality, color: Color, quality: int = _JPEG_QUALITY) -> bytes:
    """A crop in 8 bits, shrunk if it is larger than any model takes. An infrared one is grey, with hot as bright."""
    conversion = cv2.COLOR_RGB2GRAY if modality == "infrared" else cv2.COLOR_RGB2BGR
    picture = cv2.cvtColor(for_display(pixels, color), conversion)
    return _encoded(shrunk(picture, _LONGEST_SIDE), quality)


def thumbnail_of(jpeg: bytes) -> bytes:
    """A stored crop, made small."""
    if len(jpeg) <= _THUMBNAIL_BYTES:
        return jpeg
    return _encoded(shrunk(_decoded(jpeg), _THUMBNAIL_SIDE, smooth=False), _THUMBNAIL_QUALITY)


def from_jpeg(jpeg: bytes) -> Pixels:
    """RGB, or one channel for an infrared crop."""
    picture = _decoded(jpeg)
    return cv2.cvtColor(picture, cv2.COLOR_BGR2RGB) if picture.ndim == 3 else picture


def _encoded(picture: Pixels, quality: int) -> bytes:
    return cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1])[1].tobytes()


def _decoded(jpeg: bytes) -> Pixels:
    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_UNCHANGED)
    if picture is None:
        raise ReidError("A crop in the record is damaged. Copy the record again, or track the video again.")
    return picture
