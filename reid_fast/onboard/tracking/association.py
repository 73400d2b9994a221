"""Which box continues which track. It works on arrays alone, and sees neither frames nor a model.

Every cue is evidence in one unit, the logarithm of a likelihood ratio, so cues add up. One optimal assignment then
takes the pairs with the most evidence in all. A pair whose evidence is below zero is never taken.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from reid_fast.core.geometry import areas_of, intersections, ious
from reid_fast.core.types import Boxes, Vectors
from reid_fast.onboard.tracking import lifecycle
from reid_fast.onboard.tracking.appearance import Appearance
from reid_fast.onboard.tracking.camera_motion import Affine
from reid_fast.onboard.tracking.lifecycle import State
from reid_fast.onboard.tracking.motion import Measurements, Motion, measure
from reid_fast.onboard.tracking.observations import Floats, Indices, Mask, Observations
from reid_fast.onboard.tracking.returns import return_evidence
from reid_fast.onboard.tracking.settings import TrackerSettings

# Evidence for a box continuing a track, beside motion and appearance.
_PRIOR = 1.0
_WEAK_BOX = -10.5  # for a box of no strength
_DUPLICATE_BOX = -2.5  # for a box that coincides with a better one
_WEAK_TRACK = -2.2  # for a track whose boxes had no strength
_TENTATIVE_TRACK = -6.0
_MISSED_TRACK, _MISSED_TIME = -1.0, 0.2  # the odds fall with this power of the time missed, beyond these seconds
_MOST_APPEARANCE = 6.0  # a crop may show whoever or whatever stands in front, so no likeness is proof
_WEAK_BOX_GATE = 0.0  # the evidence from motion without which a weak box is not even embedded
_CONTRADICTED = -2.0  # appearance below this suggests that the track has passed to someone else

# A lost track is hidden while this share of its box is covered, and its place is known to this share of its size.
_HIDDEN_SHARE, _HIDDEN_UNCERTAINTY = 0.5, 0.5

# A box that starts a track may be a second or a misshapen box of someone who was seen within these seconds.
_RECENT = 1.0
_MISSHAPEN_WEAKNESS = 0.1  # a box this far below full strength may be misshapen

_RETURNS_INTERVAL = 0.09  # seconds: a track that has an id changes too little to be compared in every frame
_STRENGTH_SPAN = 0.5  # seconds
_CERTAIN_MOTION = 3.0  # the evidence from motion that leaves no doubt


class Links(NamedTuple):
    """The tracks to report in one frame, in the order of their boxes."""

    ids: NDArray[np.int64]
    rows: Indices  # of the boxes
    estimates: Boxes  # where motion and the box together put each person
    continuous: Mask  # False where the track is new, was lost, or may have passed to another person
    merged: dict[int, int]  # for each id that turned out to be someone who has returned, theirs


class Association:
    """The tracks of one video. For each frame call `advance`, and then `match` if the detector ran on it.

    Args:
        settings: The tracker's.
        figures: The descriptors of `drawn_figures`.
    """

    def __init__(self, settings: TrackerSettings, figures: Vectors) -> None:
        self._settings = settings
        self._ids = itertools.count(1)
        # These three hold the same tracks, in the same order.
        self._tracks = np.zeros(0, lifecycle.TRACK)
        self._motion = Motion(settings.motion_noise)
        self._appearance = Appearance(figures)
        self._time = self._boxes_time = -np.inf  # of the last frame, and of the last that had boxes
        self._returns_time = -np.inf  # of the last search for returns

    def forget_appearance(self, figures: Vectors) -> None:
        """Learn appearance afresh, as for another modality, in which the model gives these `figures`."""
        self._appearance = Appearance(figures, len(self._tracks))

    def advance(self, time: float, camera_motion: Affine | None) -> None:
        """Move on to the frame at `time`, in seconds."""
        self._drop(lifecycle.has_expired(self._tracks, time, self._boxes_time, self._settings))
        if len(self._tracks):
            if camera_motion is not None:
                self._motion.follow_camera(camera_motion)
            self._motion.predict(time - self._time)
        self._time = time

    def predictions(self) -> tuple[NDArray[np.int64], Boxes]:
        """The ids and expected boxes of the tracks that had a box when the detector last ran."""
        carried = lifecycle.is_carried(self._tracks, self._time, self._settings)
        tracks = np.flatnonzero(carried & (self._tracks["state"] == State.TRACKED))
        return self._tracks["id"][tracks], self._motion.boxes(tracks)

    def hidden(self) -> tuple[NDArray[np.int64], Boxes]:
        """The ids and expected boxes of the lost tracks that are behind someone else, while their place is sure."""
        in_view = np.flatnonzero(self._tracks["state"] == State.TRACKED)
        lost = np.flatnonzero(lifecycle.may_be_hidden(self._tracks, self._time, self._settings))
        lost = lost[self._motion.uncertainty(lost) < _HIDDEN_UNCERTAINTY]
        boxes = self._motion.boxes(lost)
        covered = intersections(boxes, self._motion.boxes(in_view)) > _HIDDEN_SHARE * areas_of(boxes)[:, None]
        # A track that began only after this one was lost may have taken its place, and is no proof of a second person.
        seen_together = self._tracks["first_seen"][in_view] <= self._tracks["last_seen"][lost, None]
        behind = (covered & seen_together).any(axis=1)
        return self._tracks["id"][lost[behind]], boxes[behind]

    def match(self, observations: Observations, embed: Callable[[Indices], Vectors]) -> Links:
        """Continue, start and re-identify tracks with this frame's boxes.

        Args:
            observations: The boxes.
            embed: Gives the descriptors of the boxes in these rows. No row is asked for twice.
        """
        if not len(observations.boxes):
            self._mark_lost(np.empty(0, np.intp))
            return Links(np.empty(0, np.int64), np.empty(0, np.intp), np.empty((0, 4)), np.empty(0, bool), {})
        interval = self._time - self._boxes_time
        measurements = measure(observations)
        candidates = np.flatnonzero(lifecycle.is_carried(self._tracks, self._time, self._settings))
        motion = self._motion.evidence(candidates, measurements)
        self._appearance.centre_on(lifecycle.has_id(self._tracks))
        pairs, vectors, appearance = self._assign(candidates, motion, observations, embed)
        tracks, rows = candidates[pairs[0]], pairs[1]
        continuous = np.zeros(len(observations.boxes), bool)
        continuous[rows] = lifecycle.is_unbroken(self._tracks[tracks], self._time) & (appearance[pairs] > _CONTRADICTED)
        clear = observations.clear[rows] & (self._appearance.weights[tracks] > 1)
        deviations = self._appearance.deviations(tracks[clear], vectors[rows[clear]])

        self._continue(tracks, rows, observations, measurements, vectors)
        self._mark_lost(tracks)
        settled = self._time - self._tracks["first_seen"][tracks] > lifecycle.BRIEF_GAP
        self._motion.learn_speed(tracks[settled], interval)

        unclaimed = observations.strong.copy()
        unclaimed[rows] = False
        new_rows = np.flatnonzero(unclaimed)
        tracks = np.concatenate([tracks, self._start(new_rows, observations, measurements, vectors)])
        rows = np.concatenate([rows, new_rows])
        order = np.argsort(rows)
        tracks, rows = tracks[order], rows[order]
        self._tracks["near_border"][tracks] = observations.near_border[rows]

        overlaps, next_time = self._overlaps(tracks, rows, observations), self._time + interval
        may_return = lifecycle.may_be_a_return(self._tracks[tracks], overlaps, next_time, self._settings)
        returned, earlier = self._find_returns(tracks, np.flatnonzero(may_return), measurements.take(rows))
        continuous[rows[returned]] = False
        merged = self._merge(tracks[returned], earlier)
        confirmed = lifecycle.is_confirmed(self._tracks[tracks], overlaps, next_time, self._settings)
        self._give_ids(tracks[confirmed & observations.strong[rows]])
        ids = self._tracks["id"][tracks]
        estimates = self._motion.boxes(tracks)

        self._drop(np.bincount(earlier, minlength=len(self._tracks)) > 0)
        self._appearance.learn_variation(deviations)
        self._boxes_time = self._time
        reported = ids > 0
        return Links(ids[reported], rows[reported], estimates[reported], continuous[rows[reported]], merged)

    def _assign(
        self, candidates: Indices, motion: Floats, observations: Observations, embed: Callable[[Indices], Vectors]
    ) -> tuple[tuple[Indices, Indices], Vectors, Floats]:
        """The best pairs of candidates and boxes, the boxes' whitened vectors, and the evidence from appearance.

        Embedding is the costly step, and most weak boxes lose to a better box whatever they look like. So a weak box is
        taken to look just like every track until that would win it one, and is embedded only then. The pairs are those
        that embedding every box would give.
        """
        allowed = observations.strong | (motion >= _WEAK_BOX_GATE)
        without_looks = _prior_evidence(self._tracks[candidates], observations, self._boxes_time) + motion
        gaps = self._time - self._tracks["last_seen"][candidates]
        vectors = np.zeros((len(observations.boxes), self._appearance.whiten.dimension), np.float32)
        is_embedded = np.zeros(len(vectors), bool)
        appearance = np.zeros(motion.shape)

        def best_pairs() -> tuple[Indices, Indices]:
            looks = np.where(is_embedded, np.minimum(appearance, _MOST_APPEARANCE), _MOST_APPEARANCE)
            return _best_pairs(allowed * (without_looks + self._settings.appearance_weight * looks))

        pairs = best_pairs()
        wanted = np.union1d(np.flatnonzero(observations.strong), pairs[1])
        while len(wanted):
            vectors[wanted] = self._appearance.whiten(embed(wanted))
            similarities = self._appearance.similarities(candidates, vectors)
            if not is_embedded.any():  # the first round has every clear box
                self._appearance.learn_similarity(similarities[self._certain_pairs(candidates, motion, observations)])
            is_embedded[wanted] = True
            appearance = self._appearance.evidence(candidates, similarities, observations, gaps)
            pairs = best_pairs()
            wanted = pairs[1][~is_embedded[pairs[1]]]
        return pairs, vectors, appearance

    def _certain_pairs(
        self, candidates: Indices, motion: Floats, observations: Observations
    ) -> tuple[Indices, Indices]:
        """The candidates and clear boxes that motion alone pairs beyond doubt, from which appearance is learnt.

        Pairs that appearance had helped to choose would make a model that cannot tell people apart seem reliable.
        """
        just_seen = self._tracks["last_seen"][candidates] == self._boxes_time
        usable = np.flatnonzero(just_seen & (self._appearance.weights[candidates] > 0))
        clear = np.flatnonzero(observations.clear)
        tracks, rows = _best_pairs(motion[usable][:, clear] - _CERTAIN_MOTION)
        return usable[tracks], clear[rows]

    def _continue(
        self, tracks: Indices, rows: Indices, observations: Observations, measurements: Measurements, vectors: Vectors
    ) -> None:
        matched = self._tracks[tracks]
        unseen = self._time - matched["last_seen"]
        self._motion.correct(tracks, measurements.take(rows))
        self._appearance.update(tracks, vectors[rows], observations.quality[rows], unseen)
        matched["boxes"] += 1
        rate = np.maximum(1 / matched["boxes"], -np.expm1(-np.minimum(unseen / _STRENGTH_SPAN, 0.6)))
        matched["strength"] += rate * (observations.strength[rows] - matched["strength"])
        matched["last_seen"] = self._time
        self._tracks[tracks] = matched

    def _mark_lost(self, matched: Indices) -> None:
        """Of the tracks that have an id, those `matched` are now tracked and the others lost."""
        states = np.full(len(self._tracks), State.LOST.value)
        states[matched] = State.TRACKED
        self._tracks["state"] = np.where(lifecycle.has_id(self._tracks), states, State.TENTATIVE.value)

    def _start(
        self, rows: Indices, observations: Observations, measurements: Measurements, vectors: Vectors
    ) -> Indices:
        """Start a tentative track at each of these boxes, and give the tracks' indices."""
        first = len(self._tracks)
        if len(rows):
            self._tracks = np.concatenate([self._tracks, lifecycle.new_tracks(observations.strength[rows], self._time)])
            self._motion.add(measurements.take(rows))
            self._appearance.add(vectors[rows], observations.quality[rows])
        return np.arange(first, len(self._tracks))

    def _overlaps(self, tracks: Indices, rows: Indices, observations: Observations) -> Floats:
        """For each tentative one of these tracks, from 0 to 1: how far its box may belong to someone else.

        Where people meet, a detector draws boxes around two of them, or around a person and what hides them. Such a
        box fits no track, and would start one. It shows by lying on a better box, or on a track.
        """
        overlaps = np.zeros(len(tracks))
        doubted = ~lifecycle.has_id(self._tracks[tracks]) & ~observations.certain[rows]
        if doubted.any():
            rows, unseen = rows[doubted], self._time - self._tracks["last_seen"]
            recent = np.flatnonzero(lifecycle.has_id(self._tracks) & (unseen < _RECENT))
            # A box of full strength that a lost track has turned down is a stranger in the same place.
            misshapen = np.minimum((1 - observations.strength[rows]) / _MISSHAPEN_WEAKNESS, 1)
            weights = np.where(self._tracks["state"][recent, None] == State.LOST, misshapen, 1)
            on_track = weights * ious(self._motion.boxes(recent), observations.boxes[rows])
            overlaps[doubted] = np.maximum(on_track.max(axis=0, initial=0), observations.duplication[rows])
        return overlaps

    def _find_returns(self, tracks: Indices, positions: Indices, measurements: Measurements) -> tuple[Indices, Indices]:
        """Which of these `positions` in `tracks`, now at `measurements`, are people who were lost; and their tracks.

        One picture seldom settles that. So a new track is compared again and again, by the mean of its pictures.
        """
        new = tracks[positions]
        just_searched = self._time - self._returns_time < _RETURNS_INTERVAL
        if not len(new) or (just_searched and lifecycle.has_id(self._tracks)[new].all()):
            return positions[:0], new[:0]
        self._returns_time = self._time
        known = np.flatnonzero(lifecycle.has_id(self._tracks) & (self._appearance.weights > 0))
        if not lifecycle.ended_before(self._tracks[known], self._tracks[new]).any():
            return positions[:0], known[:0]
        motion = self._motion.evidence(known, measurements.take(positions))
        evidence = return_evidence(self._tracks, known, new, self._appearance, motion, self._settings)
        earlier, returned = _best_pairs(evidence)
        return positions[returned], known[earlier]

    def _merge(self, tracks: Indices, earlier: Indices) -> dict[int, int]:
        """Let each of these tracks go on as the `earlier` track of the same person. Gives the ids that change."""
        changes = zip(self._tracks["id"][tracks].tolist(), self._tracks["id"][earlier].tolist(), strict=True)
        for track, before in zip(tracks, earlier, strict=True):
            self._appearance.merge(track, before)
            self._tracks["id"][track] = self._tracks["id"][before]
            self._tracks["first_seen"][track] = self._tracks["first_seen"][before]
            self._tracks["state"][track] = State.TRACKED
        return {old: new for old, new in changes if old}

    def _give_ids(self, tracks: Indices) -> None:
        for track in tracks:
            self._tracks["id"][track] = next(self._ids)
            self._tracks["state"][track] = State.TRACKED

    def _drop(self, dropped: Mask) -> None:
        if dropped.any():
            self._tracks = self._tracks[~dropped]
            self._motion.keep(~dropped)
            self._appearance.keep(~dropped)


def _prior_evidence(tracks: lifecycle.Tracks, observations: Observations, boxes_time: float) -> Floats:
    """(tracks, boxes): what speaks for a pair before its place and looks are compared.

    `boxes_time` is that of the last frame with any boxes.
    """
    of_track = _WEAK_TRACK * (1 - tracks["strength"]) + _TENTATIVE_TRACK * ~lifecycle.has_id(tracks)
    of_track += _MISSED_TRACK * np.log1p((boxes_time - tracks["last_seen"]) / _MISSED_TIME)
    of_box = _WEAK_BOX * (1 - observations.strength) + _DUPLICATE_BOX * observations.duplication
    return _PRIOR + of_track[:, None] + of_box


def _best_pairs(evidence: Floats) -> tuple[Indices, Indices]:
    """The rows and columns, each used at most once, whose evidence has the largest sum."""
    rows, columns = linear_sum_assignment(np.maximum(evidence, 0), maximize=True)
    taken = evidence[rows, columns] > 0
    return rows[taken], columns[taken]
