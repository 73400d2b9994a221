"""The last seconds of one camera: where its people were, how it moved, and what it showed.

The two cameras' frames never have to arrive together, as they are compared here, at the latest moment that both have
reached.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from reid_fast.core.types import Boxes, Pixels, Size
from reid_fast.onboard.tracking.camera_motion import Affine, grey_thumbnail
from reid_fast.onboard.tracking.observations import BORDER, Floats
from reid_fast.onboard.tracking.results import Box, View
from reid_fast.onboard.tracking.settings import MAX_OFFSET
from reid_fast.onboard.tracking.two_cameras.registration import Picture

_KEPT_SECONDS = MAX_OFFSET + 4
_PICTURE_INTERVAL = 0.09  # seconds
_THUMBNAIL_PIXELS = 320 * 240
# A cut is a change between two pictures, as one minus their correlation, that is far larger than the ones before it.
_CUT_SIZE, _LEAST_CUT, _CUT_FACTOR, _CHANGES_AVERAGED = (80, 60), 0.15, 3, 3
_BLANK = 2.0  # the standard deviation of a picture that shows nothing, as in darkness
_AT_REST = 0.02  # the share of its width by which a picture may move in a second
_OVERHANG = 0.04  # seconds before a tracklet's first box and after its last, for which those still hold


class Tracklet:
    """An unbroken stretch of one camera's track, which is taken to show one person throughout."""

    def __init__(self, track: int) -> None:
        self.track = track
        self._rows = np.empty((0, 5))  # time, x1, y1, x2 and y2

    @property
    def times(self) -> Floats:
        return self._rows[:, 0]

    def add(self, time: float, box: Box) -> None:
        kept = self._rows[self.times.searchsorted(time - _KEPT_SECONDS) :]
        self._rows = np.concatenate([kept, [(time, *box)]])

    def boxes_at(self, times: Floats) -> Boxes:
        """Interpolated, and NaN outside the tracklet."""
        boxes = np.column_stack([np.interp(times, self.times, side) for side in self._rows[:, 1:].T])
        boxes[(times < self.times[0] - _OVERHANG) | (times > self.times[-1] + _OVERHANG)] = np.nan
        return boxes


class History:
    """Call `add` for each of a camera's frames. Times are on that camera's clock."""

    def __init__(self) -> None:
        self.time = -math.inf  # of the last frame on which the detector ran
        self.size: Size = (0, 0)
        self.changed = -math.inf  # when the mapping last did. A search leaves out what came before
        self.cut = -math.inf  # when the picture last jumped, as it does at a step of a digital zoom
        self._usual_change = 0.0
        self.latest: dict[int, Tracklet] = {}  # by track id
        self._tracklets: list[Tracklet] = []
        self._pictures: deque[tuple[float, Picture]] = deque()
        self._motion = np.empty((0, 4))  # rows of a time, and the sums so far of the log of zoom, and of x and y shift

    def add(self, time: float, view: View, camera_motion: Affine | None, has_boxes: bool) -> None:
        """Take in a frame. Of one on which the detector did not run, only the camera's motion is kept."""
        self.size = view.pixels.shape[0], view.pixels.shape[1]
        self._add_motion(time, camera_motion)
        if not has_boxes:
            return
        self.time = time
        for track, sighting in view.sightings.items():
            if not sighting.continuous or track not in self.latest:
                self.latest[track] = Tracklet(track)
                self._tracklets.append(self.latest[track])
            self.latest[track].add(time, sighting.box)
        self._tracklets = self.tracklets_since(time - _KEPT_SECONDS)
        self.latest = {tracklet.track: tracklet for tracklet in self._tracklets}
        self._add_picture(view)

    def tracklets_since(self, time: float) -> list[Tracklet]:
        return [tracklet for tracklet in self._tracklets if tracklet.times[-1] >= time]

    def is_unbroken(self, tracklet: Tracklet) -> bool:
        """Whether it is still its track's latest."""
        return self.latest.get(tracklet.track) is tracklet

    def picture_at(self, time: float) -> Picture | None:
        """The closest in time. Frames on the GPU leave none."""
        return min(self._pictures, key=lambda kept: abs(kept[0] - time))[1] if self._pictures else None

    def zoom_between(self, start: float, end: float) -> float:
        """The logarithm of the factor by which the picture grew."""
        return float(np.diff(np.interp([start, end], self._motion[:, 0], self._motion[:, 1]))[0])

    def is_at_rest(self) -> bool:
        """Whether the picture has hardly moved in the last second, of which it has to have been seen for a half."""
        recent = self._motion[self._motion[:, 0] >= self.time - 1]
        is_long_enough = self.time - self._motion[0, 0] >= 0.5
        return bool(is_long_enough and math.hypot(*np.ptp(recent[:, 2:], axis=0)) < _AT_REST * self.size[1])

    def without_cut_sides(self, boxes: Boxes) -> Boxes:
        """With NaN for each side that lies on the frame's border, and so is not the person's."""
        margins = np.abs(boxes - (0, 0, self.size[1], self.size[0]))
        return np.where(margins < BORDER, np.nan, boxes)

    def _add_motion(self, time: float, motion: Affine | None) -> None:
        step = np.zeros(3)
        if motion is not None and (area := np.linalg.det(motion[:, :2])) > 0:
            centre = np.array(self.size[::-1]) / 2
            step[:] = math.log(area) / 2, *(motion @ (*centre, 1) - centre)
        times = self._motion[:, 0]
        kept = self._motion[(times > time - _KEPT_SECONDS) & (times < time)]
        self._motion = np.concatenate([kept, [(time, *(self._motion[-1:, 1:].sum(axis=0) + step))]])

    def _add_picture(self, view: View) -> None:
        is_due = not self._pictures or self.time - self._pictures[-1][0] >= _PICTURE_INTERVAL
        if is_due and isinstance(view.pixels, np.ndarray):
            scale = min(math.sqrt(_THUMBNAIL_PIXELS / math.prod(self.size)), 1)
            people = np.array([sighting.box for sighting in view.sightings.values()]).reshape(-1, 4)
            thumbnail = grey_thumbnail(view.pixels, scale)
            if self._pictures:
                self._notice_cut(self._pictures[-1][1].thumbnail, thumbnail)
            self._pictures.append((self.time, Picture(thumbnail, self.size, people)))
        while self._pictures and self._pictures[0][0] < self.time - _KEPT_SECONDS:
            self._pictures.popleft()

    def _notice_cut(self, before: Pixels, after: Pixels) -> None:
        first, second = (cv2.resize(picture, _CUT_SIZE, interpolation=cv2.INTER_AREA) for picture in (before, after))
        if min(first.std(), second.std()) > _BLANK:
            change = 1 - float(np.corrcoef(first.ravel(), second.ravel())[0, 1])
            if change > _LEAST_CUT + _CUT_FACTOR * self._usual_change:
                self.cut = self.time
            self._usual_change += (change - self._usual_change) / _CHANGES_AVERAGED


def boxes_of(tracklets: Sequence[Tracklet], times: Iterable[float]) -> Boxes:
    """(tracklets, times, 4), with NaN where a tracklet has no box."""
    moments = np.fromiter(times, float)
    return np.array([tracklet.boxes_at(moments) for tracklet in tracklets]).reshape(len(tracklets), len(moments), 4)


def common_time(visible: History, infrared: History, offset: float) -> float:
    """The latest moment that both cameras have reached, on the visible one's clock."""
    return min(visible.time, infrared.time + offset)
