"""Replaying the forward and backward passes as one CUDA graph.

Without it, launching HFF's many small kernels takes longer than running them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from reid_fast.core.cuda import CAPTURING
from reid_fast.models.losses import Losses

EAGER_STEPS = 2  # cuDNN picks its algorithms, and the kernels compile and check themselves


class GraphReplay:
    """Runs the first steps as usual, records the next, and from then on replays the recording."""

    def __init__(self) -> None:
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, passes: Callable[..., Losses], *inputs: Tensor) -> Losses:
        """Run or replay one step.

        Args:
            passes: The forward and backward passes. They must keep their shapes, never wait for the device, and
                replace the gradients, not add to them. Storing this method would make a reference cycle, and keep a
                finished trainer on the GPU until the next garbage collection, so it is passed each time.
            inputs: Its arguments.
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
