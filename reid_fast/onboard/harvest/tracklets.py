"""Choosing the crops of a tracklet: an unbroken piece of one camera's track."""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from reid_fast.core.types import Modality, Pixels
from reid_fast.data.preprocess import for_display
from reid_fast.onboard.record.crops import least_useful, pixels_of, quality_of, to_jpeg
from reid_fast.onboard.tracking.results import Box, Sighting, View

MAX_CROPS = 24  # for each track and camera, so that someone who lingers does not outweigh the others
_CROP_INTERVAL = 0.2  # seconds
_MIN_HEIGHT = 24  # pixels
_MAX_OCCLUSION = 0.15
_EDGE = 2  # pixels from the frame's left or right side, within which half of a person may be missing
_POOR = 0.5  # as a share of the quality of the tracklet's best crop
# A crop repeats the one before if its box has moved less than this share of its height, and its thumbnail has
# changed by less than this share of its contrast.
_STILL_BOX, _STILL_PIXELS = 0.1, 0.2
_THUMBNAIL = (8, 16)  # width and height
_JPEG_QUALITY = 95


class Picture(NamedTuple):
    """A crop that has yet to be written."""

    modality: Modality
    time: float
    quality: float
    jpeg: bytes
    start: float  # of the time for which it stands
    end: float


@dataclass(eq=False)
class Tracklet:
    """Its times are those of its first and last sighting."""

    modality: Modality
    start: float
    end: float
    _pictures: list[Picture] = field(default_factory=list)
    _last_time: float = -math.inf  # of the last crop that was considered
    _last_look: tuple[Box, Pixels] | None = None  # the box and thumbnail of the last one that was no repeat

    def add(self, time: float, sighting: Sighting, view: View) -> None:
        """Take in a sighting, and keep its crop if it is clear and adds something."""
        self.end = time
        pixels = pixels_of(sighting, view)
        if time - self._last_time < _CROP_INTERVAL or pixels is None or not _is_clear(sighting, view):
            return
        self._last_time = time
        thumbnail = cv2.resize(for_display(pixels, view.color), _THUMBNAIL, interpolation=cv2.INTER_AREA)
        if self._repeats_the_last(sighting.box, thumbnail):
            return
        self._last_look = sighting.box, thumbnail
        jpeg = to_jpeg(pixels, self.modality, view.color, quality=_JPEG_QUALITY)
        picture = Picture(self.modality, time, quality_of(sighting, view), jpeg, time, time)
        self._pictures = thinned([*self._pictures, picture])

    def pictures(self) -> list[Picture]:
        """The good ones, in the order of time."""
        best = max((picture.quality for picture in self._pictures), default=0)
        return [picture for picture in self._pictures if picture.quality >= _POOR * best]

    def overlaps(self, other: "Tracklet") -> bool:
        """Whether one camera saw both at one time, so that they cannot be one person."""
        return self.modality == other.modality and self.start <= other.end and other.start <= self.end

    def _repeats_the_last(self, box: Box, thumbnail: Pixels) -> bool:
        """So a poster or a warm stone that passes for a person gives too few crops to be kept."""
        if self._last_look is None:
            return False
        last_box, last_thumbnail = self._last_look
        has_moved = np.abs(np.subtract(box, last_box)).max() > _STILL_BOX * (box[3] - box[1])
        return not has_moved and bool(cv2.absdiff(thumbnail, last_thumbnail).mean() <= _STILL_PIXELS * thumbnail.std())


def _is_clear(sighting: Sighting, view: View) -> bool:
    x1, y1, x2, y2 = sighting.box
    is_whole = min(x1, view.pixels.shape[1] - x2) >= _EDGE and sighting.occlusion <= _MAX_OCCLUSION
    return sighting.clear and is_whole and y2 - y1 >= _MIN_HEIGHT


def thinned(pictures: list[Picture]) -> list[Picture]:
    """At most `MAX_CROPS` of one camera's pictures of a person, spread over time."""
    kept = list(pictures)
    while len(kept) > MAX_CROPS:
        del kept[least_useful([picture.time for picture in kept], [picture.quality for picture in kept])]
    return kept


def with_spans(pictures: list[Picture]) -> list[Picture]:
    """One tracklet's pictures, in the order of time, each standing for the time to halfway to its neighbours."""
    times = [picture.time for picture in pictures]
    bounds = [*times[:1], *((earlier + later) / 2 for earlier, later in itertools.pairwise(times)), *times[-1:]]
    return [picture._replace(start=bounds[k], end=bounds[k + 1]) for k, picture in enumerate(pictures)]
