"""Staging buffers, and the launch of the crop kernel that travels in the bundle."""

import math
from typing import Any

import numpy as np

from reid_fast.data.dataset import Modality
from reid_fast.data.preprocess import Color, Pixels
from reid_fast.runtime.bundle import KERNELS, Bundle
from reid_fast.runtime.compiled import Image, read_index
from reid_fast.runtime.frames import DeviceFrame, Rects, crop_layout
from reid_fast.runtime.trt.device import Device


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
    def __init__(self, device: Device, kernel: Any, image: Image, max_batch: int) -> None:
        self._device, self._kernel, self._image = device, kernel, image
        self._rects, self._frame = Buffer(device, (max_batch, 4), np.int32), Buffer(device, (1,), np.uint8)

    @classmethod
    def load(cls, device: Device, bundle: Bundle) -> "Cropper | None":
        index = read_index(bundle)
        for image in index.candidates("crop_u8", device.arch) if index else []:
            kernel = device.load_kernel(bundle.file(f"{KERNELS}/{image.file}").read_bytes(), image.entry)
            if kernel is not None:
                return cls(device, kernel, image, bundle.manifest.max_batch)
        return None

    def upload(self, pixels: Pixels) -> DeviceFrame:
        """The buffer doubles when a frame outgrows it, and is otherwise reused."""
        if pixels.size > self._frame.host.size:
            smaller, self._frame = self._frame, Buffer(self._device, (1 << (pixels.size - 1).bit_length(),), np.uint8)
            smaller.free()
        staged = self._frame.host[: pixels.size].reshape(pixels.shape)
        staged[...] = pixels
        self._device.upload(self._frame.address, staged)
        return DeviceFrame(self._frame.address, staged.shape, staged.strides)

    def crop_into(self, images: Buffer, frame: DeviceFrame, rects: Rects, modality: Modality, color: Color) -> None:
        self._rects.send(rects)
        _, height, width, _ = images.host.shape
        pointers = map(np.uint64, (frame.pointer, self._rects.address, images.address))
        numbers = map(np.int32, (height, width, *crop_layout(frame.strides, modality, color)))
        hidden = np.uint64(0), np.uint64(0)  # Triton's scratch pointers
        grid = len(rects), -(-height * width // self._image.tile[0])
        self._device.launch(self._kernel, grid, self._image.threads, self._image.shared, [*pointers, *numbers, *hidden])
