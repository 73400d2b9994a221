"""Timing whole processes side by side, by letting each run for a few frames while the others are stopped.

A shared host's speed can halve for seconds at a time, so whole runs, one after the other, cannot be compared.
"""

import itertools
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

FRAMES_A_TURN = 10
WARM_UP_FRAMES = 10  # which are not timed, as start-up is measured apart


class Contender(NamedTuple):
    pid: int
    results: Iterator  # one for each frame, as the process gives them


class Outcome(NamedTuple):
    results: list
    turns: list  # each one's frames and seconds

    @property
    def frames_a_second(self):
        frames, seconds = map(sum, zip(*self.turns, strict=True))
        return frames / seconds


def take_turns(starters, frames):
    """By name, each contender's `Outcome`. `starters` are functions that each start a `Contender` with so many frames.

    Nothing happens in a process while it is stopped, so all its work falls within its own turns.
    """
    contenders, outcomes = {}, {name: Outcome([], []) for name in starters}

    def turn(name, count):
        began = time.perf_counter()
        os.kill(contenders[name].pid, signal.SIGCONT)
        outcomes[name].results.extend(itertools.islice(contenders[name].results, count))
        os.kill(contenders[name].pid, signal.SIGSTOP)
        return count, time.perf_counter() - began

    try:
        for name, start in starters.items():
            contenders[name] = start()
            turn(name, WARM_UP_FRAMES)
        # The last turn is not timed either: nothing is left to read ahead in it, and the process may be ending.
        for _ in range((frames - WARM_UP_FRAMES - 1) // FRAMES_A_TURN - 1):
            for name in contenders:
                outcomes[name].turns.append(turn(name, FRAMES_A_TURN))
    finally:
        for contender in contenders.values():
            os.kill(contender.pid, signal.SIGCONT)
    for name, contender in contenders.items():
        outcomes[name].results.extend(contender.results)
        assert len(outcomes[name].results) == frames
    return outcomes
