"""How the two cameras' pictures and clocks relate: found by a search, and then followed through zoom and drift."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.types import Boxes, Size
from reid_fast.onboard.tracking.camera_motion import Affine
from reid_fast.onboard.tracking.observations import Floats
from reid_fast.onboard.tracking.two_cameras.history import History, Tracklet, common_time
from reid_fast.onboard.tracking.two_cameras.search import Hypothesis, search, search_pictures

# Seconds between searches: at first, and at most after many that brought nothing new.
_SEARCH_INTERVAL, _LONGEST_SEARCH_INTERVAL, _BACKOFF = 0.2, 1.0, 1.1
_FIELDS_OF_VIEW = (1, 0.67, 1.5, 0.45, 2.2, 0.3, 3.3, 0.2)  # the infrared picture's width over the visible one's
_ANY_SCALE_SECONDS = 1.0  # after a cut, in which a search tries them all. Otherwise it tries the next in turn
_SAME_OFFSET = 0.15  # seconds
_ENOUGH_SUPPORT = 0.5  # the share of the people in both fields of view who are joined
_UNSUPPORTED_SECONDS = 0.5  # for which both cameras may see people, and none the same, before the mapping is doubted

# Standard deviations of the filter's state, at the start and as it wanders in a second. Lengths are shares of the
# infrared picture's width, and `shape` is what a zoom and a shift leave out: roll, and pixels that are not square.
_FIRST = {"zoom": 0.01, "shift": 0.004, "shape": 0.01, "offset": 0.1}
_WANDER = {"zoom": 0.005, "shift": 0.002, "shape": 0.001, "offset": 0.01}
_LEAST_ZOOM_RATE = 0.03  # a second, below which optical flow shows only its own noise
_FAST_ZOOM_RATE = 0.1  # from which people's earlier places soon mislead a search
_ZOOM_ERROR = 0.3  # as a share of the zoom that optical flow shows
_CENTRE_ERROR, _PIXEL_ERROR = 0.06, 1.0  # of a box's centre: a share of its height, and pixels
_VELOCITY_SECONDS, _LEAST_SPEED = 0.4, 0.2  # heights a second, below which a box only jitters


class Alignment(NamedTuple):
    """How the infrared camera relates to the visible one."""

    matrix: Affine  # 2x3, from infrared pixels to visible ones
    time_offset: float | None  # add it to an infrared time for the visible one. None until people's motion shows it

    def to_visible(self, boxes: ArrayLike) -> Boxes:
        """Boxes in the infrared picture, as x1, y1, x2 and y2 in the visible one."""
        corners = np.asarray(boxes, np.float64)
        centres = _centre(corners) @ self.matrix[:, :2].T + self.matrix[:, 2]
        halves = (corners[..., 2:] - corners[..., :2]) / 2 * self.matrix.diagonal()
        return np.concatenate([centres - halves, centres + halves], axis=-1)


class Aligner:
    """Keeps the alignment of two cameras.

    Args:
        visible: That camera's history, which the caller keeps up to date.
        infrared: The other's.
        expected_offset: Where the search for the time offset is centred.

    Attributes:
        alignment: None while no mapping is trusted.
        offset: The best estimate of the time offset, known or not.
    """

    def __init__(self, visible: History, infrared: History, expected_offset: float) -> None:
        self._visible, self._infrared = visible, infrared
        self.alignment: Alignment | None = None
        self.offset = expected_offset
        self._is_offset_known = False
        self._filter: _Filter | None = None  # kept when it is no longer trusted, as it may be confirmed again
        self._time = self._supported = self._searched = -math.inf  # on the visible camera's clock
        self._search_interval = _SEARCH_INTERVAL
        self._fields_of_view = itertools.cycle(_FIELDS_OF_VIEW)
        self._cuts = visible.cut, infrared.cut  # the last that were dealt with
        self._has_changed = False  # whether the mapping may have, since a search last found it
        self._had_people = False  # to compare, at the last moment
        self._is_any_scale = True  # whether the next search has to try them all

    def follow_zoom(self) -> None:
        """Move on to the latest moment that both cameras have reached."""
        time = common_time(self._visible, self._infrared, self.offset)
        if self._filter and time > self._time:
            visible_zoom = self._visible.zoom_between(self._time, time)
            infrared_zoom = self._infrared.zoom_between(self._time - self.offset, time - self.offset)
            # Flying closer enlarges both pictures, and leaves the mapping as it is.
            is_zooming = abs(visible_zoom - infrared_zoom) > _LEAST_ZOOM_RATE * (time - self._time)
            if abs(visible_zoom - infrared_zoom) > _FAST_ZOOM_RATE * (time - self._time):
                self._mark_change(time)
            elif not is_zooming:
                visible_zoom = infrared_zoom = 0
            self._filter.predict(
                time - self._time, visible_zoom, infrared_zoom, self._visible.size, self._infrared.size
            )
            self._publish(self.alignment is not None)
        self._time = time

    def correct(self, pairs: Sequence[tuple[Tracklet, Tracklet]], support: float | None) -> None:
        """Learn from the people who are joined, and search again if they are too few.

        Args:
            pairs: Each person's visible and infrared tracklet.
            support: The share who are joined of the people whom both cameras should see, or None if there are none.
        """
        if self._filter and self.alignment:
            self._learn_from(pairs, self._filter)
            self._review_trust(support)

        has_people = self._has_people_to_compare()
        have_just_come = has_people and not self._had_people
        self._had_people = has_people
        is_current = self.alignment is not None and not self._has_changed
        is_working = is_current and (support or 0) >= _ENOUGH_SUPPORT
        is_settled = (is_working and self._is_offset_known) if has_people else is_current
        if is_settled or have_just_come:
            self._search_interval = _SEARCH_INTERVAL
        if not is_settled and self._visible.time - self._searched >= self._search_interval:
            self._search(is_working, has_people)

    def _learn_from(self, pairs: Sequence[tuple[Tracklet, Tracklet]], kalman: "_Filter") -> None:
        times = self._time - np.array([0, _VELOCITY_SECONDS])  # now, and a moment ago
        for visible, infrared in pairs:
            in_visible = self._visible.without_cut_sides(visible.boxes_at(times))
            in_infrared = self._infrared.without_cut_sides(infrared.boxes_at(times - self.offset))
            kalman.correct(in_visible, in_infrared[0], self._is_offset_known)
        self.offset = kalman.offset

    def _review_trust(self, support: float | None) -> None:
        """The mapping is trusted until a cut, or until it has joined nobody for a while though it should have."""
        joins_nobody = support == 0  # None means that there is nobody to join
        if self._has_passed_a_cut():  # someone near the centre of a zoom fits the old mapping too
            self._supported = -math.inf
        elif joins_nobody:
            self._mark_change(self._supported)
        else:
            self._supported = self._time
        self._publish(self._time - self._supported < _UNSUPPORTED_SECONDS)

    def _has_passed_a_cut(self) -> bool:
        """It is true once for each cut, as soon as the boxes that are compared are from after it."""
        cuts = self._visible.cut, self._infrared.cut
        time = max(cuts[0], cuts[1] + self.offset)
        if cuts == self._cuts or self._time < time:
            return False
        self._cuts, self._is_any_scale = cuts, True
        self._mark_change(time)
        return True

    def _mark_change(self, time: float) -> None:
        time = max(time, self._visible.changed)
        self._visible.changed, self._infrared.changed = time, time - self.offset
        self._has_changed, self._search_interval = True, _SEARCH_INTERVAL

    def _has_people_to_compare(self) -> bool:
        cameras = self._visible, self._infrared
        has_people = [bool(camera.tracklets_since(camera.time - _SEARCH_INTERVAL)) for camera in cameras]
        # Until the offset is known, the same person may be in the other camera's past.
        return all(has_people) if self._is_offset_known else any(has_people) and all(c.latest for c in cameras)

    def _search(self, is_working: bool, has_people: bool) -> None:
        """A mapping that `is_working` has been refined on people, and gives way only to news of the offset."""
        self._searched = self._visible.time
        self._search_interval = min(self._search_interval * _BACKOFF, _LONGEST_SEARCH_INTERVAL)
        earlier = self._filter.hypothesis() if self._filter else None
        fields = _FIELDS_OF_VIEW if self._is_any_scale and has_people else [next(self._fields_of_view)]
        scales = [field * self._visible.size[1] / self._infrared.size[1] for field in fields]
        scales = [earlier.scale, *scales] if earlier else scales
        if has_people:
            found = search(self._visible, self._infrared, self.offset, self._is_offset_known, earlier, scales)
            self._is_any_scale &= self._time - self._visible.changed < _ANY_SCALE_SECONDS
        else:  # there is no hurry, and the first people to come get a search of every scale
            found = search_pictures(self._visible, self._infrared, self.offset, self._is_offset_known, scales)
        if found is None:
            return
        if is_working and not found.is_offset_known and abs(found.hypothesis.offset - self.offset) < _SAME_OFFSET:
            return
        self._cuts, self._has_changed, self._is_any_scale = (self._visible.cut, self._infrared.cut), False, False
        self._filter = _Filter(found.hypothesis, self._visible.size, self._infrared.size)
        self.offset, self._is_offset_known = found.hypothesis.offset, found.is_offset_known
        self._time = self._supported = common_time(self._visible, self._infrared, self.offset)
        self._publish(True)

    def _publish(self, is_trusted: bool) -> None:
        offset = self.offset if self._is_offset_known else None
        self.alignment = Alignment(self._filter.matrix(), offset) if self._filter and is_trusted else None


class _Filter:
    """A Kalman filter of an affine mapping and the time offset.

    The mapping's six values take a place in the infrared picture to one in the visible picture. Both are measured from
    the picture's centre in picture widths, so that a change of resolution changes nothing.
    """

    def __init__(self, found: Hypothesis, visible_size: Size, infrared_size: Size) -> None:
        self._sizes = visible_size, infrared_size
        in_pixels = np.array([[found.scale, 0, found.shift[0]], [0, found.scale, found.shift[1]], [0, 0, 1]])
        mapping = _from_pixels(visible_size) @ in_pixels @ np.linalg.inv(_from_pixels(infrared_size))
        self._state = np.append(mapping[:2], found.offset)
        self._covariance = self._spread(**_FIRST)

    @property
    def offset(self) -> float:
        return float(self._state[6])

    def matrix(self) -> Affine:
        mapping = np.vstack([self._state[:6].reshape(2, 3), (0, 0, 1)])
        return np.asarray(np.linalg.inv(_from_pixels(self._sizes[0])) @ mapping @ _from_pixels(self._sizes[1]))[:2]

    def hypothesis(self) -> Hypothesis:
        """The closest mapping that only scales and shifts."""
        matrix, centre = self.matrix(), np.array(self._sizes[1][::-1]) / 2
        scale = float(matrix.diagonal().mean())
        return Hypothesis(self.offset, scale, matrix @ (*centre, 1) - scale * centre)

    def predict(
        self, seconds: float, visible_zoom: float, infrared_zoom: float, visible_size: Size, infrared_size: Size
    ) -> None:
        """The zooms are logarithms, and each is about its picture's centre."""
        # Optical flow reports a change of resolution as a zoom.
        visible_zoom -= math.log(visible_size[1] / self._sizes[0][1])
        infrared_zoom -= math.log(infrared_size[1] / self._sizes[1][1])
        self._sizes = visible_size, infrared_size
        self._state[:6] *= math.exp(visible_zoom)
        self._state[[0, 1, 3, 4]] /= math.exp(infrared_zoom)
        error = _ZOOM_ERROR * abs(visible_zoom - infrared_zoom)
        self._covariance += seconds * self._spread(**_WANDER) + self._spread(error, error / 4, 0, 0)

    def correct(self, visible: Boxes, infrared: Floats, refines_offset: bool) -> None:
        """Take in one person's two boxes. `visible` has a second row, from a moment before."""
        if np.isnan(visible[0]).any() or np.isnan(infrared).any():
            return
        width, height = self._sizes[0][1], visible[0, 3] - visible[0, 1]
        seen, before = (_from_pixels(self._sizes[0]) @ (*_centre(box), 1) for box in visible)
        velocity = np.nan_to_num(seen - before)[:2] / _VELOCITY_SECONDS
        is_moving = np.hypot(*velocity) * width > _LEAST_SPEED * height

        # With too low an offset, the infrared box is from too late a moment, and lies ahead of the visible one.
        jacobian = np.zeros((2, 7))
        jacobian[0, :3] = jacobian[1, 3:6] = _from_pixels(self._sizes[1]) @ (*_centre(infrared), 1)
        jacobian[:, 6] = -velocity * (is_moving and refines_offset)
        residual = seen[:2] - jacobian[:, :6] @ self._state[:6]
        error = (_CENTRE_ERROR * height + _PIXEL_ERROR) / width
        variance = error**2 + residual @ residual / 2  # so that outliers count less
        innovation = jacobian @ self._covariance @ jacobian.T + variance * np.eye(2)
        gain = self._covariance @ jacobian.T @ np.linalg.inv(innovation)
        self._state += gain @ residual
        self._covariance -= gain @ innovation @ gain.T

    def _spread(self, zoom: float, shift: float, shape: float, offset: float) -> Floats:
        """The covariance of the state that follows from these independent standard deviations."""
        field = self._state[0]  # the infrared picture's width, in visible widths
        along_zoom = zoom * self._state * (1, 1, 0, 1, 1, 0, 0)
        others = np.append(field * np.array([shape, shape, shift] * 2), offset)
        return np.outer(along_zoom, along_zoom) + np.diag(others**2)


def _from_pixels(size: Size) -> Floats:
    """The 3x3 map from a picture's pixels to widths from its centre."""
    height, width = size
    return np.array([[1 / width, 0, -0.5], [0, 1 / width, -height / width / 2], [0, 0, 1]])


def _centre(box: Floats) -> Floats:
    return (box[..., :2] + box[..., 2:]) / 2
