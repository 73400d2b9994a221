"""Finding a photo's person among a record's tracks, from the stored vectors alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reid_fast.core.types import Modality, Vectors
from reid_fast.onboard.record.history import histories_of, last_of
from reid_fast.onboard.record.reader import Record


class TrackMatch(NamedTuple):
    """A track as one camera saw it, compared with one query. It is a lead, and no claim."""

    track: int
    modality: Modality
    score: float  # the cosine with the mean vector of the track's closest interval
    name: str | None  # that the track had in that interval
    time: float  # that interval's start. The clock and the position belong to it
    clock: str | None
    drone_latitude: float | None
    drone_longitude: float | None
    first_seen: float
    last_seen: float


def search_record(record: Record, queries: Vectors, modalities: Sequence[Modality], top: int) -> list[list[TrackMatch]]:
    """For each query, the closest tracks in each camera in turn, best first.

    Cameras are ranked apart: across modalities, the right person scores lower than strangers do within one.

    Args:
        record: The tracks.
        queries: (N, D) rows from a model with the record's weights.
        modalities: The cameras to look in.
        top: How many tracks to give for each query and camera.
    """
    intervals = record.intervals()
    histories = histories_of(intervals.values())
    column_of = {history.track: column for column, history in enumerate(histories)}
    columns = {number: column_of[interval.track] for number, interval in intervals.items()}
    found: list[list[TrackMatch]] = [[] for _ in queries]
    for modality in modalities:
        scores, closest = _best_intervals(record, queries, modality, columns, len(histories))
        for matches, own_scores, own_closest in zip(found, scores, closest, strict=True):
            ranked = np.argsort(-own_scores, kind="stable")[:top]
            for column in ranked[np.isfinite(own_scores[ranked])]:
                best, whole = intervals[own_closest[column]], histories[column].intervals
                seen = whole[0].start, last_of(whole).end
                score = min(float(own_scores[column]), 1.0)
                matches.append(TrackMatch(best.track, modality, score, best.name, best.start, *best.fix, *seen))
    return found


def _best_intervals(
    record: Record, queries: Vectors, modality: Modality, columns: dict[int, int], tracks: int
) -> tuple[Vectors, np.ndarray]:
    """(queries, tracks): the highest score, and its interval's number. `columns` gives each interval's track."""
    best = np.full((tracks, len(queries)), -np.inf, np.float32)
    closest = np.zeros(best.shape, np.int64)
    for numbers, vectors in record.vectors(modality):
        for number, scores in zip(numbers, vectors @ queries.T, strict=True):
            if (column := columns.get(number)) is not None:  # a recorder may have added intervals meanwhile
                is_better = scores > best[column]
                best[column, is_better], closest[column, is_better] = scores[is_better], number
    return best.T, closest.T
