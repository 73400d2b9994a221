"""Timing contenders side by side, as benchmarks of pytest-benchmark.

Its `benchmark` fixture times one function from start to end. On a machine whose speed drifts, that favours whichever
contender ran at a quiet moment, so here they take turns. Each is still a benchmark of its own, which
`--benchmark-json`, `--benchmark-save` and `--benchmark-compare` treat like any other.
"""

import copy
import time
import tracemalloc

import numpy as np
import torch

TURN_SECONDS, MAX_CALLS_A_TURN = 0.15, 200
SLOW_CALL_SECONDS = 2


class Timer:
    """The `timer` fixture. A time is a dict of milliseconds: the median `ms`, and the quartiles `q1` and `q3`.

    `label` tells apart the races of one test. A test's `@pytest.mark.benchmark(max_time=, min_rounds=)` overrides
    the options of those names. With `--benchmark-disable`, a race has one round and nothing is kept.
    """

    def __init__(self, benchmark):
        self._benchmark = benchmark
        benchmark._mode = "Timer"  # or it warns that the test never used it

    def race(self, contenders, label="", turn_seconds=TURN_SECONDS):
        """The time of each of `contenders`, a dict of names and functions that take no arguments.

        They take turns for `--benchmark-min-rounds` rounds or more, and for `--benchmark-max-time` seconds each.
        """
        entries = {name: self._new_entry(name, label) for name in contenders}
        options = next(iter(entries.values())).options
        clock, min_rounds, seconds = options["timer"], options["min_rounds"], options["max_time"] * len(contenders)
        if self._benchmark.disabled:
            min_rounds, seconds = 1, 0
        calls_a_turn = {name: _calls_a_turn(call, turn_seconds) for name, call in contenders.items()}

        deadline, rounds = time.perf_counter() + seconds, 0
        while rounds < min_rounds or time.perf_counter() < deadline:
            rounds += 1
            for name, call in contenders.items():
                time.sleep(turn_seconds / 3)  # so that the last contender's spinning threads have gone to sleep
                if calls_a_turn[name] > 1:
                    _timed(call)  # brings a short call's data back into the processor's cache
                for _ in range(calls_a_turn[name]):
                    entries[name].update(_timed(call, clock)[1])
        return {
            name: _milliseconds(entry) | {"turns": np.median(np.reshape(entry.stats.data, (rounds, -1)), 1).tolist()}
            for name, entry in entries.items()
        }

    def once(self, name, call, label=""):
        """The result and the seconds of one call, for work that is too slow to repeat or that cannot be repeated."""
        entry = self._new_entry(name, label)
        result, seconds = _timed(call, entry.options["timer"])
        entry.update(seconds)
        return result, seconds

    def add(self, name, durations, label=""):
        """The time of work that the test has clocked itself, such as each frame of a clip, in seconds."""
        entry = self._new_entry(name, label)
        for seconds in durations:
            entry.update(float(seconds))
        return _milliseconds(entry)

    def _new_entry(self, name, label):
        """A benchmark named after the test and the contender. A race's contenders share a group, and so a table."""
        test, contender = self._benchmark, copy.copy(self._benchmark)
        suffix = f" {label}: {name}" if label else f": {name}"
        contender.name = test.name + suffix.replace("*", "")  # the tables set our own rows in Markdown's bold
        contender.fullname = test.fullname + suffix.replace("*", "")
        contender.group = f"{test.name} {label}".strip()
        # The fixture has no public way to give one test several benchmarks.
        if test.disabled:
            contender._add_stats = lambda entry: None
        return contender._make_stats(iterations=1)


def speed_up(ours, theirs):
    """Of two times from `Timer.race`. Their turns are compared round by round, so that the machine's drift cancels."""
    rounds = min(len(ours["turns"]), len(theirs["turns"]))
    return float(np.median(np.divide(theirs["turns"][:rounds], ours["turns"][:rounds])))


def peak_bytes(call):
    """The most memory that Python and NumPy hold at once during `call`, beyond what they held before."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _calls_a_turn(call, turn_seconds):
    """Also warms the call up: the first one compiles, tunes and records graphs."""
    _, first = _timed(call)
    if first > SLOW_CALL_SECONDS:
        return 1
    _, seconds = _timed(call)
    return max(1, min(MAX_CALLS_A_TURN, int(turn_seconds / seconds)))


def _timed(call, clock=time.perf_counter):
    start = clock()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, clock() - start


def _milliseconds(entry):
    return {"ms": 1e3 * entry.stats.median, "q1": 1e3 * entry.stats.q1, "q3": 1e3 * entry.stats.q3}
