"""Uploading frames, and making a detector's input from them with a bundle's kernels."""

import logging
import math
import threading
import weakref

import numpy as np

from reid_fast.core.types import Pixels
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends.tensorrt.device import open_device
from reid_fast.runtime.backends.tensorrt.kernels import load_kernels
from reid_fast.runtime.fork import finalize_in_this_process, leak_in_forked_children
from reid_fast.runtime.uploads import DeviceInput, Upload, device_copy

logger = logging.getLogger(__name__)

_KERNELS = {"float32": "detector_input_fp32", "float16": "detector_input_fp16"}  # by the input's type
_LARGEST_TABLE = 3 * 256 * 4  # of a `DeviceInput`'s levels, in bytes
_MAX_LEVELS_APART = 2  # OpenCV and Pillow round along the way, and the kernel only at the end


class FrameUploader:
    """An `Uploader` with a stream of its own. Each frame keeps it open, and calls from several threads take turns.

    Args:
        bundle: Supplies the kernels. Without them `upload` gives frames back as they are, and the CPU prepares them.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._device, self._lock = open_device(), threading.Lock()
        finalize_in_this_process(self, self._device.close)
        leak_in_forked_children(self)
        self._spare: list[tuple[int, int]] = []  # the size and address of memory whose frame has been dropped
        self._checked: set[tuple[object, ...]] = set()
        with self._device.active():
            self._kernels = load_kernels(self._device, bundle, _KERNELS)
            self._levels = self._device.allocate(_LARGEST_TABLE)
        if not self._kernels:
            logger.info(
                f"{bundle.folder} lacks the kernels for a detector's input, so the CPU makes it, which is slower. "
                "Build it again where Triton is installed."
            )

    def upload(self, frame: Pixels) -> Pixels:
        """16 bits are left on the host, where a detector's input is stretched by the whole frame's percentiles."""
        if not self._kernels or frame.dtype != np.uint8:
            return frame
        dense = np.ascontiguousarray(frame)
        with self._lock, self._device.active():
            address = self._memory(dense.nbytes)
            self._device.upload(address, dense)
            self._device.wait()
        upload = Upload(dense, address, self)
        weakref.finalize(upload, self._spare.append, (dense.nbytes, address))
        return np.asarray(upload)

    def _memory(self, size: int) -> int:
        """A dropped frame's if one has this size, as allocating is slow."""
        while self._spare:
            spare_size, address = self._spare.pop()
            if spare_size == size:
                return address
            self._device.free(address)
        return self._device.allocate(size)

    def write(self, values: DeviceInput, address: int) -> None:
        """The first input of each kind is compared with the CPU's. If they differ, the CPU makes all later ones."""
        kind = values.picture.shape, values.size, values.levels.dtype
        with self._lock, self._device.active():
            if self._kernels:
                self._launch(values, address)
                if kind not in self._checked and not self._matches_host(values, address):
                    logger.warning("The GPU makes the detector's input wrongly, so the CPU makes it from now on.")
                    self._kernels = {}
                self._checked.add(kind)
            if not self._kernels:
                on_host = np.ascontiguousarray(values.on_host())
                self._device.upload(address, on_host)
            self._device.wait()

    def _launch(self, values: DeviceInput, address: int) -> None:
        kernel, picture = self._kernels[values.levels.dtype.name], device_copy(values.picture)
        assert picture
        self._device.upload(self._levels, values.levels)
        grid = kernel.programs_for(math.prod(values.size)), 1
        kernel.launch(grid, (picture.pointer, self._levels, address), values.kernel_integers())

    def _matches_host(self, values: DeviceInput, address: int) -> bool:
        expected = np.ascontiguousarray(values.on_host())
        made = np.empty_like(expected)
        self._device.download(made, address)
        self._device.wait()
        one_level = np.abs(np.diff(values.levels)).max()
        return bool(np.abs(made - expected).max() < (_MAX_LEVELS_APART + 0.5) * one_level)
