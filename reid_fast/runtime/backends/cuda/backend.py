"""The `cuda` back end's entry. It imports torch only once it is asked for."""

import importlib
import importlib.util
import logging

from reid_fast.core.cuda import has_gpu
from reid_fast.formats.bundle import Bundle, Precision
from reid_fast.runtime.backends.base import NO_GPU, Backend
from reid_fast.runtime.engine import OpenRunner

logger = logging.getLogger(__name__)


class CudaBackend(Backend):
    name = "cuda"
    uses_gpu = True
    runs_any_onnx = False

    def why_missing(self) -> str | None:
        if not has_gpu():
            return NO_GPU
        is_installed = all(map(importlib.util.find_spec, ("torch", "timm", "triton")))
        if is_installed and importlib.import_module("torch").cuda.is_available():
            return None
        return "it needs a CUDA build of torch with Triton, and reid-fast's train extra."

    def precision_of(self, bundle: Bundle) -> Precision:
        return "fp16" if bundle.manifest.precision == "int8" else bundle.manifest.precision

    def opener(self, bundle: Bundle, threads: int | None) -> OpenRunner:
        from reid_fast.runtime.backends.cuda.runner import CudaRunner, fold_bundle

        if bundle.manifest.precision == "int8":
            logger.warning("The cuda back end has no int8 kernels, so it runs this bundle in fp16.")
        return lambda graph: CudaRunner(
            fold_bundle(bundle, graph), bundle.manifest.model.size, bundle.manifest.max_batch
        )
