"""CMC, mAP and mINP under the four rules that the public evaluators use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reid_fast.core.errors import ReidError
from reid_fast.data.dataset import Rule

_MIN_CMC_LENGTH = 20
_DISTANCES_AT_ONCE = 1 << 18  # so that they and their ranks stay in the processor's cache
NO_POSSIBLE_MATCH = (
    "No query has a possible match in the gallery. Give at least one test identity an image on each side: "
    "in both modalities, or under two cameras where there is one modality."
)


@dataclass(frozen=True)
class RankMetrics:
    """The scores of a ranking, as fractions.

    Args:
        cmc: The cumulative matching characteristic: `cmc[k - 1]` is rank-k, for k to 20 at least.
        mean_ap: The mean average precision.
        mean_inp: The mean inverse negative penalty: a query's number of true matches over the place of its last one.
        queries: How many queries have a possible match. The others are not scored.
    """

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
    """Score a ranking as the public evaluators do. Equal distances keep the gallery's order.

    Args:
        distances: (queries, gallery), in which smaller is closer.
        query_ids: Each query's identity, as numbers or strings.
        gallery_ids: Each gallery image's identity.
        query_cameras: Each query's camera. Only `regdb` needs no cameras; `sysu` needs SYSU-MM01's numbers, 1 to 6.
        gallery_cameras: Each gallery image's camera.
        rule: What a query's ranking leaves out. `market` and `llcm`: its own identity under its own camera. `sysu`:
            camera 2, for a query from camera 3. `regdb`: nothing. With `sysu` and `llcm` the CMC counts each identity
            once, and otherwise each image.
    """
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
    comparable: Callable[[slice], NDArray[np.bool_]] | None = None,
) -> RankMetrics:
    """`rank_metrics` for distances that arrive some rows at a time, so that the matrix need never exist.

    `comparable` narrows the rule: for some of the queries, it says which gallery images their rankings may count.
    """
    if rule not in get_args(Rule):
        raise ReidError(f"There is no rule {rule!r}. Choose from {', '.join(get_args(Rule))}.")
    query_ids, gallery_ids = np.asarray(query_ids), np.asarray(gallery_ids)
    if rule == "regdb":  # it looks at no cameras
        query_cameras, gallery_cameras = np.zeros(query_ids.shape), np.zeros(gallery_ids.shape)
    query_cameras, gallery_cameras = np.asarray(query_cameras), np.asarray(gallery_cameras)
    if query_cameras.shape != query_ids.shape or gallery_cameras.shape != gallery_ids.shape:
        raise ReidError(f"The {rule} rule needs cameras. Pass one for each query and each gallery image.")
    if not query_ids.size or not gallery_ids.size:
        raise ReidError(NO_POSSIBLE_MATCH)
    _, codes = np.unique(np.concatenate([gallery_ids, query_ids]), return_inverse=True)
    gallery, queries = np.split(codes.astype(np.int32), [len(gallery_ids)])

    results = []
    done = 0
    rows_at_once = max(_DISTANCES_AT_ONCE // len(gallery), 1)
    for block in blocks:
        for start in range(0, len(block), rows_at_once):
            part = block[start : start + rows_at_once]
            rows = slice(done, done + len(part))
            labels = queries[rows, None], gallery, query_cameras[rows, None], gallery_cameras
            results.append(_rank(part, *labels, rule, comparable(rows) if comparable else None))
            done += len(part)
    first_places, precisions, penalties = map(np.concatenate, zip(*results, strict=True))
    if not first_places.size:
        raise ReidError(NO_POSSIBLE_MATCH)
    firsts = np.bincount(first_places, minlength=max(len(gallery), _MIN_CMC_LENGTH))
    count = len(first_places)
    return RankMetrics(firsts.cumsum() / count, float(precisions.mean()), float(penalties.mean()), count)


def _rank(
    distances: NDArray[Any],
    query_ids: NDArray[Any],
    gallery_ids: NDArray[Any],
    query_cameras: NDArray[Any],
    gallery_cameras: NDArray[Any],
    rule: Rule,
    comparable: NDArray[np.bool_] | None,
) -> tuple[NDArray[Any], ...]:
    """The first match's place (from 0), AP and INP of each query that has a possible match.

    The queries' identities and cameras are columns, (queries, 1), and identities are small whole numbers.
    """
    order = _sorted_order(distances, query_ids, gallery_ids)
    ranked_ids = gallery_ids[order]
    same = ranked_ids == query_ids
    if rule == "sysu":  # cameras 2 and 3 watch the same room
        counted = ~((query_cameras == 3) & (gallery_cameras == 2)[order])
    elif rule == "regdb":
        counted = np.ones_like(same)
    else:
        counted = ~(same & (gallery_cameras[order] == query_cameras))
    if comparable is not None:
        counted &= np.take_along_axis(comparable, order, axis=1)

    # One entry for each true match, ordered by query and then by rank.
    rows, columns = np.nonzero(same & counted)
    places = counted.cumsum(axis=1, dtype=np.int32)[rows, columns]  # from 1, among the images that count
    matched, first_entry, match_counts = np.unique(rows, return_index=True, return_counts=True)
    matches_so_far = np.arange(len(rows)) - np.repeat(first_entry, match_counts) + 1
    precisions = np.bincount(rows, matches_so_far / places, len(same))[matched] / match_counts
    last_places = places[first_entry + match_counts - 1]

    first_places = places[first_entry] - 1
    if rule in ("sysu", "llcm"):  # count the identities ahead of the first match, not the images
        before_first = np.arange(len(gallery_ids)) < columns[first_entry, None]
        query, column = np.nonzero(counted[matched] & before_first)
        is_ahead = np.zeros((len(matched), gallery_ids.max() + 1), bool)
        is_ahead[query, ranked_ids[matched[query], column]] = True
        first_places = is_ahead.sum(axis=1)
    return first_places, precisions, match_counts / last_places


def _sorted_order(distances: NDArray[Any], query_ids: NDArray[Any], gallery_ids: NDArray[Any]) -> NDArray[np.intp]:
    """Each row's columns from nearest to farthest.

    A stable sort is several times slower, so it is used only for rows in which a true match ties with a false one.
    """
    if np.isnan(distances).any():
        raise ReidError("The distances contain NaN. Check the embeddings for zero or non-finite rows.")
    order = np.argsort(distances, axis=1)
    same = gallery_ids[order] == query_ids
    rows, places = np.nonzero(same[:, 1:] != same[:, :-1])
    is_tie = distances[rows, order[rows, places]] == distances[rows, order[rows, places + 1]]
    tied_rows = np.unique(rows[is_tie])
    order[tied_rows] = np.argsort(distances[tied_rows], axis=1, kind="stable")
    return order
