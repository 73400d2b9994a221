"""How strangers score against enrolled people, and the threshold that follows for a gallery of any size."""

from bisect import bisect_left
from collections.abc import Mapping
from operator import neg
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors

DEFAULT_RATE = 0.01
_ROUNDING = 1e-5  # squared distances below this are float32 noise

# For each enrolled modality, every person's number of vectors in it, which may be 0. The people are in one order.
VectorCounts = Mapping[Modality, NDArray[np.intp]]


class Tail(msgspec.Struct, frozen=True):
    """At each of a pair's scores, the chance that a stranger's picture exceeds it against one enrolled person."""

    vectors: int  # how many the person is enrolled with
    chance: list[float]
    low: list[float]  # the 95% interval of the chance
    high: list[float]


class Pair(msgspec.Struct, frozen=True):
    """Strangers' scores for queries of one modality against enrolled vectors of one modality."""

    query: Modality
    enrolled: Modality
    comparisons: int  # ordered pairs of different people
    scores: list[float]  # rising, from the median
    tails: list[Tail]  # for 1, 2, 4 ... vectors

    def score_exceeded_by(self, share: float) -> float:
        """The score that this share, at most a half, of the comparisons of two strangers' pictures exceeds."""
        rank = bisect_left(self.tails[0].chance, -share, key=neg)
        return self.scores[min(rank, len(self.scores) - 1)]


class Subspace(msgspec.Struct, frozen=True):
    """Where the calibration's vectors of one modality lie. Other cameras' vectors stray further from it."""

    mean: bytes  # D little-endian float32 values
    axes: bytes  # and D for each principal component
    usual: float  # the mean log squared distance from it, of people who were left out of the fit
    deviation: float

    def novelty(self, vectors: Vectors) -> Vectors:
        """For each unit vector, by how many deviations it lies further out than is usual on the calibrated cameras."""
        centred = vectors - np.frombuffer(self.mean, "<f4")
        along_axes = centred @ np.frombuffer(self.axes, "<f4").reshape(-1, centred.shape[1]).T
        outside = np.square(centred).sum(axis=1) - np.square(along_axes).sum(axis=1)
        return (np.log(np.maximum(outside, _ROUNDING)) - self.usual) / self.deviation


class Threshold(NamedTuple):
    """The score above which a match is accepted."""

    score: float
    low: float  # the 95% interval of the false-match rate that it gives
    high: float


class Calibration(msgspec.Struct, frozen=True):
    """A false-match rate, and the measurements on held-out people that turn it into thresholds."""

    rate: float  # of false matches, per picture of an unenrolled person
    people: int  # how many were measured
    pairs: list[Pair]  # empty once a gallery has moved to other weights, where only the rate still holds
    min_height: dict[Modality, int]  # in pixels
    from_validation: bool = False  # measured on the run's validation people, not on data that the user gave
    subspaces: dict[Modality, Subspace] = {}  # an older calibration has none, and takes every camera for its own

    def unsupported(self, query: Modality, counts: VectorCounts) -> dict[Modality, str]:
        """The enrolled modalities for which the measurements give no threshold, each with the cause and remedy."""
        people, reasons = np.count_nonzero(sum(counts.values())), {}
        for enrolled in counts:
            pair = self.pair(query, enrolled)
            if not self.pairs:
                reasons[enrolled] = (
                    f"The false-match rate of {100 * self.rate:.3g}% was calibrated for other weights. "
                    "Measure it again with: reid-fast gallery calibrate"
                )
            elif pair is None:
                reasons[enrolled] = (
                    f"The calibration compared no {query} pictures with {enrolled} ones. Calibrate on data with both."
                )
            elif self.rate * pair.comparisons < people:
                reasons[enrolled] = (
                    f"{self.people} held-out people cannot support a false-match rate of {100 * self.rate:.3g}% with "
                    f"{people:,} enrolled: the lowest is {100 * people / pair.comparisons:.3g}%. Calibrate with a "
                    f"higher --rate, or on at least {int(np.sqrt(people / self.rate)) + 2} people."
                )
        return reasons

    def thresholds(self, query: Modality, counts: VectorCounts) -> dict[Modality, Threshold]:
        """The threshold for each enrolled modality that the measurements support. Raises if they support none.

        The modalities share the rate in proportion to their people. The chances of matching each person are added
        up, which errs on the safe side.
        """
        reasons = self.unsupported(query, counts)
        supported = {enrolled: each[each > 0] for enrolled, each in counts.items() if enrolled not in reasons}
        if reasons and not supported:
            raise ReidError(next(iter(reasons.values())))
        total = sum(map(len, supported.values()))
        return {
            pair.enrolled: _threshold(pair, supported[pair.enrolled], self.rate * len(supported[pair.enrolled]) / total)
            for pair in self.pairs
            if pair.query == query and pair.enrolled in supported
        }

    def pair(self, query: Modality, enrolled: Modality) -> Pair | None:
        """The measurements for these two modalities, if any were made."""
        return next((pair for pair in self.pairs if (pair.query, pair.enrolled) == (query, enrolled)), None)


def _threshold(pair: Pair, counts: NDArray[np.intp], rate: float) -> Threshold:
    """Someone with more vectors than the largest tail covers counts as several people."""
    tail_sizes = np.array([tail.vectors for tail in pair.tails])
    tail_of_person = np.minimum(np.searchsorted(tail_sizes, counts), len(tail_sizes) - 1)
    people_per_tail = np.bincount(tail_of_person, np.ceil(counts / tail_sizes[tail_of_person]), len(tail_sizes))
    chance, low, high = np.tensordot(people_per_tail, [(tail.chance, tail.low, tail.high) for tail in pair.tails], 1)
    first_safe = int(np.argmax(chance <= rate))  # there is one, as no stranger exceeded the last score
    return Threshold(pair.scores[first_safe], min(low[first_safe], 1.0), min(high[first_safe], 1.0))
