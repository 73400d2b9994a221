"""The names that one camera has from the other: held on an unbroken track, and found again by a learnt look.

A look is learnt only while the other camera matches the person with the gallery. A name that was handed over or found
again teaches nothing, and looks play no part in joining tracks, so a mistake cannot reinforce itself.
Distances are cosine distances: one minus the score.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from reid_fast.core.types import Modality, Vectors
from reid_fast.onboard.tracking.evidence import Look, Views
from reid_fast.onboard.tracking.naming import UNCHECKED_SECONDS, Distances, Namer, Naming, flaw_of
from reid_fast.onboard.tracking.results import Basis, Sighting

_SIGHTINGS_TO_FIND = 3
_MARGIN = 0.8  # a finder's distance, as a share of the closest bystander's, the next track's and the next name's
_SAME_TRACK = 1.0
_OTHER_TRACK = 1.0


@dataclass
class _TrackState:
    seen: float = -math.inf
    checked: float = -math.inf  # when a sighting last fitted the look
    is_clear: bool = False  # whether the last sighting was
    is_large: bool = False  # whether it was large enough to be recognised
    look: Look = field(default_factory=Look)
    is_not: set[str] = field(default_factory=set)  # the names of those who were seen beside it


@dataclass
class _Known:
    """An enrolled person whom the other camera has pointed out."""

    track: int  # on which the name is, or was last
    basis: Basis
    score: float | None
    named: float  # when the name was last on a track in view
    is_held: bool = True  # whether that track has been unbroken since
    last_look: Vectors | None = None  # before the break that ended a handover
    views: dict[int, Views] = field(default_factory=dict)  # by the track that they were learnt from


class Handover:
    """One camera's names from the other.

    Args:
        namer: This camera's, which knows the scale of its distances.
        modality: This camera's.
        memory: The seconds for which a look is kept after its person was last named.
    """

    def __init__(self, namer: Namer, modality: Modality, memory: float) -> None:
        self._namer, self._modality, self._memory = namer, modality, max(memory, UNCHECKED_SECONDS)
        self._tracks: dict[int, _TrackState] = {}
        self._known: dict[str, _Known] = {}
        self._time = -math.inf
        self._in_view: list[int] = []  # when the detector last ran

    def observe(self, sightings: Mapping[int, Sighting] | None, time: float) -> None:
        """Take in one of this camera's frames. `sightings` is None if the detector did not run."""
        self._time = time
        self._tracks = {key: track for key, track in self._tracks.items() if time - track.seen <= self._memory}
        self._known = {
            name: known
            for name, known in self._known.items()
            if time - known.named <= self._memory and self._namer.is_enrolled(name)
        }
        if sightings is None:
            return
        distances, self._in_view = self._namer.distances(self._modality), list(sightings)
        for sighting in sightings.values():
            self._check(sighting, distances)
        for name, known in self._known.items():
            if known.is_held and known.track in sightings:
                known.named = time
                for other in sightings.keys() - {known.track}:
                    self._tracks[other].is_not.add(name)
        self._find_again(distances)

    def namings(self) -> dict[int, Naming]:
        """By track."""
        return {
            known.track: Naming(name, name, known.score, None, known.basis)
            for name, known in self._known.items()
            if known.is_held and self._time - self._tracks[known.track].checked <= UNCHECKED_SECONDS
        }

    def receive(self, track: int, match: Naming) -> None:
        """The other camera is certain that this track is the person whom it has matched with the gallery."""
        assert match.name is not None
        state = self._tracks.get(track)
        if state is None or track not in self._in_view or state.look.misfits:
            return
        for other in [name for name, known in self._known.items() if known.track == track and name != match.name]:
            self.withdraw(other, track)
        is_weak = match.basis == "cross-modal match"  # which stays the name's basis, and is not learnt from
        views = self._known[match.name].views if match.name in self._known else {}
        basis: Basis = "cross-modal match" if is_weak else "handover"
        self._known[match.name] = _Known(track, basis, match.score, self._time, views=views)
        state.checked = self._time
        state.is_not.discard(match.name)
        if not is_weak and state.is_clear and state.look.vector is not None:
            learnt = views.setdefault(track, Views())
            if learnt.is_due(self._time):
                strangers = self._namer.distances(self._modality).strangers
                learnt.add(state.look.vector, self._looks(set(self._in_view) - {track}), strangers, self._time)

    def withdraw(self, name: str, track: int) -> None:
        """The track is someone else. It loses the name, and what was learnt from it is forgotten."""
        if track in self._tracks:
            self._tracks[track].is_not.add(name)
        if known := self._known.get(name):
            known.views.pop(track, None)
            if known.track == track:
                known.is_held, known.last_look = False, None

    def _check(self, sighting: Sighting, distances: Distances) -> None:
        """Add a sighting to its track's look, or break the track if it may show someone else from here on."""
        state = self._tracks.get(sighting.track) or self._tracks.setdefault(sighting.track, _TrackState())
        state.seen, state.is_clear = self._time, flaw_of(sighting, 0) is None
        state.is_large = flaw_of(sighting, self._namer.min_height(self._modality)) is None
        assert sighting.vector is not None
        state.look.check(sighting.vector, state.is_clear and sighting.continuous, distances.strangers)
        if not sighting.continuous or state.look.is_broken:
            for known in self._known.values():
                if known.track == sighting.track:
                    self._release(known)
            state.look.restart()
            state.is_not.clear()
        if not state.look.misfits:
            state.checked = self._time
            if state.is_clear:
                state.look.add(sighting.vector, self._time)

    def _release(self, known: _Known) -> None:
        if known.is_held and known.basis == "handover":
            known.last_look = self._tracks[known.track].look.vector
        known.is_held = False

    def _find_again(self, distances: Distances) -> None:
        """Give each missing person's name to the one track that clearly looks as they did."""
        held = {known.track for known in self._known.values() if known.is_held}
        missing = {name: k for name, k in self._known.items() if not (k.is_held and k.track in self._in_view)}
        bids = {
            (name, track): _distance(known, look)
            for track in self._in_view
            if track not in held and (look := self._tracks[track].look.vector) is not None
            for name, known in missing.items()
            if name not in self._tracks[track].is_not
        }
        for (name, track), distance in bids.items():
            known, state = self._known[name], self._tracks[track]
            limit = distances.same_view * (_SAME_TRACK if track == known.track else _OTHER_TRACK)
            is_settled = state.is_large and state.look.sightings >= _SIGHTINGS_TO_FIND and not state.look.misfits
            if distance >= limit or not is_settled or state.look.vector is None:
                continue
            rivals = [bid for (other, rival), bid in bids.items() if (other == name) != (rival == track)]
            rivals += [views.bystander_distance(state.look.vector) for views in known.views.values()]
            if distance < _MARGIN * min(rivals, default=math.inf):
                self._release(known)
                known.track, known.is_held, known.basis, known.score = track, True, "learnt look", 1 - distance

    def _looks(self, tracks: Collection[int]) -> list[Vectors]:
        return [look for track in sorted(tracks) if (look := self._tracks[track].look.vector) is not None]


def _distance(known: _Known, look: Vectors) -> float:
    """To the closest of a person's looks."""
    to_last = math.inf if known.last_look is None else 1 - float(look @ known.last_look)
    return min([to_last, *(views.distance(look) for views in known.views.values())])
