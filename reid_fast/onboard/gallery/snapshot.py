"""A gallery in memory: each person's score for a query, and whether that score is high enough."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Modality, Vectors
from reid_fast.formats.calibration import Calibration, Threshold

logger = logging.getLogger(__name__)

_VECTORS_PER_TILE = 4096
_NOVELTY_SAMPLE = 4096  # enrolled vectors
_MAX_NOVELTY = 4  # deviations, at which nothing is accepted any more
# Another infrared camera may be another kind of sensor, to which everyone is one bright shape. So trust ends sooner,
# and abruptly, so as to cost little on the calibrated cameras.
_MAX_INFRARED_NOVELTY, _ABRUPTNESS = 1.0, 4
_SCORES_PER_BLOCK = 1 << 22  # queries times people: bounds the memory that a search takes


class Match(NamedTuple):
    """An enrolled person, as compared with one query."""

    name: str
    score: float  # the cosine with that person's closest vector
    accepted: bool  # whether it passes the calibrated threshold; never, where there is none
    reason: str | None = None  # why not: "no threshold", "below threshold" or "unfamiliar camera"


class _Tile(NamedTuple):
    """A few thousand vectors, grouped by person. A tile never changes, so any thread may read it."""

    columns: Vectors  # (D, N): BLAS multiplies a few queries by columns up to twice as fast as by rows
    people: NDArray[np.intp]  # the number of each group's person
    starts: NDArray[np.intp]  # each group's first column
    counts: NDArray[np.intp]  # and its length


class VectorIndex:
    """The vectors that have been read from a gallery's file so far."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}  # of the people, from 0 in order of enrolment
        self.tiles: dict[Modality, list[_Tile]] = {}

    def extend(self, names: Sequence[str], vectors: Vectors, modality: Modality) -> None:
        """Add (N, D) vectors, each with its person's name."""
        owners = np.array([self.numbers.setdefault(name, len(self.numbers)) for name in names], np.intp)
        tiles = self.tiles.setdefault(modality, [])
        if tiles and tiles[-1].columns.shape[1] < _VECTORS_PER_TILE:
            unfilled = tiles.pop()
            owners = np.concatenate([np.repeat(unfilled.people, unfilled.counts), owners])
            vectors = np.concatenate([unfilled.columns.T, vectors])
        for start in range(0, len(owners), _VECTORS_PER_TILE):
            rows = start + np.argsort(owners[start : start + _VECTORS_PER_TILE])
            people, starts, counts = np.unique(owners[rows], return_index=True, return_counts=True)
            tiles.append(_Tile(np.ascontiguousarray(vectors[rows].T), people, starts, counts))


class Snapshot:
    """A gallery as of one commit. Later changes to the file or the index do not reach it."""

    def __init__(self, index: VectorIndex, calibration: Calibration | None, checksum: str) -> None:
        self.calibration, self.checksum = calibration, checksum
        self.names, self.numbers = list(index.numbers), dict(index.numbers)
        self._tiles = {modality: tuple(tiles) for modality, tiles in index.tiles.items()}
        self._thresholds: dict[Modality, dict[Modality, Threshold]] = {}
        self._enrolled_novelty: dict[Modality, float] = {}
        self.counts = {modality: np.zeros(len(self.names), np.intp) for modality in self._tiles}  # of vectors
        for modality, tiles in self._tiles.items():
            for tile in tiles:
                self.counts[modality][tile.people] += tile.counts

    def thresholds(self, query: Modality) -> dict[Modality, Threshold]:
        """For queries of one modality, by the modality enrolled. For each that has none, the reason is logged once."""
        if self.calibration and query not in self._thresholds:
            reasons = self.calibration.unsupported(query, self.counts)
            for enrolled, reason in reasons.items():
                logger.warning(f"No match of {query} with {enrolled} pictures is accepted. {reason}")
            has_any = len(reasons) < len(self.counts)
            self._thresholds[query] = self.calibration.thresholds(query, self.counts) if has_any else {}
        return self._thresholds.get(query, {})

    def scores(self, queries: Vectors, enrolled: Modality) -> Vectors:
        """(queries, people): the product with each person's closest `enrolled` vector, or -inf if they have none."""
        best = np.full((len(queries), len(self.names)), -np.inf, np.float32)
        for tile in self._tiles[enrolled]:
            scores = queries @ tile.columns
            if len(tile.people) < scores.shape[1]:
                scores = np.maximum.reduceat(scores, tile.starts, axis=1)
            best[:, tile.people] = np.maximum(best[:, tile.people], scores)
        return best

    def novelty(self, vectors: Vectors, modality: Modality) -> Vectors:
        """How unlike the calibration's pictures each unit vector is, in deviations: 0 on average for its cameras."""
        subspace = self.calibration.subspaces.get(modality) if self.calibration else None
        return subspace.novelty(vectors) if subspace else np.zeros(len(vectors), np.float32)

    def caution(self, query_novelty: float, query: Modality, enrolled: Modality) -> float:
        """The share of the threshold's cosine distance within which a match is still accepted: 1 on known cameras.

        A model sees pictures from an unfamiliar camera as alike, so strangers score higher than they were measured to.
        The enrolled vectors count double, as their mean says more about a camera than one query does.
        """
        if enrolled not in self._enrolled_novelty:
            step = 1 + self.counts[enrolled].sum() // _NOVELTY_SAMPLE
            sample = np.concatenate([tile.columns.T[::step] for tile in self._tiles[enrolled]])
            self._enrolled_novelty[enrolled] = float(self.novelty(sample, enrolled).mean())
        novelty = (query_novelty + 2 * self._enrolled_novelty[enrolled]) / 3
        if query == enrolled == "visible":
            return caution_for(novelty)
        of_infrared_side = query_novelty if query == "infrared" else self._enrolled_novelty[enrolled]
        infrared_novelty = novelty if query == enrolled else of_infrared_side
        infrared_caution = 1 - min(max(infrared_novelty / _MAX_INFRARED_NOVELTY, 0), 1) ** _ABRUPTNESS
        return min(caution_for(novelty), infrared_caution)

    def search(self, queries: Vectors, modality: Modality, k: int) -> list[list[Match]]:
        """The best `k` people for each query. Accepted matches come first, as each modality has its own threshold."""
        block = max(_SCORES_PER_BLOCK // max(len(self.names), _VECTORS_PER_TILE), 1)
        parts = (queries[start : start + block] for start in range(0, len(queries), block))
        return [matches for part in parts for matches in self._search_block(part, modality, k)]

    def _search_block(self, queries: Vectors, modality: Modality, k: int) -> list[list[Match]]:
        thresholds, novelties = self.thresholds(modality), self.novelty(queries, modality).tolist()
        found: list[list[Match]] = [[] for _ in queries]
        for enrolled in self._tiles:
            threshold, candidates = thresholds.get(enrolled), _highest(self.scores(queries, enrolled), k)
            for matches, novelty, people in zip(found, novelties, candidates, strict=True):
                caution = self.caution(novelty, modality, enrolled)
                for person, score in people:
                    reason = _refusal(score, threshold, caution)
                    matches.append(Match(self.names[person], score, reason is None, reason))
        return [_best_of_each(matches)[:k] for matches in found]


def caution_for(novelty: float) -> float:
    """The share of a calibrated distance that is safe for pictures of this novelty."""
    return min(max(1 - novelty / _MAX_NOVELTY, 0), 1)


def _refusal(score: float, threshold: Threshold | None, caution: float) -> str | None:
    if threshold is None:
        return "no threshold"
    if score <= threshold.score:
        return "below threshold"
    return "unfamiliar camera" if max(1 - score, 0) >= caution * (1 - threshold.score) else None


def _highest(scores: Vectors, k: int) -> list[list[tuple[int, float]]]:
    """The columns and values of each row's `k` highest finite scores, in no order."""
    k = min(k, scores.shape[1])
    columns = np.argpartition(scores, -k, axis=1)[:, -k:]
    rows = zip(columns.tolist(), np.take_along_axis(scores, columns, axis=1).tolist(), strict=True)
    return [[(column, value) for column, value in zip(*row, strict=True) if value > -np.inf] for row in rows]


def _best_of_each(matches: list[Match]) -> list[Match]:
    best: dict[str, Match] = {}
    for match in sorted(matches, key=lambda match: (not match.accepted, -match.score, match.name)):
        best.setdefault(match.name, match)
    return list(best.values())
