"""One of a bundle's graphs as the folded network, fused and recorded as a CUDA graph for each batch size."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reid_fast.core.cuda import CAPTURING
from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.core.types import MODALITIES, Codes, Color, Modality, Pixels, Rects, Size, Vectors
from reid_fast.data.frames import DeviceFrame, Frame, used_region
from reid_fast.embedder import batches
from reid_fast.formats.bundle import WEIGHTS, Bundle, Graph
from reid_fast.kernels.crop import crop_into
from reid_fast.models.devices import exact_float32, setting
from reid_fast.models.folded import Folded
from reid_fast.models.registry import fold, load_network
from reid_fast.runtime.backends.cuda.fusion import fuse
from reid_fast.runtime.backends.cuda.tuning import Tuner, replay_time, winners_on_this_gpu
from reid_fast.runtime.engine import Runner, padded_size, padded_sizes
from reid_fast.runtime.fork import leak_in_forked_children
from reid_fast.runtime.uploads import device_copy

_PARALLEL_COPY_BYTES = 2**19  # from here on, torch's threads copy faster than NumPy's one


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Vectors  # in pinned host memory, which the graph writes


def fold_bundle(bundle: Bundle, graph: Graph) -> Folded:
    """The graph's network in fp32 or fp16. A stage stays in fp32 if any of its operations has to."""
    network = fold(load_network(bundle.network_config, graph.modalities, bundle.file(WEIGHTS)), graph.modalities[0])
    if bundle.manifest.precision != "fp32":
        network.to_fp16(except_stages=graph.fp32_stages)
    return network.to(memory_format=torch.channels_last)


def _as_tensor(frame: DeviceFrame) -> Tensor:
    """torch refuses read-only arrays, though we only read, so it gets a description of our own."""
    if min(frame.steps) < 0:
        raise ReidError('The frame on the GPU is a reversed view. Pass it as it lies, with color="bgr" if need be.')
    strides = tuple(step * frame.dtype.itemsize for step in frame.steps)
    layout = {"shape": frame.shape, "strides": strides, "data": (frame.pointer, False), "typestr": frame.dtype.str}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__={"version": 2, **layout}), device="cuda")


class CudaRunner(Runner):
    """Every batch size is tuned and recorded as it opens, so that no call in a live stream has to wait for that.
    Calls from several threads take turns.

    Args:
        network: In the precision to run in, and channels last. It is moved to the GPU.
        size: The height and width of its images.
        max_batch: The most images in one call.
    """

    crops_on_device = True

    def __init__(self, network: Folded, size: Size, max_batch: int) -> None:
        self._max_batch, self._lock, self._stream = max_batch, threading.Lock(), torch.cuda.Stream()
        # Nothing runs on this stream but recordings, so its cuBLAS workspace comes from the graphs' own pool.
        # Any other workspace can be freed behind our back by torch.compile.
        self._recorder = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # Buffers made in a caller's inference mode could not be written to outside it.
        with self._turn(), torch.inference_mode(False), torch.no_grad():
            self._network = network.cuda()
            self._images = torch.zeros((max_batch, *size, 3), dtype=torch.uint8, device="cuda")
            # The GPU copies from and to pinned memory by itself, so a call waits for it only once.
            self._host_images = torch.zeros(self._images.shape, dtype=torch.uint8, pin_memory=True)
            self._host_codes = torch.zeros(max_batch, dtype=torch.int32, pin_memory=True)
            tuner = Tuner(partial(replay_time, torch.cuda.Stream()), winners_on_this_gpu())
            # The largest goes first, so that the others fit into the memory that it leaves in the pool.
            self._recordings = {batch: self._record(batch, tuner) for batch in padded_sizes(self._max_batch)}
        leak_in_forked_children(self)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._lock, torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError as error:
            raise ReidError(OUT_OF_MEMORY) from error

    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        rows = slice(len(pixels))
        with self._turn():
            staged = self._host_images[rows]
            if pixels.nbytes < _PARALLEL_COPY_BYTES:
                staged.numpy()[:] = pixels
            else:
                staged.copy_(torch.from_numpy(pixels))
            self._images[rows].copy_(staged, non_blocking=True)
            self._host_codes.numpy()[rows] = codes
            return self._replay(len(pixels))

    def run_boxes(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        with self._turn():
            if isinstance(frame, DeviceFrame):
                with CAPTURING:
                    torch.cuda.synchronize()  # whichever stream wrote the frame has now finished
                source = _as_tensor(frame)
            elif uploaded := device_copy(frame):
                source = _as_tensor(uploaded)
            else:
                region, rects = used_region(frame, rects)
                source = torch.from_numpy(np.require(region, requirements=["C", "W"])).cuda()
            boxes, parts = torch.from_numpy(rects).cuda(), []
            self._host_codes.fill_(MODALITIES.index(modality))
            for rows in batches(len(rects), self._max_batch):
                crop_into(self._images, source, boxes[rows], modality, color)
                parts.append(self._replay(len(rects[rows])))
            return np.concatenate(parts)

    def _replay(self, count: int) -> Vectors:
        graph, output = self._recordings[padded_size(count, self._max_batch)]
        graph.replay()
        self._stream.synchronize()
        return output[:count].copy()

    def _record(self, batch: int, tuner: Tuner) -> _Recording:
        inputs = self._images[:batch], self._host_codes[:batch].cuda()
        graph = torch.cuda.CUDAGraph()
        cudnn_benchmark = setting(torch.backends.cudnn, "benchmark", True)
        with CAPTURING, cudnn_benchmark, exact_float32(), torch.autocast("cuda", enabled=False):
            self._network(*inputs)  # cuDNN picks algorithms; the kernels compile and check themselves
            network = fuse(self._network, inputs, tuner)
            example = network(*inputs)  # the same for the fused one, as nothing may compile during a recording
            output = torch.zeros(example.shape, dtype=example.dtype, pin_memory=True)
            with torch.cuda.graph(graph, self._pool, self._recorder, capture_error_mode="thread_local"):
                codes = self._host_codes[:batch].to("cuda", non_blocking=True)
                output.copy_(network(inputs[0], codes), non_blocking=True)
        return _Recording(graph, output.numpy())
