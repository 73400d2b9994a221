"""The little that the runtime needs from CUDA, so that cuda-bindings or pycuda can supply it."""

import importlib.util
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels


class Device(ABC):
    """GPU 0's primary context, which torch and TensorRT use too, and a stream of our own.

    Every method but `active` and `close` has to be called inside `active()`.
    """

    name: str
    arch: int  # 87 for sm_87
    memory: int  # in bytes
    stream: int

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, and put the previous one back afterwards."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of `size` bytes on the GPU."""

    @abstractmethod
    def pinned(self, size: int) -> Pixels:
        """`size` page-locked bytes on the host."""

    @abstractmethod
    def free(self, memory: int | Pixels) -> None:
        """Give back what `allocate` or `pinned` returned."""

    @abstractmethod
    def upload(self, address: int, host: Pixels) -> None: ...

    @abstractmethod
    def download(self, host: Pixels, address: int) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Until our stream is idle."""

    @abstractmethod
    def wait_for_everything(self) -> None:
        """Until every stream of the context is idle."""

    @abstractmethod
    def load_kernel(self, image: bytes, entry: str) -> Any:
        """A kernel from a cubin or PTX, or None if this driver cannot load it."""

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, shared: int, arguments: list[Any]) -> None:
        """`arguments` are NumPy scalars of the parameters' types."""

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A call that does what `enqueue` does on our stream, as a CUDA graph where the adapter has them."""
        return enqueue

    @abstractmethod
    def close(self) -> None:
        """Free everything taken through this object."""


class Buffer:
    """Device memory, and page-locked host memory of the same shape through which it is copied.

    The stream has to be idle before the same rows are sent again.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._device, self.address = device, device.allocate(size)
        self.host = device.pinned(size).view(dtype).reshape(shape)

    def send(self, rows: Pixels) -> None:
        self.host[: len(rows)] = rows
        self._device.upload(self.address, self.host[: len(rows)])

    def receive(self, first_rows: slice) -> Pixels:
        self._device.download(self.host[first_rows], self.address)
        self._device.wait()
        return self.host[first_rows].copy()

    def free(self) -> None:
        self._device.free(self.address)
        self._device.free(self.host)


def cuda_failure(cause: object) -> ReidError:
    return ReidError(
        f"CUDA failed ({cause}). Check the driver with nvidia-smi, and that cuda-bindings or pycuda "
        "is for the same major CUDA version."
    )


def adapter() -> str | None:
    """cuda-bindings if it is installed, as it can replay graphs; else pycuda."""
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        return "cuda-bindings"
    return "pycuda" if importlib.util.find_spec("pycuda") else None


def open_device() -> Device:
    if adapter() == "pycuda":
        from reid_fast.runtime.backends.tensorrt.device_pycuda import PycudaDevice

        return PycudaDevice()
    from reid_fast.runtime.backends.tensorrt.device_bindings import BindingsDevice

    return BindingsDevice()
