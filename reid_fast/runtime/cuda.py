"""The `cuda` back end: the folded network with the Triton kernels, replayed as CUDA graphs."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from reid_fast.data.preprocess import Pixels
from reid_fast.models.folded import FoldedHFF
from reid_fast.models.reference import load_network
from reid_fast.runtime.bundle import WEIGHTS, Bundle
from reid_fast.runtime.embedder import Codes, Vectors
from reid_fast.runtime.engine import Engine

_WARM_UP_RUNS = 2


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor


def bucket_for(count: int, max_batch: int) -> int:
    """Powers of two up to 8, then multiples of 8: never more than 7 rows of padding."""
    return min(1 << (count - 1).bit_length() if count <= 8 else -(-count // 8) * 8, max_batch)


def fold_bundle(bundle: Bundle) -> FoldedHFF:
    """The bundle's network in its precision. A stage stays in fp32 if any of its operations has to."""
    network = FoldedHFF(load_network(bundle.manifest.model, bundle.file(WEIGHTS)))
    if bundle.manifest.precision == "fp16":
        network.to_fp16(except_stages={node.partition("/")[0] for node in bundle.manifest.fp32_nodes})
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class CudaEngine(Engine):
    """Records a graph the first time a batch bucket is used. Calls from several threads take turns."""

    backend = "cuda"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._network = fold_bundle(bundle).cuda()
        with torch.inference_mode():
            self._images = torch.zeros((self.max_batch, *self.size, 3), dtype=torch.uint8, device="cuda")
            self._codes = torch.zeros(self.max_batch, dtype=torch.int32, device="cuda")
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: dict[int, _Recording] = {}
        self._lock = threading.Lock()

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        count = len(pixels)
        bucket = bucket_for(count, self.max_batch)
        with self._lock, torch.inference_mode(), torch.cuda.stream(self._stream):
            if bucket not in self._recordings:
                self._recordings[bucket] = self._record(bucket)
            graph, output = self._recordings[bucket]
            self._images[:count].copy_(torch.from_numpy(pixels), non_blocking=True)
            self._codes[:count].copy_(torch.from_numpy(codes), non_blocking=True)
            graph.replay()
            # The graphs share their memory, so the result is copied out before another one runs.
            return output[:count].cpu().numpy()

    def _record(self, bucket: int) -> _Recording:
        inputs = self._images[:bucket], self._codes[:bucket]
        graph = torch.cuda.CUDAGraph()
        tuned = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        with tuned, torch.autocast("cuda", enabled=False):
            for _ in range(_WARM_UP_RUNS):  # cuDNN picks algorithms; the kernels compile and check themselves
                self._network(*inputs)
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                output = self._network(*inputs)
        return _Recording(graph, output)
