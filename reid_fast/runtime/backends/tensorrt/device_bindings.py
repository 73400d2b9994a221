"""`Device` on cuda-bindings' driver API, with CUDA graphs."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.core.types import Pixels
from reid_fast.runtime.backends.tensorrt.device import Device, cuda_failure


def _checked(result: tuple[Any, ...]) -> Any:
    """Each call returns its status, then its value if it has one."""
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise ReidError(OUT_OF_MEMORY)
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise cuda_failure(result[0].name)
    return result[-1]


class BindingsDevice(Device):
    def __init__(self) -> None:
        _checked(cu.cuInit(0))
        self._gpu = _checked(cu.cuDeviceGet(0))
        self.name = _checked(cu.cuDeviceGetName(256, self._gpu)).partition(b"\0")[0].decode()
        attribute = cu.CUdevice_attribute
        major = _checked(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._gpu))
        minor = _checked(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._gpu))
        self.arch, self.memory = 10 * major + minor, _checked(cu.cuDeviceTotalMem(self._gpu))
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(self._gpu))
        self._taken: dict[int, Callable[[], Any]] = {}  # how to release each handle or address
        with self.active():
            self._stream = _checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.stream = self._own(self._stream, cu.cuStreamDestroy)

    def _own(self, handle: Any, release: Callable[[Any], Any]) -> int:
        self._taken[int(handle)] = lambda: release(handle)
        return int(handle)

    @contextmanager
    def active(self) -> Iterator[None]:
        _checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return self._own(_checked(cu.cuMemAlloc(size)), cu.cuMemFree)

    def pinned(self, size: int) -> Pixels:
        address = self._own(_checked(cu.cuMemAllocHost(size)), cu.cuMemFreeHost)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def free(self, memory: int | Pixels) -> None:
        self._taken.pop(memory if isinstance(memory, int) else memory.ctypes.data)()

    def upload(self, address: int, host: Pixels) -> None:
        _checked(cu.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, self._stream))

    def download(self, host: Pixels, address: int) -> None:
        _checked(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self._stream))

    def wait(self) -> None:
        _checked(cu.cuStreamSynchronize(self._stream))

    def wait_for_everything(self) -> None:
        _checked(cu.cuCtxSynchronize())

    def load_kernel(self, image: bytes, entry: str) -> Any:
        terminated = np.frombuffer(image + b"\0", np.uint8)
        status, module = cu.cuModuleLoadData(terminated.ctypes.data)
        if status != cu.CUresult.CUDA_SUCCESS:
            return None
        self._own(module, cu.cuModuleUnload)
        return _checked(cu.cuModuleGetFunction(module, entry.encode()))

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, shared: int, arguments: list[Any]) -> None:
        values = [np.array(argument) for argument in arguments]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        _checked(cu.cuLaunchKernel(kernel, *grid, 1, threads, 1, 1, shared, self._stream, addresses.ctypes.data, 0))

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        _checked(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            enqueue()
        finally:
            captured = cu.cuStreamEndCapture(self._stream)
        graph = _checked(captured)
        self._own(graph, cu.cuGraphDestroy)
        runnable = _checked(cu.cuGraphInstantiate(graph, 0))
        self._own(runnable, cu.cuGraphExecDestroy)
        return lambda: _checked(cu.cuGraphLaunch(runnable, self._stream))

    def close(self) -> None:
        if self._taken:
            with self.active():
                cu.cuStreamSynchronize(self._stream)
                while self._taken:
                    self._taken.popitem()[1]()
            cu.cuDevicePrimaryCtxRelease(self._gpu)
