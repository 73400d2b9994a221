"""Who, among those that a calibration is measured on, is known to be a stranger to whom, and how many they are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Vectors
from reid_fast.core.vectors import unit
from reid_fast.data.dataset import SeenTogether

# Two tracks of one camera pass for one person if they are more alike than this share of the known strangers are.
_UNLIKE_SHARE = 0.9


class Census(NamedTuple):
    """Of identities that are numbered from 0."""

    strangers: NDArray[np.bool_]  # (identity, identity): whether they are known to be two people
    person_of: NDArray[np.intp]  # identities that may well be one person share a number, and count once

    @classmethod
    def of_labelled(cls, count: int) -> "Census":
        """Each identity is another person."""
        return cls(~np.eye(count, dtype=bool), np.arange(count))


class Look(NamedTuple):
    """How one camera saw a track."""

    camera: int
    vector: Vectors  # the mean of its pictures' embeddings


def tracks_with_strangers(tracks: Sequence[str], together: SeenTogether, most: int) -> list[str]:
    """Up to `most` of the tracks, from the first on. Each brings those seen with it, as only they are compared."""
    offered, chosen = set(tracks), dict[str, None]()
    for track in tracks:
        if others := sorted(offered.intersection(together.get(track, ()))):
            chosen |= dict.fromkeys([track, *others])
        if len(chosen) >= most:
            break
    return list(chosen)[:most]


def strangers_among(tracks: Sequence[str], together: SeenTogether) -> NDArray[np.bool_]:
    """(track, track): whether they were seen together."""
    rows = [[other in together.get(track, ()) for other in tracks] for track in tracks]
    return np.array(rows, bool).reshape(len(tracks), len(tracks))


def group_tracks(looks: Mapping[int, Look], strangers: NDArray[np.bool_]) -> NDArray[np.intp]:
    """A person's number for each track, with as few people as the evidence allows.

    Six people who pass six times are 36 tracks, and say no more about strangers than six people do. So a track counts
    as somebody new only if everyone so far was seen with it, or looks unlike it in the same camera. Looks across
    cameras prove nothing. The groups size the sample; they are far too generous to serve as labels.

    Args:
        looks: By the track's number. A track without one is not measured, and its number means nothing.
        strangers: (track, track).
    """
    tracks = np.array(sorted(looks))
    cameras = np.array([looks[track].camera for track in tracks])
    vectors = unit(np.array([looks[track].vector for track in tracks]))
    similarities, together = vectors @ vectors.T, strangers[np.ix_(tracks, tracks)]
    unlike = np.zeros_like(together)
    for camera in np.unique(cameras):
        both_here = np.outer(cameras == camera, cameras == camera)
        if (both_here & together).any():
            unlike |= both_here & (similarities <= np.quantile(similarities[both_here & together], _UNLIKE_SHARE))

    groups: list[list[int]] = []
    person_of = np.zeros(len(strangers), np.intp)
    for row, track in enumerate(tracks):
        likeness = {}
        for person, members in enumerate(groups):
            first_here = next((member for member in members if cameras[member] == cameras[row]), members[0])
            if not together[row, members].any() and not unlike[row, first_here]:
                likeness[person] = float(similarities[row, first_here])
        if not likeness:
            groups.append([])
        person_of[track] = max(likeness, key=likeness.__getitem__, default=len(groups) - 1)
        groups[person_of[track]].append(row)
    return person_of
