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


class Candidate(msgspec.Struct, frozen=True):
    """One way to run a graph: a runtime on the CPU; "plain" or "plugins" on TensorRT."""

    name: str
    ms_per_image: float = 0.0
    failure: str = ""

    def __str__(self) -> str:
        outcome = f"is not used: {self.failure}" if self.failure else f"takes {self.ms_per_image:.3f} ms an image."
        return f"The {self.name} graph {outcome}"


def time_per_image(model: Embedder, seconds: float) -> float:
    """The mean of batch 1 and batch 8, in milliseconds."""
    return sum(x.p50_ms / x.batch for x in measure_latency(model, model.modalities[0], (1, 8), seconds)) / 2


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
