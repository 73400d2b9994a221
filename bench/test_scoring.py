"""Scoring's time and memory, on made-up embeddings of the benchmark sets' sizes."""

import time
import tracemalloc
from pathlib import Path

import numpy as np

from reid_fast.data.dataset import Protocol, Sample, Trial
from reid_fast.data.layouts.visible_infrared import drawn_trials
from reid_fast.evaluation.protocols import samples_of, score


def people(name, count, identities, cameras):
    return [
        Sample(Path(f"{name}{k}"), str(k % identities), "visible", cameras[k // identities % len(cameras)])
        for k in range(count)
    ]


def embeddings(protocols, dimension, noise):
    """A centre per identity, under enough noise to leave the ranking imperfect."""
    rng, labels = np.random.default_rng(0), [int(sample.identity) for sample in samples_of(protocols)]
    vectors = rng.standard_normal((max(labels) + 1, dimension), np.float32)[labels]
    vectors += noise * rng.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def measured(record, work, protocols, vectors, traced, rerank=False):
    """Tracing memory slows Python down, so it is on only where memory is the question."""
    if traced:
        tracemalloc.start()
    start = time.perf_counter()
    (scores,) = score(protocols, vectors, rerank)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1] / 1e9
    tracemalloc.stop()
    record("Scoring", {"Work": work, "Seconds": round(seconds, 2), "GB": round(peak, 2) if traced else ""})
    return seconds, peak, scores.mean_ap


def test_ten_sysu_trials(record):
    cameras = [(1, 2, 4, 5)[k // 96] for k in range(301)]
    folders = [[Sample(Path(f"{k}/{n}"), str(k % 96), "visible", cameras[k]) for n in range(22)] for k in range(301)]
    protocols = [Protocol("", "sysu", drawn_trials(people("q", 3803, 96, [3, 6]), folders, 1))]
    for dimension, noise in ((768, 3), (3072, 4.4)):
        vectors = embeddings(protocols, dimension, noise)
        assert measured(record, f"ten SYSU-MM01 trials, {dimension} wide", protocols, vectors, traced=False)[0] < 1


def test_reranking_at_the_size_of_market(record):
    protocols = [Protocol("", "market", [Trial(people("q", 3368, 750, range(6)), people("g", 19732, 750, range(6)))])]
    vectors = embeddings(protocols, 768, 2.8)
    plain = measured(record, "3,368 x 19,732", protocols, vectors, traced=True)[2]
    _, peak, reranked = measured(record, "3,368 x 19,732, re-ranked", protocols, vectors, traced=True, rerank=True)
    assert peak < 2
    assert reranked > plain


def test_a_large_gallery(record):
    trial = Trial(people("q", 20_000, 10_000, [0]), people("g", 200_000, 10_000, range(6)))
    protocols = [Protocol("", "market", [trial])]
    assert (
        measured(record, "20,000 x 200,000, 128 wide", protocols, embeddings(protocols, 128, 1.3), traced=True)[1] < 2
    )
