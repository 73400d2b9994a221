"""Which visible and which infrared track are one person. Only their places decide that, and never their looks."""

import itertools
from typing import NamedTuple

import numpy as np

from reid_fast.core.geometry import ious
from reid_fast.core.types import MODALITIES, Boxes, Modality
from reid_fast.onboard.tracking.observations import Floats
from reid_fast.onboard.tracking.two_cameras.alignment import Alignment
from reid_fast.onboard.tracking.two_cameras.history import History, Tracklet, boxes_of, common_time

_MOMENTS = np.linspace(0, 0.5, 6)  # seconds back, at which two tracklets' boxes are compared
_MOMENTS_TO_JOIN = 3
_PADDING = 2  # pixels around each box, which give the smallest people some slack
# The mean intersection over union of two tracklets' boxes.
_JOIN, _PART = 0.5, 0.2
_MARGIN = 0.2  # over any other partner of either
_IN_BOTH_FIELDS = 0.5  # the share of a box that has to lie where both cameras look


class CameraTrack(NamedTuple):
    """A track of one camera's own tracker."""

    modality: Modality
    id: int


class Comparison(NamedTuple):
    """What the places of the two cameras' people show at one moment. Each pair has its visible tracklet first."""

    certain: list[tuple[Tracklet, Tracklet]]  # they coincide, and neither has another partner that comes close
    apart: set[tuple[int, int]]  # the track ids of the pairs that cannot be one person
    support: float | None  # the share with a partner, in the camera that sees fewer people where both look


def compare(visible: History, infrared: History, alignment: Alignment, offset: float) -> Comparison:
    """Compare everyone whom the cameras saw in the half second before the latest moment that both have reached."""
    times = common_time(visible, infrared, offset) - _MOMENTS
    first, second = visible.tracklets_since(times[-1]), infrared.tracklets_since(times[-1] - offset)
    if not first or not second:
        return Comparison([], set(), None)
    infrared_field = alignment.to_visible([0, 0, *infrared.size[::-1]])
    both_fields = _clipped(np.array([0.0, 0, *visible.size[::-1]]), infrared_field)
    whole = boxes_of(first, times), alignment.to_visible(boxes_of(second, times - offset))
    first_boxes, second_boxes = (_clipped(boxes, both_fields) for boxes in whole)
    padding = _PADDING * np.array([-1, -1, 1, 1])
    by_moment = np.array([ious(first_boxes[:, k] + padding, second_boxes[:, k] + padding) for k in range(len(times))])
    moments = np.isfinite(by_moment).sum(axis=0)
    overlaps = np.nansum(by_moment, axis=0) / np.maximum(moments, 1)

    is_compared, rivals = moments >= _MOMENTS_TO_JOIN, _best_other(overlaps)
    is_certain = is_compared & (overlaps >= _JOIN) & (overlaps - rivals >= _MARGIN) & (by_moment[0] >= _JOIN)
    is_outdone = (rivals >= _JOIN) & (rivals - overlaps >= _MARGIN)
    is_apart = (moments > 0) & ((overlaps < _PART) | (is_compared & is_outdone))
    is_together = (moments > 0) & ~is_apart

    should_be_seen = min(_count_inside(whole[0], first_boxes), _count_inside(whole[1], second_boxes))
    partnered = min(np.count_nonzero(is_together.any(axis=axis)) for axis in (0, 1))
    return Comparison(
        [(first[a], second[b]) for a, b in np.argwhere(is_certain)],
        {(first[a].track, second[b].track) for a, b in np.argwhere(is_apart)},
        min(partnered / should_be_seen, 1) if should_be_seen else None,
    )


def _clipped(boxes: Boxes, field: Floats) -> Boxes:
    return np.clip(boxes, np.tile(field[:2], 2), np.tile(field[2:], 2))


def _count_inside(whole: Boxes, clipped: Boxes) -> int:
    """How many tracklets lay mostly where both cameras look, for long enough to be joined."""
    whole_area, inside = (np.prod(boxes[..., 2:] - boxes[..., :2], axis=-1) for boxes in (whole, clipped))
    return int(np.count_nonzero((inside > _IN_BOTH_FIELDS * whole_area).sum(axis=1) >= _MOMENTS_TO_JOIN))


def _best_other(overlaps: Floats) -> Floats:
    """For each pair, the highest overlap that either has with someone else."""

    def in_row(values: Floats) -> Floats:
        second, best = np.sort(np.pad(values, ((0, 0), (1, 0))), axis=1)[:, -2:].T
        return np.where(values == best[:, None], second[:, None], best[:, None])

    return np.maximum(in_row(overlaps), in_row(overlaps.T).T)


class People:
    """Gives each person one id, which is shared by at most one track of each camera.

    Two tracks go on sharing it while either is out of sight.

    Args:
        memory: The seconds for which a camera's tracker remembers a track.
    """

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._new_ids = itertools.count(1)
        self._ids: dict[CameraTrack, int] = {}
        self._seen: dict[Modality, dict[int, float]] = {modality: {} for modality in MODALITIES}
        self._partners: dict[CameraTrack, CameraTrack] = {}  # both ways

    def id_of(self, track: CameraTrack) -> int:
        return self._ids[track]

    def partner_of(self, track: CameraTrack) -> CameraTrack | None:
        return self._partners.get(track)

    def see(self, modality: Modality, tracks: list[int], time: float) -> None:
        """Take in the tracks of one frame, and forget those of its camera that cannot return."""
        seen = self._seen[modality]
        for track in tracks:
            seen[track] = time
            if CameraTrack(modality, track) not in self._ids:
                self._ids[CameraTrack(modality, track)] = next(self._new_ids)
        for track in [track for track, last in seen.items() if time - last > self._memory]:
            forgotten = CameraTrack(modality, track)
            if partner := self._partners.pop(forgotten, None):
                del self._partners[partner]
            del seen[track], self._ids[forgotten]

    def join(self, first: CameraTrack, second: CameraTrack) -> dict[int, int]:
        """The two take the older of their ids, and an earlier partner of either a new one. Gives the id's change."""
        if self._partners.get(first) == second or first not in self._ids or second not in self._ids:
            return {}
        self.part(first)
        self.part(second)
        self._partners.update({first: second, second: first})
        older, younger = sorted([self._ids[first], self._ids[second]])
        self._ids[first] = self._ids[second] = older
        return {younger: older}

    def part(self, keeper: CameraTrack) -> None:
        """The `keeper` keeps the id, and its partner gets a new one."""
        if partner := self._partners.pop(keeper, None):
            del self._partners[partner]
            self._ids[partner] = next(self._new_ids)
