"""Time per stage, in memory that does not grow with the number of frames."""

import math
import time
from collections import Counter, defaultdict

import numpy as np

# Times are counted in a histogram whose bins grow by 1% each, so a percentile is right to half a percent.
_BIN_GROWTH = 1.01
_SHORTEST_SECONDS = 1e-7


class Stopwatch:
    """Call `lap` after each stage of a frame, and `end_frame` after the last."""

    def __init__(self) -> None:
        self._bins: dict[str, Counter[int]] = defaultdict(Counter)
        self._frame: dict[str, float] = defaultdict(float)
        self.restart()

    def restart(self) -> None:
        """Charge the time since the last lap to no stage."""
        self._mark = time.perf_counter()

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to `stage`."""
        now = time.perf_counter()
        self._frame[stage] += now - self._mark
        self._mark = now

    def add(self, stage: str, seconds: float) -> None:
        """Charge `stage` with time that was measured elsewhere, as in another thread."""
        self._frame[stage] += seconds

    def end_frame(self) -> None:
        for stage, seconds in self._frame.items():
            self._bins[stage][round(math.log(max(seconds, _SHORTEST_SECONDS), _BIN_GROWTH))] += 1
        self._frame.clear()

    def percentiles(self) -> dict[str, tuple[float, float]]:
        """Each stage's p50 and p99 per frame, in milliseconds."""
        found = {}
        for stage, counter in self._bins.items():
            bins, counts = np.array(sorted(counter.items())).T
            share_up_to_bin = counts.cumsum() / counts.sum()
            p50, p99 = 1e3 * _BIN_GROWTH ** bins[np.searchsorted(share_up_to_bin, [0.5, 0.99])]
            found[stage] = float(p50), float(p99)
        return found
