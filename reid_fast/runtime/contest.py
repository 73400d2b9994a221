"""Try, verify, time, keep: choosing among several ways to compute the same thing on the machine at hand.

The `cpu` back end chooses its runtime so, `tensorrt` its plugins and a detector's precision, and `cuda` each fusion.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec
import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.types import Modality, modality_codes
from reid_fast.embedder import Embedder
from reid_fast.runtime.cache import path_to_read, path_to_write, short_hash

# A trial sets one candidate up, verifies it, and gives its time in milliseconds. It raises ReidError to drop out.
Trial = Callable[[], float]

_MIN_CALLS, _MAX_CALLS = 3, 2000


class Candidate(msgspec.Struct, frozen=True):
    """How one candidate fared."""

    name: str
    milliseconds: float = 0.0
    failure: str = ""  # why it dropped out, if it did

    def __str__(self) -> str:
        outcome = f"is not used: {self.failure}" if self.failure else f"takes {self.milliseconds:.3f} ms an image."
        return f"The {self.name} graph {outcome}"


def run_trial(name: str, trial: Trial) -> Candidate:
    try:
        return Candidate(name, trial())
    except ReidError as error:
        return Candidate(name, failure=str(error))


def hold_contest(trials: Mapping[str, Trial]) -> list[Candidate]:
    return [run_trial(name, trial) for name, trial in trials.items()]


def winner(candidates: Iterable[Candidate]) -> str | None:
    """The name of the fastest candidate that passed, if any did."""
    passed = [candidate for candidate in candidates if not candidate.failure]
    return min(passed, key=lambda candidate: candidate.milliseconds).name if passed else None


class Winners:
    """The winners of earlier contests, by the contest's name, kept in the cache.

    `conditions` are whatever could change a result, such as the processor and the libraries' versions. Under other
    conditions, no winner is known.
    """

    def __init__(self, *conditions: object) -> None:
        self._entry = f"winners/{short_hash(repr(conditions))}.json"
        self._known = self._read()

    def get(self, contest: str) -> str | None:
        return self._known.get(contest)

    def remember(self, contest: str, name: str) -> None:
        self._known = self._known | self._read() | {contest: name}  # another process may have added its own
        with staged(path_to_write(self._entry)) as draft:
            draft.write_bytes(msgspec.json.encode(self._known))

    def _read(self) -> dict[str, str]:
        try:
            return msgspec.json.decode(path_to_read(self._entry).read_bytes(), type=dict[str, str])
        except (OSError, ValueError):  # missing or damaged, so the contests are held again
            return {}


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
