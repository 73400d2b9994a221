"""How strangers score against enrolled people, and the threshold that follows for a gallery of any size."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality

DEFAULT_RATE = 0.01


class Tail(msgspec.Struct, frozen=True):
    """At each of a pair's scores, the chance that a stranger's picture exceeds it against one enrolled person."""

    vectors: int  # that the person is enrolled with
    chance: list[float]
    low: list[float]  # the 95% interval
    high: list[float]


class Pair(msgspec.Struct, frozen=True):
    query: Modality
    enrolled: Modality
    comparisons: int  # ordered pairs of different people
    scores: list[float]  # rising
    tails: list[Tail]  # for 1, 2, 4 ... vectors


class Threshold(NamedTuple):
    score: float
    low: float  # the 95% interval of the rate that it gives
    high: float


class Calibration(msgspec.Struct, frozen=True):
    rate: float  # of false matches, per picture of an unenrolled person
    people: int
    pairs: list[Pair]
    min_height: dict[Modality, int]  # in pixels

    def thresholds(self, query: Modality, enrolled: Mapping[Modality, NDArray[np.intp]]) -> dict[Modality, Threshold]:
        """`enrolled` has each person's number of vectors, by modality. Raises if the data cannot support the rate.

        The chances of matching each person are added up, which errs on the safe side.
        """
        total, found = sum(map(len, enrolled.values())), {}
        for modality, counts in enrolled.items():
            pair = next((pair for pair in self.pairs if (pair.query, pair.enrolled) == (query, modality)), None)
            if pair is None:
                raise ReidError(
                    f"The calibration compared no {query} pictures with {modality} ones. Calibrate on data with both."
                )
            if self.rate * pair.comparisons < total:
                raise ReidError(
                    f"{self.people} held-out people cannot support a false-match rate of {100 * self.rate:.3g}% with "
                    f"{total:,} enrolled: the lowest is {100 * total / pair.comparisons:.3g}%. Calibrate with a higher "
                    f"--rate, or on at least {int(np.sqrt(total / self.rate)) + 2} people."
                )
            # Someone with more vectors than the largest tail covers counts as several people.
            levels = np.array([tail.vectors for tail in pair.tails])
            level = np.minimum(np.searchsorted(levels, counts), len(levels) - 1)
            people = np.bincount(level, np.ceil(counts / levels[level]), len(levels))
            chance, low, high = np.tensordot(people, [(t.chance, t.low, t.high) for t in pair.tails], 1)
            at = int(np.argmax(chance <= self.rate * len(counts) / total))  # nothing exceeds the last score
            found[modality] = Threshold(pair.scores[at], min(low[at], 1.0), min(high[at], 1.0))
        return found
