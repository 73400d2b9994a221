"""A bundle's graph on TensorRT, with the crop kernels that travel in the bundle in front of it."""

import logging
import shlex
from pathlib import Path

import numpy as np

from reid_fast.core.cuda import CAPTURING
from reid_fast.core.types import MODALITIES, Color, Modality, Pixels, Rects, Vectors
from reid_fast.data.frames import DeviceFrame, Frame, crop_layout, used_region
from reid_fast.embedder import batches
from reid_fast.formats.bundle import EMBEDDINGS, IMAGES, MODALITY, Bundle
from reid_fast.runtime.backends.tensorrt.device import Buffer
from reid_fast.runtime.backends.tensorrt.kernels import load_kernels
from reid_fast.runtime.backends.tensorrt.session import TensorRTSession
from reid_fast.runtime.engine import SessionRunner
from reid_fast.runtime.uploads import device_copy

logger = logging.getLogger(__name__)

_CROP_KERNELS = {"uint8": "crop_u8", "uint16": "crop_u16"}  # by the frame's type


class TensorRTRunner(SessionRunner):
    """`folder` holds the engine's plan, and any plugin library."""

    _session: TensorRTSession

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        self._max_batch = bundle.manifest.max_batch
        remedy = f"Build it again with: reid-fast build {shlex.quote(str(bundle.folder))} --backend tensorrt"
        super().__init__(TensorRTSession(folder, self._max_batch, remedy))
        self._device = self._session.device
        with self._session.turn():
            self._kernels = load_kernels(self._device, bundle, _CROP_KERNELS)
            self._rects = Buffer(self._device, (self._max_batch, 4), np.int32)
            self._frame = Buffer(self._device, (1,), np.uint8)
        self.crops_on_device = bool(self._kernels)
        if not self.crops_on_device:
            logger.warning(
                f"{bundle.folder} lacks the crop kernels for this GPU, so the CPU crops, which is slower. "
                "Build it again where Triton is installed."
            )

    def run_boxes(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        with self._session.turn():
            if isinstance(frame, DeviceFrame):
                self._wait_for_producer()
                source = frame
            elif uploaded := device_copy(frame):
                source = uploaded
            else:
                region, rects = used_region(frame, rects)
                source = self._to_device(region)
            if MODALITY in self._session.buffers:
                self._session.buffers[MODALITY].send(np.full(self._max_batch, MODALITIES.index(modality), np.int32))
            vectors = []
            for rows in batches(len(rects), self._max_batch):
                self._crop(source, rects[rows], modality, color)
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
        images, kernel = self._session.buffers[IMAGES], self._kernels[frame.dtype.name]
        _, height, width, _ = images.host.shape
        self._rects.send(rects)
        # The 16-bit kernel has one program per box, as it needs the percentiles of the whole box first.
        programs_per_box = kernel.programs_for(height * width) if frame.dtype == np.uint8 else 1
        pointers = frame.pointer, self._rects.address, images.address
        integers = height, width, *crop_layout(frame.steps, modality, color)
        kernel.launch((len(rects), programs_per_box), pointers, integers)
