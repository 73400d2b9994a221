"""A gallery in memory, as of one commit: who is closest, and whether that is close enough."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors
from reid_fast.formats.calibration import Calibration, Threshold
from reid_fast.onboard.gallery.index import Index

logger = logging.getLogger(__name__)


class Match(NamedTuple):
    name: str
    score: float  # the cosine with that person's closest vector
    accepted: bool  # whether it passes the calibrated threshold; never, where there is none


class Snapshot:
    def __init__(self, indexes: Mapping[Modality, Index], calibration: Calibration | None, checksum: str) -> None:
        self.indexes = {modality: index for modality, index in indexes.items() if index.size}
        self.calibration, self.checksum = calibration, checksum
        self._limits: dict[Modality, dict[Modality, float]] = {}

    def thresholds(self, query: Modality, calibration: Calibration) -> dict[Modality, Threshold]:
        return calibration.thresholds(query, {modality: index.counts() for modality, index in self.indexes.items()})

    def search(self, queries: Vectors, modality: Modality, k: int) -> list[list[Match]]:
        """Each enrolled modality has its own threshold, so accepted matches come first, whatever their scores."""
        limits, found = self._limits_for(modality), [list[Match]() for _ in queries]
        for enrolled, index in self.indexes.items():
            limit = limits.get(enrolled, float("inf"))
            for matches, people in zip(found, index.search(queries, k), strict=True):
                matches += [Match(name, score, score > limit) for name, score in people]
        return [_best_of_each(matches)[:k] for matches in found] if len(self.indexes) > 1 else found

    def _limits_for(self, modality: Modality) -> dict[Modality, float]:
        if self.calibration and modality not in self._limits:
            try:
                self._limits[modality] = {of: t.score for of, t in self.thresholds(modality, self.calibration).items()}
            except ReidError as error:
                self._limits[modality] = {}
                logger.warning(f"No {modality} match is accepted. {error}")
        return self._limits.get(modality, {})


def _best_of_each(matches: list[Match]) -> list[Match]:
    best: dict[str, Match] = {}
    for match in sorted(matches, key=lambda match: (not match.accepted, -match.score)):
        best.setdefault(match.name, match)
    return list(best.values())
