"""Staging buffers, and the launch of the crop kernels that travel in the bundle."""

import math
from typing import Any

import numpy as np

from reid_fast.core.types import Color, Modality, Pixels, Rects
from reid_fast.data.frames import DeviceFrame, crop_layout
from reid_fast.formats.bundle import KERNELS, Bundle
from reid_fast.formats.kernels import Image, read_index
from reid_fast.runtime.backends.tensorrt.device import Device


class Buffer:
    """Device memory with a pinned twin. The stream has to be idle before the same rows are sent again."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: type[np.generic]) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._device, self.address = device, device.allocate(size)
        self.host = device.pinned(size).view(dtype).reshape(shape)

    def send(self, rows: Pixels) -> None:
        self.host[: len(rows)] = rows
        self._device.upload(self.address, self.host[: len(rows)])

    def receive(self, count: int) -> Pixels:
        self._device.download(self.host[:count], self.address)
        self._device.wait()
        return self.host[:count].copy()

    def free(self) -> None:
        self._device.free(self.address)
        self._device.free(self.host)


class Cropper:
    def __init__(self, device: Device, bundle: Bundle) -> None:
        self._device, index = device, read_index(bundle)
        self._kernels: dict[int, tuple[Any, Image]] = {}  # by the bytes of a frame's element
        for size in (1, 2):
            for image in index.candidates(f"crop_u{8 * size}", device.arch) if index else []:
                kernel = device.load_kernel(bundle.file(f"{KERNELS}/{image.file}").read_bytes(), image.entry)
                if kernel is not None:
                    self._kernels[size] = kernel, image
                    break
        self._rects = Buffer(device, (bundle.manifest.max_batch, 4), np.int32)
        self._frame = Buffer(device, (1,), np.uint8)

    def takes(self, dtype: np.dtype[Any], color: Color) -> bool:
        """In a bundle without the 16-bit kernel, the 8-bit one cannot invert."""
        return dtype.itemsize in self._kernels and (color != "black-hot" or 2 in self._kernels)

    def upload(self, pixels: Pixels) -> DeviceFrame:
        """The buffer doubles when a frame outgrows it, and is otherwise reused."""
        if pixels.nbytes > self._frame.host.size:
            smaller, self._frame = self._frame, Buffer(self._device, (1 << (pixels.nbytes - 1).bit_length(),), np.uint8)
            smaller.free()
        raw = self._frame.host[: pixels.nbytes]
        staged = raw.view(pixels.dtype).reshape(pixels.shape)
        staged[...] = pixels
        self._device.upload(self._frame.address, raw)
        steps = tuple(stride // staged.itemsize for stride in staged.strides)
        return DeviceFrame(self._frame.address, staged.shape, steps, staged.dtype)

    def crop_into(self, images: Buffer, frame: DeviceFrame, rects: Rects, modality: Modality, color: Color) -> None:
        self._rects.send(rects)
        (kernel, image), (_, height, width, _) = self._kernels[frame.dtype.itemsize], images.host.shape
        pointers = map(np.uint64, (frame.pointer, self._rects.address, images.address))
        numbers = map(np.int32, (height, width, *crop_layout(frame.steps, modality, color)))
        hidden = np.uint64(0), np.uint64(0)  # Triton's scratch pointers
        grid = len(rects), -(-height * width // image.tile[0]) if frame.dtype == np.uint8 else 1
        self._device.launch(kernel, grid, image.threads, image.shared, [*pointers, *numbers, *hidden])
