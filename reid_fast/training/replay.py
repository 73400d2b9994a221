"""Replaying the forward and backward passes as one CUDA graph. HFF's launches outlast its arithmetic otherwise."""

from collections.abc import Callable

import torch
from torch import Tensor

from reid_fast.core.cuda import CAPTURING
from reid_fast.models.losses import Losses

EAGER_STEPS = 2  # cuDNN picks its algorithms, and the kernels compile and check themselves


class Replayed:
    def __init__(self) -> None:
        self._calls = 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, passes: Callable[..., Losses], *inputs: Tensor) -> Losses:
        """`passes` must keep its shapes, never wait for the device, and replace the gradients and not add to them.

        It is not stored: that cycle would keep a finished trainer on the GPU until the next garbage collection.
        """
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            return passes(*inputs)
        if self._calls == EAGER_STEPS + 1:
            self._inputs = [x.clone() for x in inputs]
            # The stream is this graph's alone, so its cuBLAS workspace comes from the graph's own memory.
            with CAPTURING, torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._losses = passes(*self._inputs)
        for recorded, fresh in zip(self._inputs, inputs, strict=True):
            recorded.copy_(fresh)
        self._graph.replay()
        return {name: loss.clone() for name, loss in self._losses.items()}
