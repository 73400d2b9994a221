"""Choosing how each fused group of operations is computed, by a timing contest on the GPU at hand."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from reid_fast.core.errors import ReidError
from reid_fast.kernels.support import TOLERANCE
from reid_fast.runtime.backends.cuda.implementations import LIBRARY, Implementations
from reid_fast.runtime.contest import Winners, hold_contest, winner

Call = Callable[[], Any]

_CALLS_PER_GRAPH, _REPLAYS = 10, 5


def winners_on_this_gpu() -> Winners:
    libraries = torch.__version__, torch.backends.cudnn.version(), version("triton")
    return Winners("fusions", torch.cuda.get_device_name(), *libraries)


class Tuner:
    """Picks the fastest implementation that agrees with the library's. Arguments of the same shapes, strides and types
    are timed once on a machine, whichever network or process they come from."""

    def __init__(self, time: Callable[[Call], float], winners: Winners) -> None:
        self._time, self._winners = time, winners

    def __call__(self, implementations: Implementations, arguments: tuple[Any, ...]) -> str:
        layouts = [(tuple(x.shape), x.stride(), x.dtype) if torch.is_tensor(x) else x for x in arguments]
        contest = f"{implementations[LIBRARY].__name__} {layouts} {list(implementations)}"
        remembered = self._winners.get(contest)
        if remembered is not None and remembered in implementations:
            return remembered
        calls = {name: partial(implementation, *arguments) for name, implementation in implementations.items()}
        expected = _as_list(calls[LIBRARY]())
        best = winner(hold_contest({name: partial(self._trial, call, expected) for name, call in calls.items()}))
        self._winners.remember(contest, best or LIBRARY)
        return best or LIBRARY

    def _trial(self, call: Call, expected: list[Tensor]) -> float:
        try:
            results = _as_list(call())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # cuDNN refuses some shapes, and Triton's errors share no base
            raise ReidError(str(error)) from error
        for got, want in zip(results, expected, strict=True):
            if not (got - want).abs().max() <= TOLERANCE[want.dtype] * want.abs().max():
                raise ReidError("it differs from the library's result.")
        return self._time(call)


def _as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


def replay_time(stream: torch.cuda.Stream, call: Call) -> float:
    """Milliseconds as part of a CUDA graph, which is how it will run. From Python, the launch would take longest."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(_CALLS_PER_GRAPH):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) / _CALLS_PER_GRAPH
