"""Timing a model as a program would call it."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np

from reid_fast.core.types import Modality, modality_codes
from reid_fast.embedder import Embedder

_MIN_CALLS, _MAX_CALLS = 3, 2000


class Latency(msgspec.Struct, frozen=True):
    modality: Modality
    batch: int
    calls: int  # with under 100, p99 is close to the slowest call
    p50_ms: float
    p99_ms: float


def time_per_image(model: Embedder, seconds: float) -> float:
    """What a contest between engines compares: the mean of batch 1 and batch 8, in milliseconds an image."""
    latencies = measure_latency(model, model.modalities[0], (1, 8), seconds)
    return float(np.mean([latency.p50_ms / latency.batch for latency in latencies]))


def measure_latency(model: Embedder, modality: Modality, batches: Sequence[int], seconds: float) -> list[Latency]:
    """From preprocessed images in host memory to embeddings in host memory, for about `seconds` per batch size."""
    results = []
    for batch in batches:
        pixels = np.random.default_rng(0).integers(256, size=(batch, *model.size, 3), dtype=np.uint8)
        codes = modality_codes([modality] * batch)
        model.embed_pixels(pixels, codes)  # the first call is slower, and is not timed
        durations: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(durations) < _MIN_CALLS or (len(durations) < _MAX_CALLS and time.perf_counter() < deadline):
            start = time.perf_counter()
            model.embed_pixels(pixels, codes)
            durations.append(time.perf_counter() - start)
        p50, p99 = (1e3 * np.percentile(durations, [50, 99])).tolist()
        results.append(Latency(modality, batch, len(durations), p50, p99))
    return results
