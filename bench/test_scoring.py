"""Scoring's time and memory, on made-up embeddings of the benchmark sets' sizes."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bench.timing import peak_bytes
from reid_fast.data.dataset import Protocol, Sample, Trial
from reid_fast.data.layouts.visible_infrared import drawn_trials
from reid_fast.evaluation import rank_metrics
from reid_fast.evaluation.protocols import samples_of, score

MEMORY_LIMIT = 2e9


def samples(prefix, count, identities, cameras):
    """Each identity in turn from the first camera, then from the second, and so on."""
    return [
        Sample(Path(f"{prefix}{k}"), str(k % identities), "visible", cameras[k // identities % len(cameras)])
        for k in range(count)
    ]


def embeddings(protocols, dimension, noise):
    """A centre per identity, under enough noise to leave the ranking imperfect."""
    rng, labels = np.random.default_rng(0), [int(sample.identity) for sample in samples_of(protocols)]
    vectors = rng.standard_normal((max(labels) + 1, dimension), np.float32)[labels]
    vectors += noise * rng.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def mean_ap_of_one_trial(trial, rule, vector_of):
    """The plain way, through the whole matrix of distances."""
    sides = trial.query, trial.gallery
    queries, gallery = (np.array([vector_of[sample] for sample in side]) for side in sides)
    identities = ([int(sample.identity) for sample in side] for side in sides)
    cameras = ([sample.camera for sample in side] for side in sides)
    return rank_metrics(1 - queries @ gallery.T, *identities, *cameras, rule=rule).mean_ap


@pytest.mark.parametrize(("dimension", "noise"), [(768, 3), (3072, 4.4)])
def test_ten_sysu_trials(timer, record, dimension, noise):
    """96 people in 3,803 queries. Each trial draws one picture from each of 301 folders of a person and a camera."""
    folders = [
        [Sample(Path(f"{k}/{n}"), str(k % 96), "visible", (1, 2, 4, 5)[k // 96]) for n in range(22)] for k in range(301)
    ]
    trials = drawn_trials(samples("query", 3803, 96, [3, 6]), folders, 1)
    protocols = [Protocol("", "sysu", trials)]
    vectors = embeddings(protocols, dimension, noise)
    (scores,), seconds = timer.once("score", partial(score, protocols, vectors))
    record("Scoring", {"Work": f"ten SYSU-MM01 trials, {dimension} wide", "Seconds": round(seconds, 2)})
    vector_of = dict(zip(samples_of(protocols), vectors, strict=True))
    expected = np.mean([mean_ap_of_one_trial(trial, "sysu", vector_of) for trial in trials])
    assert scores.mean_ap == pytest.approx(expected, abs=1e-4)


def score_within_the_memory_limit(timer, record, work, protocols, vectors, rerank=False):
    """Returns the mAP. The time includes that of tracing memory, which slows Python down."""
    scores = []
    memory, seconds = timer.once(work, lambda: peak_bytes(lambda: scores.extend(score(protocols, vectors, rerank))))
    record("Scoring", {"Work": work, "Seconds": round(seconds, 2), "GB": round(memory / 1e9, 2)})
    assert memory < MEMORY_LIMIT
    return scores[0].mean_ap


def test_reranking_at_the_size_of_market(timer, record):
    trial = Trial(samples("query", 3368, 750, range(6)), samples("gallery", 19732, 750, range(6)))
    protocols = [Protocol("", "market", [trial])]
    vectors = embeddings(protocols, 768, 2.8)
    plain = score_within_the_memory_limit(timer, record, "3,368 x 19,732", protocols, vectors)
    reranked = score_within_the_memory_limit(timer, record, "3,368 x 19,732, re-ranked", protocols, vectors, True)
    assert reranked > plain


@pytest.mark.full
def test_a_large_gallery(timer, record):
    trial = Trial(samples("query", 20_000, 10_000, [0]), samples("gallery", 200_000, 10_000, range(6)))
    protocols = [Protocol("", "market", [trial])]
    vectors = embeddings(protocols, 128, 1.3)
    score_within_the_memory_limit(timer, record, "20,000 x 200,000, 128 wide", protocols, vectors)
