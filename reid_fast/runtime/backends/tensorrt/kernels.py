"""Loading and launching the Triton kernels that travel in a bundle, without Triton."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from reid_fast.formats.bundle import KERNELS, Bundle
from reid_fast.formats.kernels import KernelImage, read_kernel_index
from reid_fast.runtime.backends.tensorrt.device import Device


class Kernel(NamedTuple):
    """Its methods, like `load_kernels`, have to be called while the device is active."""

    device: Device
    handle: Any
    image: KernelImage

    def programs_for(self, pixels: int) -> int:
        return math.ceil(pixels / self.image.tile[0])

    def launch(self, grid: tuple[int, int], pointers: Iterable[int], integers: Iterable[int]) -> None:
        scratch = np.uint64(0), np.uint64(0)  # Triton appends two pointers, which these kernels do not use
        arguments = [*map(np.uint64, pointers), *map(np.int32, integers), *scratch]
        self.device.launch(self.handle, grid, self.image.threads, self.image.shared, arguments)


def load_kernels(device: Device, bundle: Bundle, names: dict[str, str]) -> dict[str, Kernel]:
    """The kernels of these names, under the same keys. Empty unless the bundle has every one for this GPU."""
    index, kernels = read_kernel_index(bundle), {}
    for key, name in names.items():
        for image in index.candidates(name, device.arch) if index else []:
            handle = device.load_kernel(bundle.file(f"{KERNELS}/{image.file}").read_bytes(), image.entry)
            if handle is not None:
                kernels[key] = Kernel(device, handle, image)
                break
        else:
            return {}
    return kernels
