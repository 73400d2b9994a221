"""A bundle's graph on TensorRT, with the crop kernels that travel in the bundle in front of it."""

import logging
import math
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reid_fast.core.cuda import CAPTURING
from reid_fast.core.types import MODALITIES, Color, Modality, Pixels, Rects, Vectors
from reid_fast.data.frames import DeviceFrame, Frame, crop_layout, used_region
from reid_fast.embedder import batches
from reid_fast.formats.bundle import EMBEDDINGS, IMAGES, KERNELS, MODALITY, Bundle
from reid_fast.formats.kernels import KernelImage, read_kernel_index
from reid_fast.runtime.backends.tensorrt.device import Buffer, Device
from reid_fast.runtime.backends.tensorrt.session import TensorRTSession
from reid_fast.runtime.engine import SessionRunner

logger = logging.getLogger(__name__)

_CROP_KERNELS = {np.dtype(np.uint8): "crop_u8", np.dtype(np.uint16): "crop_u16"}  # by the frame's type


class _Kernel(NamedTuple):
    handle: Any
    image: KernelImage


def _load_kernel(device: Device, bundle: Bundle, name: str) -> _Kernel | None:
    index = read_kernel_index(bundle)
    for image in index.candidates(name, device.arch) if index else []:
        handle = device.load_kernel(bundle.file(f"{KERNELS}/{image.file}").read_bytes(), image.entry)
        if handle is not None:
            return _Kernel(handle, image)
    return None


class TensorRTRunner(SessionRunner):
    """`folder` holds the engine's plan, and any plugin library."""

    _session: TensorRTSession

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        self._max_batch = bundle.manifest.max_batch
        remedy = f"Build it again with: reid-fast build {shlex.quote(str(bundle.folder))} --backend tensorrt"
        super().__init__(TensorRTSession(folder, self._max_batch, remedy))
        self._device = self._session.device
        with self._session.turn():
            kernels = {dtype: _load_kernel(self._device, bundle, name) for dtype, name in _CROP_KERNELS.items()}
            self._kernels = {dtype: kernel for dtype, kernel in kernels.items() if kernel}
            self._rects = Buffer(self._device, (self._max_batch, 4), np.int32)
            self._frame = Buffer(self._device, (1,), np.uint8)
        self.crops_on_device = len(self._kernels) == len(_CROP_KERNELS)
        if not self.crops_on_device:
            logger.warning(
                f"{bundle.folder} lacks the crop kernels for this GPU, so the CPU crops, which is slower. "
                "Build it again where Triton is installed."
            )

    def run_boxes(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        with self._session.turn():
            if isinstance(frame, DeviceFrame):
                self._wait_for_producer()
            else:
                region, rects = used_region(frame, rects)
                frame = self._to_device(region)
            if MODALITY in self._session.buffers:
                self._session.buffers[MODALITY].send(np.full(self._max_batch, MODALITIES.index(modality), np.int32))
            vectors = []
            for rows in batches(len(rects), self._max_batch):
                self._crop(frame, rects[rows], modality, color)
                vectors.append(self._session.run_on_buffers(len(rects[rows]))[EMBEDDINGS])
            return np.concatenate(vectors)

    def to_host(self, frame: DeviceFrame) -> Pixels:
        # Strides may be negative, so the frame's memory reaches from its lowest element to its highest.
        strides = [step * frame.dtype.itemsize for step in frame.steps]
        reaches = [(side - 1) * stride for side, stride in zip(frame.shape, strides, strict=True)]
        below = -sum(reach for reach in reaches if reach < 0)
        memory = np.empty(sum(map(abs, reaches)) + frame.dtype.itemsize, np.uint8)
        with self._session.turn():
            self._wait_for_producer()
            self._device.download(memory, frame.pointer - below)
            self._device.wait()
        return np.ndarray(frame.shape, frame.dtype, memory, below, strides)

    def _wait_for_producer(self) -> None:
        """A frame on the GPU may have been written by any stream."""
        with CAPTURING:
            self._device.wait_for_everything()

    def _to_device(self, pixels: Pixels) -> DeviceFrame:
        """The buffer doubles when a frame outgrows it, and is otherwise reused."""
        if pixels.nbytes > self._frame.host.size:
            smaller = self._frame
            self._frame = Buffer(self._device, (1 << (pixels.nbytes - 1).bit_length(),), np.uint8)
            smaller.free()
        raw = self._frame.host[: pixels.nbytes]
        dense = raw.view(pixels.dtype).reshape(pixels.shape)
        dense[...] = pixels
        self._device.upload(self._frame.address, raw)
        steps = tuple(stride // dense.itemsize for stride in dense.strides)
        return DeviceFrame(self._frame.address, dense.shape, steps, dense.dtype)

    def _crop(self, frame: DeviceFrame, rects: Rects, modality: Modality, color: Color) -> None:
        """Fill the first rows of the engine's input. The arguments are those of `kernels.crop`."""
        images, (handle, image) = self._session.buffers[IMAGES], self._kernels[frame.dtype]
        _, height, width, _ = images.host.shape
        self._rects.send(rects)
        pointers = map(np.uint64, (frame.pointer, self._rects.address, images.address))
        integers = map(np.int32, (height, width, *crop_layout(frame.steps, modality, color)))
        scratch = np.uint64(0), np.uint64(0)  # Triton appends two pointers, which these kernels do not use
        # The 16-bit kernel has one program per box, as it needs the percentiles of the whole box first.
        programs_per_box = math.ceil(height * width / image.tile[0]) if frame.dtype == np.uint8 else 1
        arguments = [*pointers, *integers, *scratch]
        self._device.launch(handle, (len(rects), programs_per_box), image.threads, image.shared, arguments)
