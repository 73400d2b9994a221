"""CMC, mAP and mINP under the four rules that the public evaluators use."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Rule

_MIN_CMC_LENGTH = 20
_DISTANCES_AT_ONCE = 1 << 18  # with their ranks they fit in the cache
NO_POSSIBLE_MATCH = (
    "No query has a possible match in the gallery. Give at least one test identity an image on each side: "
    "in both modalities, or under two cameras where there is one modality."
)


@dataclass(frozen=True)
class RankMetrics:
    """Fractions over the `queries` that have a possible match. `cmc[k - 1]` is rank-k, for k to 20 at least."""

    cmc: NDArray[np.float64]
    mean_ap: float
    mean_inp: float
    queries: int


def rank_metrics(
    distances: ArrayLike,
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    query_cameras: ArrayLike | None = None,
    gallery_cameras: ArrayLike | None = None,
    rule: Rule = "market",
) -> RankMetrics:
    """Score a (queries, gallery) matrix in which smaller is closer. Equal distances keep gallery order."""
    matrix = np.asarray(distances)
    expected = np.shape(query_ids) + np.shape(gallery_ids)
    if matrix.ndim != 2 or matrix.shape != expected:
        raise ReidError(f"The distances have shape {matrix.shape}. Pass one row per query: {expected}.")
    return rank_blocks([matrix], query_ids, gallery_ids, query_cameras, gallery_cameras, rule)


def rank_blocks(
    blocks: Iterable[NDArray[Any]],
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    query_cameras: ArrayLike | None,
    gallery_cameras: ArrayLike | None,
    rule: Rule,
) -> RankMetrics:
    """`rank_metrics` for distances that arrive some rows at a time, so that the matrix need never exist."""
    if rule not in get_args(Rule):
        raise ReidError(f"There is no rule {rule!r}. Choose from {', '.join(get_args(Rule))}.")
    queries, gallery = np.asarray(query_ids), np.asarray(gallery_ids)
    seen_by, known_by = (
        (queries, gallery) if rule == "regdb" else (np.asarray(query_cameras), np.asarray(gallery_cameras))
    )
    if (seen_by.shape, known_by.shape) != (queries.shape, gallery.shape):
        raise ReidError(f"The {rule} rule needs cameras. Pass one for each query and each gallery image.")
    if not queries.size or not gallery.size:
        raise ReidError(NO_POSSIBLE_MATCH)
    _, codes = np.unique(np.concatenate([gallery, queries]), return_inverse=True)
    gallery, queries = np.split(codes.astype(np.int32), [len(gallery)])

    results, done, step = [], 0, max(_DISTANCES_AT_ONCE // len(gallery), 1)
    for block in blocks:
        for part in (block[start : start + step] for start in range(0, len(block), step)):
            rows = slice(done, done + len(part))
            results.append(_rank(part, queries[rows, None], gallery, seen_by[rows, None], known_by, rule))
            done += len(part)
    first_places, precisions, penalties = map(np.concatenate, zip(*results, strict=True))
    if not first_places.size:
        raise ReidError(NO_POSSIBLE_MATCH)
    firsts = np.bincount(first_places, minlength=max(len(gallery), _MIN_CMC_LENGTH))
    count = len(first_places)
    return RankMetrics(firsts.cumsum() / count, float(precisions.mean()), float(penalties.mean()), count)


def _rank(
    distances: NDArray[Any],
    queries: NDArray[Any],
    gallery: NDArray[Any],
    seen_by: NDArray[Any],
    known_by: NDArray[Any],
    rule: Rule,
) -> tuple[NDArray[Any], ...]:
    """First place (from 0), AP and INP of each query that has a possible match."""
    if np.isnan(distances).any():
        raise ReidError("The distances contain NaN. Check the embeddings for zero or non-finite rows.")
    order = np.argsort(distances, axis=1)
    same = gallery[order] == queries
    # The stable sort is several times slower, and matters only where a hit ties with a miss.
    rows, at = np.nonzero(same[:, 1:] != same[:, :-1])
    tied = np.unique(rows[distances[rows, order[rows, at]] == distances[rows, order[rows, at + 1]]])
    order[tied] = np.argsort(distances[tied], axis=1, kind="stable")
    people = gallery[order]
    same = people == queries

    if rule == "sysu":  # cameras 2 and 3 watch the same room
        counted = ~((seen_by == 3) & (known_by == 2)[order])
    else:
        counted = np.ones_like(same) if rule == "regdb" else ~(same & (known_by[order] == seen_by))
    rows, at = np.nonzero(same & counted)
    places = counted.cumsum(axis=1, dtype=np.int32)[rows, at]
    matched, first, hits = np.unique(rows, return_index=True, return_counts=True)
    nth = np.arange(len(rows)) - np.repeat(first, hits) + 1
    precisions = np.bincount(rows, nth / places, len(same))[matched] / hits

    first_places = places[first] - 1
    if rule in ("sysu", "llcm"):
        ahead, column = np.nonzero(counted[matched] & (np.arange(len(gallery)) < at[first, None]))
        met = np.zeros((len(matched), gallery.max() + 1), bool)
        met[ahead, people[matched[ahead], column]] = True
        first_places = met.sum(axis=1)
    return first_places, precisions, hits / places[first + hits - 1]
