"""Which tracks may claim a name from the gallery.

A track wins a name on strong evidence, and keeps it on weak evidence for as long as each sighting resembles those
before it. After a break it regains the name by looking as it did, and unlike anyone who was seen beside it.
Distances are cosine distances: one minus the score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors
from reid_fast.embedder import Embedder
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.gallery.snapshot import caution_for
from reid_fast.onboard.tracking.evidence import Look, Scene, Views
from reid_fast.onboard.tracking.observations import Mask
from reid_fast.onboard.tracking.results import Basis, Sighting

# A track has many tries at a name and then keeps it, so winning one is harder than one picture's match.
_WIN, _REGAIN = 0.6, 0.8  # distances to the enrolled person, as multiples of the threshold's
_LOSE = 0.85  # the same distance, as a share of that between strangers
_MARGIN = 0.8  # a winner's distance, as a share of the next track's, the next name's and the closest bystander's
_SIGHTINGS_TO_WIN, _SIGHTINGS_TO_REGAIN = 3, 2
_SAME_VIEW = 0.65  # the most by which two looks of one person differ, as a share of the closest strangers' distance
_MAX_OCCLUSION = 0.3  # of a clear sighting
_SHRINKAGE = 0.5  # of the minimum height, down to which a named track keeps its name
_MIN_ASPECT = 1 / 6  # of width to height: a narrower box is a sliver at the frame's edge
UNCHECKED_SECONDS = 2.0  # for which a name is shown on boxes that were not embedded
_MEMORY_SECONDS = 60.0  # for which a name can be regained, and an unseen track is remembered
_MATCH_IN: dict[Modality, Basis] = {"visible": "visible match", "infrared": "infrared match"}


class Naming(NamedTuple):
    """What the gallery says of one track in one frame."""

    name: str | None  # who this is, if that can be claimed
    nearest: str | None  # that name, or else the closest person in the gallery, which is no claim
    score: float | None  # the similarity to `nearest`
    reason: str | None  # why there is no name, in a few fixed words
    basis: Basis | None = None  # what the name rests on


class Distances(NamedTuple):
    """The scale of one camera's distances, from its scene where that can tell, and from the calibration."""

    strangers: float  # the median between two people
    same_view: float  # within which two looks are taken for one person's


@dataclass
class _Claim:
    """A name that a track has won."""

    name: str
    modality: Modality  # in which it was won
    basis: Basis
    best: float  # the lowest relative distance so far
    confirmed: float  # when a sighting last fitted the look
    look_at_break: Vectors | None = None  # set while the claim is suspended
    views: Views = field(default_factory=Views)  # in the current modality


@dataclass
class _TrackState:
    seen: float = -math.inf
    latest: Vectors | None = None  # clear or not: it gives the score while there is no look
    look: Look = field(default_factory=Look)
    claim: _Claim | None = None
    rivals: dict[str, float] = field(default_factory=dict)  # the `best` of each claim that it was seen together with

    @property
    def active_claim(self) -> _Claim | None:
        return self.claim if self.claim and self.claim.look_at_break is None else None

    def observe(self, sighting: Sighting, is_clear: bool, stranger_distance: float, time: float) -> None:
        self.seen = time
        if not sighting.continuous:
            self.suspend()
        if sighting.vector is None:
            return
        self.latest = sighting.vector
        self.look.check(sighting.vector, is_clear, stranger_distance)
        if self.look.is_broken:
            self.suspend()
        if self.look.misfits:
            return
        if is_clear:
            self.look.add(sighting.vector, time)
        if self.active_claim and self.look.vector is not None:
            self.active_claim.confirmed = time

    def suspend(self) -> None:
        """The track may show someone else from here on. Its claim waits for a sign that it does not."""
        if self.claim and self.claim.look_at_break is None:
            self.claim.look_at_break = self.look.vector
            if self.look.vector is None:
                self.claim = None
        self.look.restart()
        self.rivals.clear()


class _Comparison(NamedTuple):
    """One frame's tracks against the enrolled people, as (track, person) arrays."""

    scores: Vectors
    relative: Vectors  # each distance over the threshold's, tightened for this camera; infinite where there is none
    cross_modal: Mask  # whether `relative` is to a picture of the other modality
    caution: float  # the most that a threshold was tightened


class Namer:
    """Gives the tracks of one video their names from a gallery.

    Args:
        gallery: The enrolled people. Changes to it show from the next frame.
        model: The model that embeds the sightings. It must have the weights that the gallery is used with.
    """

    def __init__(self, gallery: Gallery, model: Embedder) -> None:
        self._gallery, self._model = gallery, model
        self._snapshot = gallery.snapshot()
        self._require_same_weights()
        self.reset()

    def reset(self) -> None:
        """Forget every track and the scene, as before another video."""
        self._tracks: dict[int, _TrackState] = {}
        self._scenes: dict[Modality, Scene] = {}
        self._modality: Modality | None = None

    def update(self, sightings: Sequence[Sighting], modality: Modality, time: float) -> list[Naming]:
        """Name the tracks of one frame, in the order given. Call it once for each frame.

        Args:
            sightings: Every track in the frame.
            modality: The frame's.
            time: The frame's, in seconds.
        """
        self._snapshot = self._gallery.snapshot(self._snapshot)
        self._require_same_weights()
        self._forget(modality, time)
        min_height = self.min_height(modality)
        tracks = [self._tracks.get(s.track) or self._tracks.setdefault(s.track, _TrackState()) for s in sightings]
        lowest = [_SHRINKAGE * min_height if track.active_claim else min_height for track in tracks]
        flaws = list(map(flaw_of, sightings, lowest))
        clear = [s.vector for s, flaw in zip(sightings, flaws, strict=True) if s.vector is not None and not flaw]
        if modality not in self._scenes:
            self._scenes[modality] = Scene()
        if clear:
            vectors = np.array(clear)
            self._scenes[modality].add(vectors, self._snapshot.novelty(vectors, modality), time)
        distances = self.distances(modality)
        for track, sighting, flaw in zip(tracks, sightings, flaws, strict=True):
            track.observe(sighting, not flaw, distances.strangers, time)
        if not tracks or not self._snapshot.names:
            return [Naming(None, None, None, "nobody enrolled")] * len(tracks)

        comparison = self._compare(tracks, modality)
        for track, scores, relative in zip(tracks, comparison.scores, comparison.relative, strict=True):
            self._review_claim(track, scores, relative, distances, time)
        self._award_names(tracks, comparison, modality, time)
        _collect_views(tracks, distances.strangers, time)
        return self._namings(tracks, flaws, comparison, time)

    def _forget(self, modality: Modality, time: float) -> None:
        """Drop what is too old. Looks do not carry over a change of modality, but names on unbroken tracks do."""
        self._tracks = {key: track for key, track in self._tracks.items() if time - track.seen <= _MEMORY_SECONDS}
        if modality != self._modality:
            for track in self._tracks.values():
                track.claim, track.latest = track.active_claim, None
                track.look.restart()
                if track.claim:
                    track.claim.views = Views()
        self._modality = modality

    def is_enrolled(self, name: str) -> bool:
        return name in self._snapshot.numbers

    def has_enrolled(self, modality: Modality) -> bool:
        return modality in self._snapshot.counts

    def min_height(self, modality: Modality) -> int:
        """In pixels, of a box that may win a name."""
        calibration = self._snapshot.calibration
        return calibration.min_height.get(modality, 0) if calibration else 0

    def distances(self, modality: Modality) -> Distances:
        """For a modality that `update` has been given."""
        calibration, scene = self._snapshot.calibration, self._scenes[modality]
        pair = calibration.pair(modality, modality) if calibration else None
        strangers = scene.median_distance or (max(1 - pair.scores[0], 0) if pair else 1)
        limits = [_SAME_VIEW * scene.closest_distance] if scene.closest_distance else []
        if calibration and pair:
            caution = scene.caution(pair, caution_for(scene.novelty))
            limits.append(_REGAIN * caution * (1 - pair.score_exceeded_by(min(calibration.rate, 0.5))))
        return Distances(strangers, min(limits, default=0.0))

    def _compare(self, tracks: list[_TrackState], modality: Modality) -> _Comparison:
        snapshot, scene = self._snapshot, self._scenes[modality]
        queries = np.zeros((len(tracks), self._model.dimension), np.float32)
        for row, track in enumerate(tracks):
            if track.latest is not None:
                queries[row] = track.latest if track.look.vector is None else track.look.vector
        scores = {enrolled: snapshot.scores(queries, enrolled) for enrolled in snapshot.counts}
        relative = np.full((len(tracks), len(snapshot.names)), np.inf, np.float32)
        cross_modal = np.zeros(relative.shape, bool)
        pair, cautions = snapshot.calibration.pair(modality, modality) if snapshot.calibration else None, [1.0]
        for enrolled, threshold in snapshot.thresholds(modality).items():
            by_novelty = snapshot.caution(scene.novelty, modality, enrolled)
            is_cross_modal = enrolled != modality  # of which the scene's strangers, all in one modality, say nothing
            cautions.append(by_novelty if is_cross_modal else scene.caution(pair, by_novelty))
            allowed = max(cautions[-1] * (1 - threshold.score), 1e-9)
            to_enrolled = np.maximum(1 - scores[enrolled], 1e-6) / allowed
            cross_modal[to_enrolled < relative] = is_cross_modal
            relative = np.minimum(relative, to_enrolled)
        return _Comparison(np.maximum.reduce(list(scores.values())), relative, cross_modal, min(cautions))

    def _review_claim(
        self, track: _TrackState, scores: Vectors, relative: Vectors, distances: Distances, time: float
    ) -> None:
        """Reinstate a suspended claim that the evidence supports again, and drop one that it speaks against."""
        claim, look = track.claim, track.look
        if claim is None:
            return
        person = self._snapshot.numbers.get(claim.name)
        if person is None or not self._snapshot.thresholds(claim.modality) or time - claim.confirmed > _MEMORY_SECONDS:
            track.claim = None
            return
        if look.vector is None or look.sightings < _SIGHTINGS_TO_REGAIN:
            return
        # A low score says little in another modality than the one that gave the name.
        looks_like_a_stranger = claim.modality == self._modality and 1 - scores[person] > _LOSE * distances.strangers
        if claim.look_at_break is not None:
            to_earlier = min(1 - float(look.vector @ claim.look_at_break), claim.views.distance(look.vector))
            is_recognised = to_earlier < distances.same_view or relative[person] < _REGAIN
            if looks_like_a_stranger or not is_recognised:
                return
            if min(to_earlier, 1 - scores[person]) < _MARGIN * claim.views.bystander_distance(look.vector):
                claim.look_at_break, claim.confirmed = None, time
        elif looks_like_a_stranger:
            track.claim = None
        else:
            claim.best = min(claim.best, float(relative[person]))

    def _award_names(self, tracks: list[_TrackState], comparison: _Comparison, modality: Modality, time: float) -> None:
        """A name goes to a track that is clearly closer to it than any other track is, and than to any other name.

        Whoever was seen beside a name's holder is someone else, and has to come closer than the holder ever did.
        """
        claims = [track.active_claim for track in tracks]
        held = {claim.name: claim.best for claim in claims if claim}
        for track, claim in zip(tracks, claims, strict=True):
            track.rivals.update(held)
            if claim:
                del track.rivals[claim.name]
        may_win = np.array([track.look.sightings >= _SIGHTINGS_TO_WIN for track in tracks])
        bids = np.where(may_win[:, None], comparison.relative, np.inf)
        for row in np.flatnonzero(bids.min(axis=1) < _WIN).tolist():
            person, claim = int(bids[row].argmin()), claims[row]
            name, bid = self._snapshot.names[person], float(bids[row, person])
            if claim and claim.name == name:
                continue
            close = bid / _MARGIN
            stands_out = np.count_nonzero(bids[row] <= close) == np.count_nonzero(bids[:, person] <= close) == 1
            if stands_out and close < tracks[row].rivals.get(name, math.inf):
                suspended = tracks[row].claim
                views = suspended.views if suspended and suspended.name == name else Views()
                for other in self._tracks.values():
                    if other.claim and other.claim.name == name:
                        other.claim = None
                basis = "cross-modal match" if comparison.cross_modal[row, person] else _MATCH_IN[modality]
                tracks[row].claim = _Claim(name, modality, basis, bid, time, views=views)

    def _namings(
        self, tracks: list[_TrackState], flaws: list[str | None], comparison: _Comparison, time: float
    ) -> list[Naming]:
        names, namings = self._snapshot.names, []
        closest, lowest = comparison.scores.argmax(axis=1).tolist(), comparison.relative.min(axis=1).tolist()
        for track, flaw, scores, nearest, relative in zip(
            tracks, flaws, comparison.scores, closest, lowest, strict=True
        ):
            claim = track.active_claim
            is_named = claim and flaw != "too small" and time - claim.confirmed <= UNCHECKED_SECONDS
            name = claim.name if claim and is_named else None
            reason = None if name else _reason(track, flaw, relative, comparison.caution)
            basis: Basis | None = None
            if claim and name:
                basis = claim.basis if claim.modality == self._modality else "handover"
            if track.latest is None:
                namings.append(Naming(name, None, None, reason, basis))
            else:
                person = self._snapshot.numbers[name] if name else nearest
                namings.append(Naming(name, names[person], float(scores[person]), reason, basis))
        return namings

    def _require_same_weights(self) -> None:
        if self._snapshot.checksum != self._model.checksum:
            raise ReidError(
                f"{self._gallery.path} is used with {self._gallery.model.folder}, whose weights are not those of "
                f"{self._model.folder}. Give both the same model."
            )


def _collect_views(tracks: list[_TrackState], stranger_distance: float, time: float) -> None:
    """Remember how each named track looks, and who is seen beside it."""
    for track in tracks:
        claim, look = track.active_claim, track.look
        is_settled = look.sightings >= _SIGHTINGS_TO_WIN and not look.misfits
        if claim and look.vector is not None and is_settled and claim.views.is_due(time):
            others = [other.look.vector for other in tracks if other is not track and other.look.vector is not None]
            claim.views.add(look.vector, others, stranger_distance, time)


def flaw_of(sighting: Sighting, min_height: float) -> str | None:
    """What keeps a sighting from being clear, if anything."""
    x1, y1, x2, y2 = sighting.box
    if y2 - y1 < min_height or x2 - x1 < _MIN_ASPECT * (y2 - y1):
        return "too small"
    return "hidden" if sighting.occlusion > _MAX_OCCLUSION else None


def _reason(track: _TrackState, flaw: str | None, relative: float, caution: float) -> str:
    """Why a track shows no name. `relative` is its lowest relative distance to anyone."""
    if relative == math.inf:
        return "no threshold"
    if flaw:
        return flaw
    if track.look.sightings < _SIGHTINGS_TO_WIN or track.active_claim:  # a claim that has gone unchecked
        return "too few sightings"
    if relative < _WIN:
        return "ambiguous"
    return "unfamiliar camera" if relative * caution < _WIN else "below threshold"
