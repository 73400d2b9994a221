"""The little that the runtime needs from CUDA, so that cuda-bindings or pycuda can supply it."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from reid_fast.core.types import Pixels


class Device(ABC):
    """GPU 0's primary context, which torch and TensorRT use too, and a stream of our own.

    Every method but `active` and `close` has to be called inside `active()`.
    """

    name: str
    arch: int  # 87 for sm_87
    driver: int  # 12060 for CUDA 12.6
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


def adapter() -> str | None:
    """cuda-bindings if it is installed, as it can replay graphs; else pycuda."""
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        return "cuda-bindings"
    return "pycuda" if importlib.util.find_spec("pycuda") else None


def open_device(name: str | None = None) -> Device:
    if (name or adapter()) == "pycuda":
        from reid_fast.runtime.backends.tensorrt.device_pycuda import PycudaDevice

        return PycudaDevice()
    from reid_fast.runtime.backends.tensorrt.device_bindings import BindingsDevice

    return BindingsDevice()
