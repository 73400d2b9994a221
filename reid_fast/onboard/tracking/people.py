"""Who each tracklet is, by appearance: undoing swaps after people cross, and re-linking those who return."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import linear_sum_assignment

from reid_fast.core.types import Vectors
from reid_fast.onboard.gallery.snapshot import Match

MAX_REMEMBERED = 500
_LOOKS_AVERAGED, _EVIDENCE_AVERAGED = 30, 10  # sightings
DOUBT = 0.4  # how far from "same" towards "different" a returning person may look
LOYALTY = 0.25  # how much better another person has to fit than a tracklet's own, in the same measure
NOISE = 2.0  # and as many deviations of one person's distances on top
_DISTANCES_AVERAGED = 300


@dataclass
class Average:
    """The mean of the last `span` values or so."""

    span: int
    value: np.ndarray = field(default_factory=lambda: np.zeros(()))
    count: int = 0

    def add(self, value: np.ndarray) -> None:
        self.count += 1
        self.value = self.value + (value - self.value) / min(self.count, self.span)


@dataclass(eq=False)
class Person:
    id: int
    seen: float = -np.inf
    look: Average = field(default_factory=lambda: Average(_LOOKS_AVERAGED))
    # For naming. It starts afresh at each re-link, so that a wrong link cannot pass a name on.
    evidence: Average = field(default_factory=lambda: Average(_EVIDENCE_AVERAGED))
    sighted: float = -np.inf  # when the last of it came
    match: Match | None = None

    def forget_name(self) -> None:
        self.evidence, self.match = Average(_EVIDENCE_AVERAGED), None


class People:
    """Needs no threshold from the model: the video shows how far apart one person's pictures lie (along a tracklet),
    and how far apart different people's lie (within a frame)."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self.known: dict[int, Person] = {}
        self._same, self._different = Average(_DISTANCES_AVERAGED), Average(_DISTANCES_AVERAGED)

    def new(self) -> Person:
        person = Person(next(self._ids))
        self.known[person.id] = person
        return person

    def forget_looks(self) -> None:
        for person in self.known.values():
            person.look = Average(_LOOKS_AVERAGED)
            person.forget_name()
        self._same, self._different = Average(_DISTANCES_AVERAGED), Average(_DISTANCES_AVERAGED)

    def forget_before(self, time: float, held: set[Person]) -> None:
        """Of those whom no tracklet holds, keep the most recent that can be recognised."""
        gone = [p for p in self.known.values() if p.seen >= time and p.look.count and p not in held]
        gone.sort(key=lambda person: -person.seen)
        self.known = {p.id: p for p in (*sorted(held, key=lambda person: person.id), *gone[:MAX_REMEMBERED])}

    def anyone_absent(self, time: float) -> bool:
        return any(person.seen < time and person.look.count for person in self.known.values())

    def assign(self, vectors: Vectors, current: Sequence[Person | None], taken: set[Person]) -> list[Person | None]:
        """For each vector: its tracklet's `current` person, another who is not `taken`, or None for nobody known."""
        free = [p for p in self.known.values() if p.look.count and p not in taken]
        if not free or not self._same.count:
            return list(current)
        same, square = self._same.value
        different = max(float(self._different.value), 1.5 * same) if self._different.count else 2 * same
        gain = same + DOUBT * (different - same) - _distances(vectors, free)
        # Among people who look alike, noise must not outweigh a tracklet's own history.
        loyalty = LOYALTY * (different - same) + NOISE * np.sqrt(max(square - same**2, 0))
        column_of = {person: column for column, person in enumerate(free)}
        for row, person in enumerate(current):
            if person in column_of:
                gain[row, column_of[person]] += loyalty
        gain = np.maximum(gain, 0)
        links = {row: free[at] for row, at in zip(*linear_sum_assignment(-gain), strict=True) if gain[row, at] > 0}
        linked = set(links.values())
        chosen = [links.get(row, None if person in linked else person) for row, person in enumerate(current)]
        for row, (before, person) in enumerate(zip(current, chosen, strict=True)):
            if person and (person is not before or (person in column_of and row not in links)):  # or no longer fits
                person.forget_name()
        return chosen

    def learn(self, vectors: Vectors, people: Sequence[Person], present: Sequence[Person]) -> None:
        """Take in clear sightings of `people`, who are among those `present` in the frame."""
        if others := [person for person in present if person.look.count]:
            distances = _distances(vectors, others)
            own = np.array([p.id for p in people])[:, None] == [p.id for p in others]
            for distance in distances[own]:
                self._same.add(np.array([distance, distance**2]))
            if not own.all():
                self._different.add(distances[~own].mean())
        for vector, person in zip(vectors, people, strict=True):
            person.look.add(vector)


def _distances(vectors: Vectors, people: Sequence[Person]) -> Vectors:
    looks = np.array([person.look.value for person in people], np.float32)
    return 1 - vectors @ looks.T / np.linalg.norm(looks, axis=1)
