"""Finding which unlinked tracks show one person, from a vector for each. docs/training.md describes the method."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtri

from reid_fast.core.types import Vectors
from reid_fast.core.vectors import unit
from reid_fast.embedder import batches

Indices = NDArray[np.intp]

# Cosines between tracks of one camera, as `UnlinkedTracks.describe` gives them.
_SAME_PERSON = 0.65
_OTHER_PERSON = 0.4  # between the two, the tracks are neither joined nor pushed apart
_SIMILARITIES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class People:
    """Tracks that are taken for one person each. Before any joining, every track is a person."""

    of_track: Indices  # each track's person
    sums: Vectors  # (person, D): the sum of its tracks' unit vectors
    cameras: NDArray[np.bool_]  # (person, camera): where it was seen
    seen_together: sparse.csr_array  # (person, person), boolean

    def __len__(self) -> int:
        return len(self.sums)

    @property
    def labels(self) -> Indices:
        """Each track's label: its person's first track. A label so keeps its meaning when other tracks are joined."""
        return self._first_tracks[self.of_track]

    @cached_property
    def _first_tracks(self) -> Indices:
        return np.unique(self.of_track, return_index=True)[1]

    @cached_property
    def _directions(self) -> Vectors:
        return unit(self.sums)

    def strangers(self, labels: Indices) -> NDArray[np.bool_]:
        """(label, track): the labels that training may tell each of these `labels` from.

        Those are the people seen together with it, and those who look clearly different in a camera that saw both.
        Anyone else may be the same person, and telling them apart would teach the network to tell cameras apart.
        """
        rows = self.of_track[labels]
        look_different = self.share_a_camera(rows) & (self.similarities(rows) < _OTHER_PERSON)
        strangers = np.zeros((len(labels), len(self.of_track)), bool)
        strangers[:, self._first_tracks] = look_different | self.seen_together[rows].toarray()
        strangers[np.arange(len(labels)), labels] = False
        return strangers

    def similarities(self, rows: Indices | slice) -> Vectors:
        """(row, person) cosines."""
        return self._directions[rows] @ self._directions.T

    def share_a_camera(self, rows: Indices | slice) -> NDArray[np.bool_]:
        """(row, person)."""
        cameras = self.cameras.astype(np.float32)
        return cameras[rows] @ cameras.T > 0

    def blocks(self) -> list[slice]:
        """The people, as many at a time as can be compared with everyone in little memory."""
        return batches(len(self), max(_SIMILARITIES_AT_ONCE // len(self), 1))

    def merged(self, new_person: Indices) -> "People":
        """The people that result when each of these becomes its `new_person`."""
        members = membership(new_person)
        together = (members @ self.seen_together @ members.T).astype(bool)
        return People(new_person[self.of_track], members @ self.sums, members @ self.cameras > 0, together.tocsr())


def join(people: People) -> People:
    """Merge those who are each other's best match, again and again, until nobody has a match left."""
    chance = _best_by_chance(people)
    while True:
        everyone = np.arange(len(people))
        best = np.concatenate([_best_matches(people, rows, chance) for rows in people.blocks()])
        partner = np.where(best[best] == everyone, best, everyone)
        if (partner == everyone).all():
            return people
        kept, new_person = np.unique(np.minimum(everyone, partner), return_inverse=True)
        chance = np.minimum(chance, chance[partner])[kept]
        people = people.merged(new_person)


def _best_matches(people: People, rows: slice, chance: Vectors) -> Indices:
    """The most similar person that each may be joined with. Somebody who has none gets their own number."""
    similarities = people.similarities(rows)
    needed = np.where(people.share_a_camera(rows), _SAME_PERSON, np.minimum(chance[rows, None], chance))
    may_join = (similarities > needed) & ~people.seen_together[rows].toarray()
    own = np.arange(rows.start, rows.stop)
    may_join[np.arange(len(own)), own] = False
    return np.where(may_join.any(axis=1), np.where(may_join, similarities, -np.inf).argmax(axis=1), own)


def _best_by_chance(people: People) -> Vectors:
    """For each track, the similarity that one of the other cameras' tracks is expected to exceed by chance alone.

    No fixed figure would do: a person scores far lower across the modalities than across two visible cameras.
    """
    levels = []
    for rows in people.blocks():
        elsewhere = ~people.share_a_camera(rows)
        count = np.maximum(elsewhere.sum(axis=1), 2)
        deviation = np.sqrt(np.square(people.similarities(rows)).sum(axis=1, where=elsewhere) / count)
        levels.append(deviation * ndtri(1 - 1 / count))
    return np.concatenate(levels)


def membership(group_of: Indices) -> sparse.csr_array:
    """(group, member), with a 1 in each member's group."""
    return sparse.csr_array((np.ones(len(group_of), np.float32), (group_of, np.arange(len(group_of)))))
