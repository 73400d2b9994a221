"""CMC, mAP and mINP under the four rules that the public evaluators use."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reid_fast.data.dataset import Rule
from reid_fast.errors import ReidError

_MIN_CMC_LENGTH = 20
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
    return rank_rows(matrix, query_ids, gallery_ids, query_cameras, gallery_cameras, rule)


def rank_rows(
    rows: Iterable[NDArray[Any]],
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    query_cameras: ArrayLike | None,
    gallery_cameras: ArrayLike | None,
    rule: Rule,
) -> RankMetrics:
    """`rank_metrics` for distances that arrive a row at a time, so that the matrix need never exist."""
    if rule not in get_args(Rule):
        raise ReidError(f"There is no rule {rule!r}. Choose from {', '.join(get_args(Rule))}.")
    queries, gallery = np.asarray(query_ids), np.asarray(gallery_ids)
    if rule == "regdb":
        query_cameras, gallery_cameras = queries, gallery
    if np.shape(query_cameras) != queries.shape or np.shape(gallery_cameras) != gallery.shape:  # type: ignore[arg-type]
        raise ReidError(f"The {rule} rule needs cameras. Pass one for each query and each gallery image.")
    _, codes = np.unique(np.concatenate([queries, gallery]), return_inverse=True)
    queries, gallery, cameras = codes[: len(queries)], codes[len(queries) :], np.asarray(gallery_cameras)

    first_places, precisions, penalties = [], [], []
    for row, identity, camera in zip(rows, queries, np.asarray(query_cameras), strict=True):
        if np.isnan(row).any():
            raise ReidError("The distances contain NaN. Check the embeddings for zero or non-finite rows.")
        same = gallery == identity
        counted = _counted(rule, same, camera, cameras)
        hits = np.flatnonzero(same & counted)
        if not hits.size:
            continue
        # Whatever lies beyond the last hit changes no figure, and a good model leaves little before it.
        near = np.flatnonzero(counted & (row <= row[hits].max()))
        ranking = near[np.argsort(row[near], kind="stable")]
        places = np.flatnonzero(same[ranking])
        precisions.append(np.mean(np.arange(1, hits.size + 1) / (places + 1)))
        penalties.append(hits.size / (places[-1] + 1))
        ahead = ranking[: places[0]]
        first_places.append(len(set(gallery[ahead].tolist())) if rule in ("sysu", "llcm") else len(ahead))
    if not first_places:
        raise ReidError(NO_POSSIBLE_MATCH)
    firsts = np.bincount(first_places, minlength=max(len(gallery), _MIN_CMC_LENGTH))
    count = len(first_places)
    return RankMetrics(firsts.cumsum() / count, float(np.mean(precisions)), float(np.mean(penalties)), count)


def _counted(rule: Rule, same: NDArray[np.bool_], camera: Any, cameras: NDArray[Any]) -> NDArray[np.bool_]:
    """Which gallery images stay in one query's ranking."""
    if rule in ("market", "llcm"):
        return ~(same & (cameras == camera))
    if rule == "sysu" and camera == 3:  # cameras 2 and 3 watch the same room
        return np.asarray(cameras != 2)
    return np.ones_like(same)
