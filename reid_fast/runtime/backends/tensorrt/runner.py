"""Running a TensorRT engine, with the crop kernel in front of it."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorrt

from reid_fast.core.cuda import CAPTURING
from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.core.types import MODALITIES, Codes, Color, Modality, Pixels, Rects, Vectors
from reid_fast.data.frames import DeviceFrame, Frame, used_region
from reid_fast.formats.bundle import EMBEDDINGS, IMAGES, MODALITY, Bundle
from reid_fast.runtime.backends.tensorrt.builder import BATCHED, SINGLE
from reid_fast.runtime.backends.tensorrt.cropper import Buffer, Cropper
from reid_fast.runtime.backends.tensorrt.device import Device, open_device
from reid_fast.runtime.engine import Runner, buckets

logger = logging.getLogger(__name__)

LOGGER = tensorrt.Logger(tensorrt.Logger.WARNING)  # TensorRT keeps the first logger for the whole process


def release(device: Device, objects: list[Any]) -> None:
    """Contexts go before their engine, and the engine before its runtime."""
    with device.active():
        while objects:
            objects.pop()
    device.close()


class TensorRTRunner(Runner):
    """Buffers are made once. Each batch size gets an execution context, as a recorded graph needs one that
    never changes, and all of them share one scratch memory. Calls from several threads take turns."""

    def __init__(self, bundle: Bundle, plan: bytes) -> None:
        manifest = bundle.manifest
        self._device, self._lock, self._max_batch = open_device(), threading.Lock(), manifest.max_batch
        self._objects: list[Any] = []  # the runtime, the engine, then the contexts
        self._enqueues: dict[int, Callable[[], None]] = {}
        self._release = weakref.finalize(self, release, self._device, self._objects)
        self._remedy = f"Build it again with: reid-fast build {bundle.folder} --backend tensorrt"
        with self._device.active():
            self._objects.append(tensorrt.Runtime(LOGGER))
            self._objects.append(self._objects[0].deserialize_cuda_engine(plan))
            if (engine := self._objects[1]) is None:
                raise ReidError(f"TensorRT could not load the engine; its log above has the cause. {self._remedy}")
            self._tensors = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            self._scratch_size = engine.device_memory_size_v2
            self._scratch = self._device.allocate(max(self._scratch_size, 1))
            self._buffers = {
                IMAGES: Buffer(self._device, (self._max_batch, *manifest.model.size, 3), np.uint8),
                MODALITY: Buffer(self._device, (self._max_batch,), np.int32),
                EMBEDDINGS: Buffer(self._device, (self._max_batch, manifest.dimension), np.float32),
            }
            for name in (IMAGES, MODALITY):  # a batch's padding is read too
                self._buffers[name].send(np.zeros_like(self._buffers[name].host))
            self._device.wait()
            self._cropper = Cropper(self._device, bundle)
        if not self.crops(np.dtype(np.uint16), "rgb"):
            logger.warning(f"{bundle.folder} lacks a crop kernel for this GPU, so the CPU crops some frames.")

    def crops(self, dtype: np.dtype[Any], color: Color) -> bool:
        return self._cropper.takes(dtype, color)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if not self._release.alive:
                raise ReidError("The model was closed while this call waited. Close it after the last call returns.")
            with self._device.active():
                yield

    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        ((_, bucket),) = buckets(len(pixels), self._max_batch)
        with self._turn():
            self._buffers[IMAGES].send(pixels)
            self._buffers[MODALITY].send(codes)
            return self._infer(bucket, len(pixels))

    def run_boxes(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        with self._turn():
            if isinstance(frame, DeviceFrame):
                with CAPTURING:
                    self._device.wait_for_everything()  # whichever stream wrote the frame has now finished
            else:
                region, rects = used_region(frame, rects)
                frame = self._cropper.upload(region)
            self._buffers[MODALITY].send(np.full(self._max_batch, MODALITIES.index(modality), np.int32))
            parts = []
            for rows, bucket in buckets(len(rects), self._max_batch):
                self._cropper.crop_into(self._buffers[IMAGES], frame, rects[rows], modality, color)
                parts.append(self._infer(bucket, len(rects[rows])))
            return np.concatenate(parts)

    def _infer(self, bucket: int, count: int) -> Vectors:
        if bucket not in self._enqueues:
            self._enqueues[bucket] = self._prepare(bucket)
        self._enqueues[bucket]()
        return self._buffers[EMBEDDINGS].receive(count)

    def _prepare(self, bucket: int) -> Callable[[], None]:
        context = self._objects[1].create_execution_context(tensorrt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise ReidError(OUT_OF_MEMORY)
        self._objects.append(context)
        stream, failure = (
            self._device.stream,
            f"TensorRT could not run the engine; its log above has the cause. {self._remedy}",
        )
        context.set_optimization_profile_async(SINGLE if bucket == 1 else BATCHED, stream)
        context.set_device_memory(self._scratch, self._scratch_size)
        for name in self._tensors:
            buffer = self._buffers[name]
            shaped = name == EMBEDDINGS or context.set_input_shape(name, (bucket, *buffer.host.shape[1:]))
            if not shaped or not context.set_tensor_address(name, buffer.address):
                raise ReidError(failure)

        def enqueue() -> None:
            if not context.execute_async_v3(stream):
                raise ReidError(failure)

        enqueue()  # TensorRT finishes its set-up on the first call, which must not be recorded
        self._device.wait()
        with CAPTURING:
            return self._device.record(enqueue)

    def close(self) -> None:
        with self._lock:
            self._enqueues.clear()
            self._release()
