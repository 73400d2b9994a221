"""Running a data set's protocols on a model, with each image embedded once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reid_fast.data.dataset import Protocol, Sample, Trial
from reid_fast.errors import ReidError
from reid_fast.evaluation.metrics import NO_POSSIBLE_MATCH, rank_rows
from reid_fast.progress import progress
from reid_fast.runtime.embedder import Embedder, Vectors

_IMAGES_PER_UPDATE = 128
_DISTANCES_PER_BLOCK = 1 << 25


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


def embed_samples(model: Embedder, samples: Sequence[Sample]) -> Vectors:
    vectors = np.empty((len(samples), model.dimension), np.float32)
    with progress("Embedding", len(samples)) as report:
        for start in range(0, len(samples), _IMAGES_PER_UPDATE):
            part = samples[start : start + _IMAGES_PER_UPDATE]
            vectors[start : start + len(part)] = model.embed([s.path for s in part], [s.modality for s in part])
            report(start + len(part), "")
    return vectors


def samples_of(protocols: Sequence[Protocol]) -> list[Sample]:
    """Every image that the protocols use, once."""
    trials = [trial for protocol in protocols for trial in protocol.trials]
    return list(dict.fromkeys(sample for trial in trials for sample in (*trial.query, *trial.gallery)))


def evaluate(model: Embedder, protocols: Sequence[Protocol]) -> list[Scores]:
    require_matchable(protocols)
    return score(protocols, embed_samples(model, samples_of(protocols)))


def require_matchable(protocols: Sequence[Protocol]) -> None:
    if not protocols:
        raise ReidError("The data set has no test images. Add a test folder with identities not trained on.")
    if not all(map(matchable, protocols)):
        raise ReidError(NO_POSSIBLE_MATCH)


def matchable(protocol: Protocol) -> bool:
    """Whether any query has a possible match, known before anything is embedded."""
    trial = protocol.trials[0]
    cameras = defaultdict(set)
    for sample in trial.gallery:
        cameras[sample.identity].add(sample.camera)
    any_camera = protocol.rule not in ("market", "llcm")
    return any(any_camera or camera != query.camera for query in trial.query for camera in cameras[query.identity])


def score(protocols: Sequence[Protocol], vectors: Vectors) -> list[Scores]:
    """Score embeddings that are in the order of `samples_of(protocols)`."""
    row_of = {sample: row for row, sample in enumerate(samples_of(protocols))}

    def distances(trial: Trial) -> Iterator[Vectors]:
        query, gallery = (vectors[[row_of[s] for s in side]] for side in (trial.query, trial.gallery))
        block = max(_DISTANCES_PER_BLOCK // len(gallery), 1)
        for start in range(0, len(query), block):
            yield from -query[start : start + block] @ gallery.T

    results = []
    for protocol in protocols:
        trials = [
            rank_rows(
                distances(trial),
                [s.identity for s in trial.query],
                [s.identity for s in trial.gallery],
                [s.camera for s in trial.query],
                [s.camera for s in trial.gallery],
                protocol.rule,
            )
            for trial in protocol.trials
        ]
        figures = np.mean([[*m.cmc[[0, 4, 9, 19]], m.mean_ap, m.mean_inp] for m in trials], axis=0)
        results.append(Scores(protocol.name, protocol.rule, len(trials), trials[0].queries, *figures.tolist()))
    return results
