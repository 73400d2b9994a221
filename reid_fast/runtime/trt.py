"""The `tensorrt` back end. It needs no torch: memory and the stream come from cuda-bindings."""

import hashlib
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt
from cuda.bindings import runtime as cudart

from reid_fast.data.preprocess import Pixels
from reid_fast.errors import ReidError
from reid_fast.runtime.bundle import EMBEDDINGS, GRAPH, IMAGES, MODALITY, Bundle
from reid_fast.runtime.embedder import Codes, Vectors
from reid_fast.runtime.engine import Engine
from reid_fast.storage import cache_folder

LOGGER = tensorrt.Logger(tensorrt.Logger.WARNING)  # TensorRT keeps the first logger for the whole process


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns the status first, then the value if there is one."""
    if result[0] != cudart.cudaError_t.cudaSuccess:
        raise ReidError(f"CUDA reported {result[0].name}. Check the driver and the free memory with nvidia-smi.")
    return result[-1]


def plan_path(bundle: Bundle) -> Path:
    """Where this bundle's engine is cached for the current GPU and TensorRT version."""
    gpu = _checked(cudart.cudaGetDeviceProperties(_checked(cudart.cudaGetDevice())))
    manifest = bundle.manifest
    key = (
        manifest.files[GRAPH].sha256,
        manifest.max_batch,
        gpu.name,
        gpu.major,
        gpu.minor,
        tensorrt.__version__,
    )
    return cache_folder() / "engines" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.plan"


def _release(stream: Any, buffers: dict[str, int]) -> None:
    for pointer in buffers.values():
        cudart.cudaFree(pointer)
    cudart.cudaStreamDestroy(stream)


class TensorRTEngine(Engine):
    """Calls from several threads take turns."""

    backend = "tensorrt"

    def __init__(self, bundle: Bundle, plan: bytes) -> None:
        super().__init__(bundle)
        self._device = _checked(cudart.cudaGetDevice())
        self._runtime = tensorrt.Runtime(LOGGER)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context = self._engine.create_execution_context() if self._engine is not None else None
        if self._context is None:
            raise ReidError(
                "TensorRT could not load the engine; its log above has the cause. "
                f"Build it again with: reid-fast build {bundle.folder} --backend tensorrt"
            )
        self._stream = _checked(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        self._buffers: dict[str, int] = {}
        weakref.finalize(self, _release, self._stream, self._buffers)
        row_bytes = {IMAGES: self.size[0] * self.size[1] * 3, MODALITY: 4, EMBEDDINGS: self.dimension * 4}
        for name, size in row_bytes.items():
            self._buffers[name] = int(_checked(cudart.cudaMalloc(size * self.max_batch)))
            self._context.set_tensor_address(name, self._buffers[name])
        self._lock = threading.Lock()

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        assert self._context is not None
        vectors = np.empty((len(pixels), self.dimension), np.float32)
        upload, download = (
            cudart.cudaMemcpyKind.cudaMemcpyHostToDevice,
            cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost,
        )
        with self._lock:
            _checked(cudart.cudaSetDevice(self._device))
            accepted = True
            for name, array in ((IMAGES, pixels), (MODALITY, codes)):
                accepted &= self._context.set_input_shape(name, array.shape)
                self._copy(self._buffers[name], array.ctypes.data, array.nbytes, upload)
            if not accepted or not self._context.execute_async_v3(int(self._stream)):
                raise ReidError("TensorRT could not run the engine; its log above has the cause. Build it again.")
            self._copy(vectors.ctypes.data, self._buffers[EMBEDDINGS], vectors.nbytes, download)
            _checked(cudart.cudaStreamSynchronize(self._stream))
        return vectors

    def _copy(self, target: int, source: int, size: int, direction: Any) -> None:
        _checked(cudart.cudaMemcpyAsync(target, source, size, direction, self._stream))
