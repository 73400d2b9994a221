"""A TensorRT engine for a graph of fixed shapes, built on first use and cached."""

import hashlib
import logging
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt

from reid_fast.core.errors import ReidError
from reid_fast.core.files import cached_folder, sha256, staged
from reid_fast.core.types import Pixels
from reid_fast.runtime.backends.tensorrt.builder import build_plan
from reid_fast.runtime.backends.tensorrt.cache import PLAN, current_target
from reid_fast.runtime.backends.tensorrt.cropper import Buffer
from reid_fast.runtime.backends.tensorrt.device import open_device
from reid_fast.runtime.backends.tensorrt.runner import LOGGER, release

logger = logging.getLogger(__name__)

_TOLERANCE = 0.02  # of a channel's largest value, for half of its entries


def _agree(got: Pixels, want: Pixels) -> bool:
    """Sorted along the anchors or queries, since a head that ranks them may order near ties differently."""
    axis = int(np.argmax(want.shape))
    errors = np.median(np.abs(np.sort(got, axis).astype(np.float64) - np.sort(want, axis)), axis)
    return bool((errors <= _TOLERANCE * np.abs(want).max(axis) + 1e-3).all() and np.isfinite(got).all())


class ForeignEngine:
    """`example` has the input and then each output, by name, as ONNX Runtime gave them."""

    def __init__(self, graph: bytes, example: dict[str, Pixels]) -> None:
        def build(folder: Path) -> None:
            logger.info("Building the detector's TensorRT engine, which can take minutes.")
            with staged(folder) as draft:
                draft.mkdir()
                (draft / PLAN).write_bytes(build_plan(tensorrt, LOGGER, graph, max_batch=1))
                (draft / sha256(draft / PLAN)).touch()

        folder = cached_folder(f"detector-{hashlib.sha256(graph + current_target().encode()).hexdigest()[:24]}", build)
        self._remedy = f"Delete {folder} to build it again, or use --backend cpu."
        if not (folder / sha256(folder / PLAN)).exists():
            raise ReidError(f"The detector's TensorRT engine is damaged. {self._remedy}")
        self._device = open_device()
        self._objects: list[Any] = []  # the runtime, the engine and the context
        weakref.finalize(self, release, self._device, self._objects)
        with self._device.active():
            self._objects.append(tensorrt.Runtime(LOGGER))
            self._objects.append(self._objects[0].deserialize_cuda_engine((folder / PLAN).read_bytes()))
            self._objects.append(self._objects[1] and self._objects[1].create_execution_context())
            if self._objects[1] and any(
                tuple(self._objects[1].get_tensor_shape(n)) != x.shape for n, x in example.items()
            ):
                raise ReidError("The detector's outputs vary in size. Export it without its suppression step.")
            self._buffers = [Buffer(self._device, array.shape, array.dtype.type) for array in example.values()]
            bound = zip(example, self._buffers, strict=True)
            if self._objects[2] is None or not all(self._objects[2].set_tensor_address(n, b.address) for n, b in bound):
                raise ReidError(f"TensorRT could not load the detector; its log above has the cause. {self._remedy}")
        images, *expected = example.values()
        if not all(map(_agree, self.run(images), expected)):
            raise ReidError(f"The detector gives other results on TensorRT than on the CPU. {self._remedy}")

    def run(self, images: Pixels) -> list[Pixels]:
        with self._device.active():
            self._buffers[0].send(images)
            if not self._objects[2].execute_async_v3(self._device.stream):
                raise ReidError(f"TensorRT could not run the detector; its log above has the cause. {self._remedy}")
            return [buffer.receive(len(buffer.host)) for buffer in self._buffers[1:]]
