"""`Device` on pycuda, which has no CUDA graphs. `autoinit` would make a second context, so it is never used."""

import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pycuda import driver as cu

from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.core.types import Pixels
from reid_fast.runtime.backends.tensorrt.device import Device, cuda_failure


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except cu.MemoryError as error:
        raise ReidError(OUT_OF_MEMORY) from error
    except cu.Error as error:
        raise cuda_failure(error) from error


@functools.cache
def _primary_context() -> Any:
    """Kept for the life of the process: pycuda's `detach` would leave it pushed on the calling thread."""
    return cu.Device(0).retain_primary_context()


class PycudaDevice(Device):
    def __init__(self) -> None:
        with _errors():
            cu.init()
            gpu = cu.Device(0)
            major, minor = gpu.compute_capability()
            self.name, self.arch, self.memory = gpu.name(), 10 * major + minor, gpu.total_memory()
            self._context = _primary_context()
        self._taken: dict[int, Any] = {}  # allocations by address
        self._modules: list[Any] = []
        with self.active():
            self._stream = cu.Stream(flags=1)  # CU_STREAM_NON_BLOCKING
        self.stream = self._stream.handle

    @contextmanager
    def active(self) -> Iterator[None]:
        with _errors():
            self._context.push()
            try:
                yield
            finally:
                cu.Context.pop()

    def allocate(self, size: int) -> int:
        allocation = cu.mem_alloc(size)
        self._taken[int(allocation)] = allocation
        return int(allocation)

    def pinned(self, size: int) -> Pixels:
        array = cu.pagelocked_empty(size, np.uint8)
        self._taken[array.ctypes.data] = array.base
        return array

    def free(self, memory: int | Pixels) -> None:
        self._taken.pop(memory if isinstance(memory, int) else memory.ctypes.data).free()

    def upload(self, address: int, host: Pixels) -> None:
        cu.memcpy_htod_async(address, host, self._stream)

    def download(self, host: Pixels, address: int) -> None:
        cu.memcpy_dtoh_async(host, address, self._stream)

    def wait(self) -> None:
        self._stream.synchronize()

    def wait_for_everything(self) -> None:
        cu.Context.synchronize()

    def load_kernel(self, image: bytes, entry: str) -> Any:
        try:
            self._modules.append(cu.module_from_buffer(image + b"\0"))
        except cu.Error:
            return None
        return self._modules[-1].get_function(entry)

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, shared: int, arguments: list[Any]) -> None:
        packed = struct.pack("".join(argument.dtype.char for argument in arguments), *arguments)
        kernel._launch_kernel(grid, (threads, 1, 1), packed, shared, self._stream)

    def close(self) -> None:
        if self._stream is not None:
            with self.active():
                self.wait()
                while self._taken:
                    self._taken.popitem()[1].free()
                self._modules, self._stream = [], None
