"""Choosing among ways to compute the same thing on a GPU, by timing them."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from reid_fast.kernels.support import TOLERANCE
from reid_fast.runtime.backends.cuda.fusion import Ways

_CALLS, _REPLAYS = 10, 5


class Fastest:
    """A way that fails, or differs from the first, is passed over. Alike arguments are timed once."""

    def __init__(self, time: Callable[[Callable[[], object]], float]) -> None:
        self._time = time
        self.chosen: dict[str, str] = {}

    def __call__(self, ways: Ways, arguments: tuple[Any, ...]) -> str:
        key = repr(
            [
                ways["library"].__name__,
                *((x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in arguments),
            ]
        )
        if key not in self.chosen:
            calls = {name: partial(way, *arguments) for name, way in ways.items()}
            expected = _flat(calls["library"]())
            sound = [name for name, call in calls.items() if name == "library" or _agrees(call, expected)]
            self.chosen[key] = min(sound, key=lambda name: self._time(calls[name]))
        return self.chosen[key]


def _flat(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


def _agrees(call: Callable[[], Any], expected: list[Tensor]) -> bool:
    try:
        results = _flat(call())
    except torch.OutOfMemoryError:
        raise
    except Exception:  # cuDNN refuses some shapes, and Triton's errors share no base
        return False
    pairs = zip(results, expected, strict=True)
    return all((got - want).abs().max() <= TOLERANCE[want.dtype] * want.abs().max() for got, want in pairs)


def replay_time(stream: torch.cuda.Stream, call: Callable[[], object]) -> float:
    """As part of a CUDA graph, which is how it will run: launching from Python would take longer than the work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(_CALLS):
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks))
