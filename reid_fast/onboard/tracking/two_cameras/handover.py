"""The names that one camera has from the other: held on an unbroken track, and found again by a learnt look.

A look is learnt from the track to which the other camera hands a name. A track that was found again teaches nothing,
and looks play no part in joining tracks, so a mistake cannot reinforce itself.
Distances are cosine distances: one minus the score.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from reid_fast.core.types import Modality, Vectors
from reid_fast.onboard.tracking.evidence import Look, Views
from reid_fast.onboard.tracking.naming import UNCHECKED_SECONDS, Distances, Namer, Naming, flaw_of
from reid_fast.onboard.tracking.results import Basis, Sighting

_MARGIN = 0.8  # a finder's distance, as a share of the closest bystander's, the next track's and the next name's
# A track resumes its name after a brief break, as when it passes behind a post, unless it looks like a stranger.
_BRIEF_SECONDS, _SIGHTINGS_TO_RESUME, _RESUME = 2.0, 2, 0.6  # the last is a share of the distance between strangers
# Otherwise it has to be close to a learnt look, as a multiple of `Distances.same_view`. The track that had the name may
# be further, as the tracker has recognised it too.
_SIGHTINGS_TO_FIND, _FIND_SAME_TRACK, _FIND_OTHER_TRACK = 3, 1.25, 0.6


@dataclass
class _TrackState:
    seen: float = -math.inf
    checked: float = -math.inf  # when a sighting last fitted the look
    is_continuous: bool = False  # whether the last sighting was
    is_clear: bool = False  # likewise
    is_large: bool = False  # whether it was clear, and large enough to be recognised too
    look: Look = field(default_factory=Look)
    is_not: set[str] = field(default_factory=set)  # the names of those who were seen beside it


@dataclass
class _Known:
    """An enrolled person whom the other camera has pointed out."""

    track: int  # on which the name is, or was last
    basis: Basis
    score: float | None
    named: float  # when the name was last on a track in view
    views: dict[int, Views]  # by the track that they were learnt from
    is_held: bool = True  # whether `track` has been unbroken since it got the name
    look_at_break: Vectors | None = None  # of `track`

    def distance(self, look: Vectors, track: int | None = None) -> float:
        """To the person's closest learnt look. Their own `track` may also go by how it looked before its break."""
        distances = [views.distance(look) for views in self.views.values()]
        if track == self.track and self.look_at_break is not None:
            distances.append(1 - float(look @ self.look_at_break))
        return min(distances, default=math.inf)

    def bystander_distance(self, look: Vectors) -> float:
        return min((views.bystander_distance(look) for views in self.views.values()), default=math.inf)

    def is_brief_break(self, track: int, time: float) -> bool:
        return track == self.track and self.look_at_break is not None and time - self.named <= _BRIEF_SECONDS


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
        self._in_view = [track for track in self._in_view if track in self._tracks]
        if sightings is None:
            return
        distances, self._in_view = self._namer.distances(self._modality), list(sightings)
        for sighting in sightings.values():
            self._check(sighting, distances)
        for name, known in self._known.items():
            if known.is_held and known.track in sightings:
                self._hold(name, known, sightings[known.track])
        self._find_again(distances)

    def rename_track(self, old: int, new: int) -> None:
        """The tracker has given a track the id of someone who has returned. Call it before `observe`."""
        state = self._tracks.pop(old, _TrackState())
        state.is_not |= self._tracks.get(new, state).is_not
        self._tracks[new] = state
        for name, known in self._known.items():
            if known.track == old:
                known.track = new
                state.is_not.discard(name)
                if old in known.views:
                    known.views[new] = known.views.pop(old)
            elif known.track == new:  # whoever had that id has to be recognised
                known.is_held = False

    def namings(self) -> dict[int, Naming]:
        """By track."""
        return {
            known.track: Naming(name, name, known.score, None, known.basis)
            for name, known in self._known.items()
            if known.is_held
            and known.track in self._in_view
            and self._time - self._tracks[known.track].checked <= UNCHECKED_SECONDS
        }

    def receive(self, track: int, match: Naming) -> None:
        """The other camera is certain that this track is the person whom it has matched with the gallery."""
        assert match.name is not None
        if track not in self._in_view or self._tracks[track].look.misfits:
            return
        is_weak = match.basis == "cross-modal match"  # which stays the name's basis, and is not learnt from
        holders = {name: known for name, known in self._known.items() if known.is_held and known.track == track}
        if is_weak and any(known.basis != "cross-modal match" for known in holders.values()):
            return
        for other in holders.keys() - {match.name}:
            self.withdraw(other, track)
        views = self._known[match.name].views if match.name in self._known else {}
        known = _Known(track, "cross-modal match" if is_weak else "handover", match.score, self._time, views)
        self._known[match.name] = known
        state = self._tracks[track]
        state.checked = self._time
        state.is_not.discard(match.name)
        if not is_weak and state.is_clear:
            self._learn(known)

    def rule_out_others(self, name: str, track: int) -> None:
        """The person is on this track, so no other track in view can come to be them by its look."""
        for other in self._in_view:
            if other != track:
                self._tracks[other].is_not.add(name)

    def is_ruled_out(self, name: str, track: int) -> bool:
        return track in self._tracks and name in self._tracks[track].is_not

    def withdraw(self, name: str, track: int) -> None:
        """The track is someone else. It loses the name, and what was learnt from it is forgotten."""
        self._tracks[track].is_not.add(name)
        known = self._known[name]
        known.views.pop(track, None)
        known.is_held, known.look_at_break = False, None

    def _check(self, sighting: Sighting, distances: Distances) -> None:
        """Add a sighting to its track's look, or break the track if it may show someone else from here on."""
        assert sighting.vector is not None
        state = self._tracks.get(sighting.track) or self._tracks.setdefault(sighting.track, _TrackState())
        state.seen, state.is_continuous = self._time, sighting.continuous
        state.is_clear = flaw_of(sighting, 0) is None
        state.is_large = flaw_of(sighting, self._namer.min_height(self._modality)) is None
        state.look.check(sighting.vector, state.is_clear and sighting.continuous, distances.strangers)
        if not sighting.continuous or state.look.is_broken:
            for known in self._known.values():
                if known.is_held and known.track == sighting.track:
                    known.is_held, known.look_at_break = False, state.look.vector
            state.look.restart()
        if not state.look.misfits:
            state.checked = self._time
            if state.is_clear:
                state.look.add(sighting.vector, self._time)

    def _hold(self, name: str, known: _Known, sighting: Sighting) -> None:
        """The name's track is in view, and unbroken."""
        look = self._tracks[known.track].look
        if look.vector is not None and known.bystander_distance(look.vector) < _MARGIN * known.distance(look.vector):
            known.is_held, known.look_at_break = False, None  # it has slid over to someone who was seen beside them
            return
        known.named = self._time
        self.rule_out_others(name, known.track)
        if known.basis == "handover" and sighting.clear and not look.misfits:
            self._learn(known)

    def _learn(self, known: _Known) -> None:
        looks = {track: look for track in self._in_view if (look := self._tracks[track].look.vector) is not None}
        views = known.views.setdefault(known.track, Views())
        if known.track in looks and views.is_due(self._time):
            own = looks.pop(known.track)
            views.add(own, list(looks.values()), self._namer.distances(self._modality).strangers, self._time)

    def _find_again(self, distances: Distances) -> None:
        """Give each missing person's name to the one track that clearly looks as they did."""
        present = {name: k.track for name, k in self._known.items() if k.is_held and k.track in self._in_view}
        unnamed = set(self._in_view) - set(present.values())
        looks = {track: look for track in sorted(unnamed) if (look := self._tracks[track].look.vector) is not None}
        bids = {
            (name, track): known.distance(look, track)
            for name, known in self._known.items()
            for track, look in looks.items()
            if name not in present and name not in self._tracks[track].is_not
        }
        for (name, track), distance in bids.items():
            known = self._known[name]
            if not self._is_close_enough(known, track, distance, distances):
                continue
            rivals = [bid for (other, rival), bid in bids.items() if (other == name) != (rival == track)]
            if distance < _MARGIN * min([*rivals, known.bystander_distance(looks[track])]):
                if not known.is_brief_break(track, self._time):
                    known.basis, known.score = "learnt look", 1 - distance
                known.track, known.is_held, known.named = track, True, self._time

    def _is_close_enough(self, known: _Known, track: int, distance: float, distances: Distances) -> bool:
        state = self._tracks[track]
        if not state.is_large or state.look.misfits:
            return False
        if known.is_brief_break(track, self._time):
            needed = 1 if state.is_continuous else _SIGHTINGS_TO_RESUME
            return state.look.sightings >= needed and distance < _RESUME * distances.strangers
        limit = distances.same_view * (_FIND_SAME_TRACK if track == known.track else _FIND_OTHER_TRACK)
        return known.basis != "cross-modal match" and state.look.sightings >= _SIGHTINGS_TO_FIND and distance < limit
