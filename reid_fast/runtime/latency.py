"""Timing a model as a program would call it."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np

from reid_fast.data.dataset import Modality
from reid_fast.runtime.embedder import Embedder, modality_codes

_MIN_CALLS, _MAX_CALLS = 3, 2000


class Latency(msgspec.Struct, frozen=True):
    modality: Modality
    batch: int
    calls: int  # with under 100, p99 is close to the slowest call
    p50_ms: float
    p99_ms: float


def measure_latency(model: Embedder, modality: Modality, batches: Sequence[int], seconds: float) -> list[Latency]:
    """From preprocessed images in host memory to embeddings in host memory, for about `seconds` per batch size."""
    results = []
    for batch in batches:
        pixels = np.random.default_rng(0).integers(256, size=(batch, *model.size, 3), dtype=np.uint8)
        codes = modality_codes([modality] * batch)
        model.embed_pixels(pixels, codes)
        ticks = [time.perf_counter()]
        while len(ticks) <= _MIN_CALLS or (len(ticks) <= _MAX_CALLS and ticks[-1] - ticks[0] < seconds):
            model.embed_pixels(pixels, codes)
            ticks.append(time.perf_counter())
        p50, p99 = (1e3 * np.percentile(np.diff(ticks), [50, 99])).tolist()
        results.append(Latency(modality, batch, len(ticks) - 1, p50, p99))
    return results
