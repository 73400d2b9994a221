"""How well hypotheses about two cameras explain where their people were.

Each visible tracklet is compared with each infrared one, at each time offset. Evidence is the logarithm of a likelihood
ratio, against the two cameras showing different people.
"""

from typing import NamedTuple

import numpy as np

from reid_fast.onboard.tracking.observations import Floats, Indices, Mask
from reid_fast.onboard.tracking.settings import MAX_OFFSET
from reid_fast.onboard.tracking.two_cameras.history import History, Tracklet, boxes_of

_TICK = 1 / 15  # seconds between the offsets that are tried
_WINDOW = np.arange(0, 44, 2)  # the ticks, counted back, at which two tracklets are compared
_MAX_TRACKLETS, _RECENT = 16, 4.0  # of each camera, those seen most in about these last seconds
_MAX_SEEDS = 400  # hypotheses that single pairs suggest

# A box is compared by three coordinates: the x of its centre, its top and its bottom.
_ERROR, _JITTER = 0.07, 0.03  # by which two detectors' differ, in all and from frame to frame, as shares of the height
_PIXEL_ERROR = 1.5
_SEED_SCALE_ERROR = 0.06  # of the scale that one person's two heights give
_SAME_PLACE = 5.0  # the evidence from a pair that coincides
_FULL_SECONDS = 0.6  # for which it has to do so to count in full
_PATH_SECONDS = 2.0  # over which moving alike counts once
_CHANCE_PATH = 0.3  # the evidence from moving alike that the jitter of two people at rest can give
_LEFT_OUT = -2.0  # for one person in each camera whom the other should see, and who have no partner
_OTHER_PLACE = 0.2  # the share of their height by which a hypothesis has to move someone to be a rival

_PairIndex = Indices | tuple[Indices, Indices, Indices]  # offsets with all their pairs, or single pairs


class Hypotheses(NamedTuple):
    """H of them, as arrays."""

    lags: Indices  # the places of their offsets in `TrackletPairs.offsets`
    scales: Floats
    shifts: Floats  # (H, 3), for each coordinate


class TrackletPairs:
    """Keeps the means, variances and covariances of each pair's coordinates, from which any mapping's errors follow.

    Arrays are (offsets, visible tracklets, infrared tracklets), and most have the three coordinates as a last axis.

    Attributes:
        offsets: Those, in seconds, at which both cameras have people to compare.
        seconds: For which each pair was seen together.
    """

    def __init__(self, visible: History, infrared: History, expected_offset: float) -> None:
        self._sizes = visible.size, infrared.size
        reach = round(MAX_OFFSET / _TICK)
        ticks_ahead = round((visible.time - infrared.time - expected_offset) / _TICK) + np.arange(-reach, reach + 1)
        first, heights = _coordinates(visible, np.maximum(ticks_ahead, 0))
        second, _ = _coordinates(infrared, np.maximum(-ticks_ahead, 0))
        has_people = np.isfinite(first).any(axis=(1, 2, 3)) & np.isfinite(second).any(axis=(1, 2, 3))
        self.offsets = visible.time - infrared.time - ticks_ahead[has_people] * _TICK
        first, second, self._heights = first[has_people], second[has_people], heights[has_people, :, None, None]

        def summed(left: Floats, right: Floats) -> Floats:
            """Over the window, for each pair."""
            return np.moveaxis(left @ right.swapaxes(2, 3), 1, 3)

        in_first, in_second = np.isfinite(first).astype(float), np.isfinite(second).astype(float)
        first, second = np.nan_to_num(first), np.nan_to_num(second)
        counts = summed(in_first, in_second)
        self._known = counts > 0
        is_placed = self._known[..., 0] & self._known[..., 1:].any(axis=-1)
        self.seconds = counts[..., 0] * is_placed * _TICK * (_WINDOW[1] - _WINDOW[0])
        counts = np.maximum(counts, 1)
        self._visible, self._infrared = summed(first, in_second) / counts, summed(in_first, second) / counts
        self._visible_variance = summed(first**2, in_second) / counts - self._visible**2
        self._infrared_variance = summed(in_first, second**2) / counts - self._infrared**2
        self._covariance = summed(first, second) / counts - self._visible * self._infrared
        present = in_first[:, 0].transpose(1, 0, 2).reshape(first.shape[2], -1) if len(first) else np.zeros((0, 0))
        self._seen_together = present @ present.T > 0  # (visible, visible): surely two people

    def seeds(self, priors: Floats) -> Hypotheses:
        """The hypotheses under which one pair coincides, for the pairs that then agree best."""
        lags, first, second = pair = np.nonzero(self.seconds)
        visible, infrared, known = self._visible[pair], self._infrared[pair], self._known[pair]
        is_whole = known.all(axis=1)
        heights = [np.where(is_whole, box[:, 2] - box[:, 1], 1) for box in (visible, infrared)]
        scales = np.where(is_whole, heights[0] / heights[1], self._sizes[0][1] / self._sizes[1][1])
        shifts = _shifts_from((visible - scales[:, None] * infrared) * known, known.astype(float))
        evidence = self._evidence((lags, first, second), scales[:, None], shifts) + priors[lags]
        # Each offset gets its best before any gets a second, as a rival that is never tried cannot object.
        order = np.lexsort((-evidence, lags))
        rank = np.arange(len(order)) - lags[order].searchsorted(lags[order])
        kept = order[np.argsort(rank - evidence[order], kind="stable")[:_MAX_SEEDS]]
        return Hypotheses(lags[kept], scales[kept], shifts[kept])

    def refined(self, seeds: Hypotheses) -> Hypotheses:
        """Each fitted, by least squares, to the pairs that it brings close."""
        lags, scales, shifts = seeds
        visible, infrared, known = self._visible[lags], self._infrared[lags], self._known[lags]
        error = _ERROR * self._heights[lags] + _PIXEL_ERROR
        seed_error = _SEED_SCALE_ERROR * self._sizes[0][1] / 4  # in pixels, a quarter of the picture from its person
        for slack in (seed_error, 0):
            evidence = self._evidence(lags, _by_pair(scales), shifts[:, None, None], slack)
            weights = (_is_best(evidence) * evidence)[..., None] * known / error**2 + 1e-12
            visible_mean = _shifts_from((weights * visible).sum(axis=(1, 2)), weights.sum(axis=(1, 2)))
            infrared_mean = _shifts_from((weights * infrared).sum(axis=(1, 2)), weights.sum(axis=(1, 2)))
            apart = infrared - infrared_mean[:, None, None]
            covariance = (weights * apart * (visible - visible_mean[:, None, None])).sum(axis=(1, 2, 3))
            variance = (weights * apart**2).sum(axis=(1, 2, 3))
            scales = np.where(covariance > 1, covariance / (variance + 1e-12), scales)
            shifts = visible_mean - scales[:, None] * infrared_mean
        return Hypotheses(lags, scales, shifts)

    def total(self, hypotheses: Hypotheses) -> Floats:
        """The evidence for each, from everyone."""
        lags, scales, shifts = hypotheses
        evidence = self._evidence(lags, _by_pair(scales), shifts[:, None, None])
        joined = _is_best(evidence)
        weights = np.minimum(self.seconds[lags] / _FULL_SECONDS, 1)
        in_visible = _by_pair(scales) * self._infrared[lags] + shifts[:, None, None]
        in_infrared = (self._visible[lags] - shifts[:, None, None]) / _by_pair(scales)
        visible_alone = (weights * _is_inside(in_infrared, self._sizes[1])).max(axis=2) * ~joined.any(axis=2)
        infrared_alone = (weights * _is_inside(in_visible, self._sizes[0])).max(axis=1) * ~joined.any(axis=1)
        # One camera may miss any number of people, in smoke or darkness. It tells when both have some left over.
        left_out = np.minimum(visible_alone.sum(axis=1), infrared_alone.sum(axis=1))
        return np.asarray((joined * evidence).sum(axis=(1, 2)) + _LEFT_OUT * left_out)

    def joins_others(self, hypotheses: Hypotheses, best: int) -> Mask:
        """Which would put half of the people whom the `best` joins somewhere else, or join them with others."""
        lags, scales, shifts = hypotheses
        joined = _is_best(self._evidence(lags, _by_pair(scales), shifts[:, None, None]))
        first, second = np.nonzero(joined[best])
        pair = lags[best], first, second
        places = scales[:, None, None] * self._infrared[pair] + shifts[:, None]
        errors = (np.abs(places - places[best]) * self._known[pair]).max(axis=2)
        is_elsewhere = errors > _OTHER_PLACE * self._heights[lags[best], first, 0, 0] + 2 * _PIXEL_ERROR
        someone_else = self._seen_together[:, first] & (np.arange(joined.shape[1])[:, None] != first)
        has_other_partner = (joined[:, :, second] & someone_else).any(axis=1)
        differing_people = (is_elsewhere | has_other_partner).sum(axis=1)
        return np.asarray(differing_people >= len(first) / 2)

    def misfits(self, hypotheses: Hypotheses, best: int) -> Floats:
        """How much less evidence each has from the places of the people whom the `best` joins, and who move."""
        lags, scales, shifts = hypotheses
        evidence = self._evidence(lags[[best]], _by_pair(scales[[best]]), shifts[[best], None, None])
        _, first, second = np.nonzero(_is_best(evidence))
        same_place, same_path = self._cues((lags[:, None], first, second), scales[:, None, None], shifts[:, None])
        is_moving = np.clip(same_path[best] - _CHANCE_PATH, 0, 1)
        return np.asarray((same_place[best] - np.maximum(same_place, 0)) @ is_moving)

    def _evidence(self, pairs: _PairIndex, scale: Floats, shift: Floats, slack: float = 0) -> Floats:
        """That these pairs are one person each. `slack` widens the error, in pixels."""
        same_place, same_path = self._cues(pairs, scale, shift, slack)
        return same_place + self.seconds[pairs] / _PATH_SECONDS * same_path

    def _cues(self, pairs: _PairIndex, scale: Floats, shift: Floats, slack: float = 0) -> tuple[Floats, Floats]:
        """The evidence from the pairs being in one place, and from their moving alike, wherever they are."""
        heights = np.broadcast_to(self._heights, (*self.seconds.shape, 1))[pairs]
        # The variance of the gap between the two if they moved independently, and as they do move.
        unrelated = np.maximum(self._visible_variance[pairs] + scale**2 * self._infrared_variance[pairs], 0)
        scatter = np.maximum(unrelated - 2 * scale * self._covariance[pairs], 0)
        squared_error = (self._visible[pairs] - scale * self._infrared[pairs] - shift) ** 2 + scatter
        deviations = squared_error * self._known[pairs] / (_ERROR * heights + _PIXEL_ERROR + slack) ** 2
        same_place = np.minimum(self.seconds[pairs] / _FULL_SECONDS, 1) * (_SAME_PLACE - deviations.sum(axis=-1) / 2)
        jitter = (_JITTER * heights + _PIXEL_ERROR) ** 2
        return same_place, np.log((unrelated + jitter) / (scatter + jitter)).sum(axis=-1) / 2


def _coordinates(history: History, ticks_back: Indices) -> tuple[Floats, Floats]:
    """(offsets, 3, tracklets, window) with NaN where unknown, and each tracklet's height, (offsets, tracklets)."""

    def presence(tracklet: Tracklet) -> float:
        return float(np.diff(np.exp((tracklet.times[[0, -1]] - history.time) / _RECENT))[0])

    tracklets = sorted(history.tracklets_since(history.changed), key=presence, reverse=True)[:_MAX_TRACKLETS]
    ticks, places = np.unique(ticks_back[:, None] + _WINDOW, return_inverse=True)
    boxes = boxes_of(tracklets, history.time - ticks * _TICK)
    boxes[:, history.time - ticks * _TICK < history.changed] = np.nan
    left, top, right, bottom = np.moveaxis(history.without_cut_sides(boxes), 2, 0)
    windows = places.reshape(len(ticks_back), -1)
    heights = (boxes[..., 3] - boxes[..., 1])[:, windows]
    mean_heights = np.nansum(heights, axis=2) / np.maximum(np.isfinite(heights).sum(axis=2), 1)
    return np.stack([(left + right) / 2, top, bottom])[:, :, windows].transpose(2, 0, 1, 3), mean_heights.T


def _shifts_from(sums: Floats, weights: Floats) -> Floats:
    """(H, 3) weighted means, of which top and bottom share one."""
    x, y = sums[:, 0] / weights[:, 0], sums[:, 1:].sum(axis=1) / weights[:, 1:].sum(axis=1)
    return np.column_stack([x, y, y])


def _by_pair(values: Floats) -> Floats:
    return values[:, None, None, None]


def _is_best(evidence: Floats) -> Mask:
    """The pairs with evidence in their favour, in which neither has a better partner."""
    best_of_both = np.maximum(evidence.max(axis=1, keepdims=True), evidence.max(axis=2, keepdims=True))
    return np.asarray((evidence > 0) & (evidence == best_of_both))


def _is_inside(coordinates: Floats, size: tuple[int, int]) -> Mask:
    x, top, bottom = np.moveaxis(coordinates, -1, 0)
    return np.asarray((x > 0) & (x < size[1]) & (top + bottom > 0) & (top + bottom < 2 * size[0]))
