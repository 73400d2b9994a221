"""Running a data set's protocols on a model, with each image embedded once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.progress import progress
from reid_fast.core.types import Color, Vectors
from reid_fast.data.dataset import Protocol, Sample
from reid_fast.data.tracks import can_be_scored
from reid_fast.embedder import Embedder
from reid_fast.evaluation.metrics import NO_POSSIBLE_MATCH, rank_blocks
from reid_fast.evaluation.tracks import NO_COMPARABLE_TRACKS, ComparableTracks

_IMAGES_PER_UPDATE = 512
_DISTANCES_PER_BLOCK = 1 << 26


@dataclass(frozen=True)
class Scores:
    """One protocol's figures as fractions, averaged over its trials."""

    protocol: str
    rule: str
    trials: int
    queries: int
    rank1: float
    rank5: float
    rank10: float
    rank20: float
    mean_ap: float
    mean_inp: float
    _: KW_ONLY
    cmc: list[float]  # rank-1 to rank-20
    reranked: bool


def embed_samples(model: Embedder, samples: Sequence[Sample], color: Color = "rgb") -> Vectors:
    """A row for each sample, with progress shown. `color` is as for `Embedder.embed`."""
    vectors = np.empty((len(samples), model.dimension), np.float32)
    with progress("Embedding", len(samples)) as report:
        for start in range(0, len(samples), _IMAGES_PER_UPDATE):
            part = samples[start : start + _IMAGES_PER_UPDATE]
            vectors[start : start + len(part)] = model.embed([s.path for s in part], [s.modality for s in part], color)
            report(start + len(part), "")
    return vectors


def samples_of(protocols: Sequence[Protocol]) -> list[Sample]:
    """Every image that the protocols use, once."""
    return list(dict.fromkeys(sample for images in _image_lists(protocols).values() for sample in images))


def _image_lists(protocols: Sequence[Protocol]) -> dict[int, Sequence[Sample]]:
    """The query and gallery lists by `id`. Trials share their query list, which is then handled once."""
    return {id(images): images for protocol in protocols for t in protocol.trials for images in (t.query, t.gallery)}


def evaluate(model: Embedder, protocols: Sequence[Protocol], rerank: bool = False) -> list[Scores]:
    """The scores of each protocol.

    Args:
        model: A loaded run or bundle.
        protocols: Those of a data set, or some of them.
        rerank: Follow the scores with each protocol's again, after k-reciprocal re-ranking.
    """
    require_matchable(protocols)
    vectors = embed_samples(model, samples_of(protocols))
    return score(protocols, vectors) + (score(protocols, vectors, rerank=True) if rerank else [])


def require_matchable(protocols: Sequence[Protocol]) -> None:
    """Refuse protocols that cannot be scored, before time is spent on embedding."""
    if not protocols:
        raise ReidError("The data set has no test images. Add a test folder with identities not trained on.")
    if not all(map(matchable, protocols)):
        raise ReidError(NO_POSSIBLE_MATCH if protocols[0].seen_together is None else NO_COMPARABLE_TRACKS)


def matchable(protocol: Protocol) -> bool:
    """Whether any query has a possible match. It needs no embeddings."""
    trial = protocol.trials[0]
    if protocol.seen_together is not None:
        return can_be_scored(trial, protocol.seen_together)
    cameras = defaultdict(set)
    for sample in trial.gallery:
        cameras[sample.identity].add(sample.camera)
    any_camera = protocol.rule not in ("market", "llcm")
    return any(any_camera or camera != query.camera for query in trial.query for camera in cameras[query.identity])


class _Labels(NamedTuple):
    """A query list or a gallery as arrays: each image's row in the embeddings, its identity and its camera."""

    rows: NDArray[np.intp]
    identities: NDArray[np.intp]
    cameras: NDArray[np.intp]


def score(protocols: Sequence[Protocol], vectors: Vectors, rerank: bool = False) -> list[Scores]:
    """Score embeddings that are in the order of `samples_of(protocols)`."""
    row_of: dict[Sample, int] = {}
    code_of: dict[str, int] = {}
    labels_of = {
        key: _Labels(
            np.array([row_of.setdefault(sample, len(row_of)) for sample in images], np.intp),
            np.array([code_of.setdefault(sample.identity, len(code_of)) for sample in images], np.intp),
            np.array([sample.camera for sample in images], np.intp),
        )
        for key, images in _image_lists(protocols).items()
    }
    results = []
    for protocol in protocols:
        trials = []
        for trial in protocol.trials:
            query, gallery = labels_of[id(trial.query)], labels_of[id(trial.gallery)]
            blocks = (_reranked if rerank else _distances)(vectors, query.rows, gallery.rows)
            labels = query.identities, gallery.identities, query.cameras, gallery.cameras
            comparable = None if protocol.seen_together is None else ComparableTracks(trial, protocol.seen_together)
            trials.append(rank_blocks(blocks, *labels, protocol.rule, comparable))
        figures = np.mean([[*m.cmc[[0, 4, 9, 19]], m.mean_ap, m.mean_inp] for m in trials], axis=0).tolist()
        cmc = np.mean([m.cmc[:20] for m in trials], axis=0).tolist()
        name = f"{protocol.name}, re-ranked" if rerank else protocol.name
        results.append(Scores(name, protocol.rule, len(trials), trials[0].queries, *figures, cmc=cmc, reranked=rerank))
    return results


def _take(vectors: Vectors, rows: NDArray[np.intp]) -> Vectors:
    """`vectors[rows]`, without a copy where the rows are consecutive, as those of a large gallery are."""
    return vectors[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else vectors[rows]


def _distances(vectors: Vectors, query: NDArray[np.intp], gallery: NDArray[np.intp]) -> Iterator[Vectors]:
    gallery_vectors = _take(vectors, gallery)
    block = max(_DISTANCES_PER_BLOCK // len(gallery), 1)
    for start in range(0, len(query), block):
        similarities = _take(vectors, query[start : start + block]) @ gallery_vectors.T
        yield np.negative(similarities, out=similarities)


def _reranked(vectors: Vectors, query: NDArray[np.intp], gallery: NDArray[np.intp]) -> Iterator[Vectors]:
    """Re-ranked distances, for which only this trial's images serve as neighbours."""
    from reid_fast.evaluation.rerank import reranked_distances

    used, rows = np.unique(np.concatenate([query, gallery]), return_inverse=True)
    return reranked_distances(_take(vectors, used), rows[: len(query)], rows[len(query) :])
