"""The back ends, and the choice among them. Each is a folder here, with one entry in `BACKENDS`."""

import logging
from collections.abc import Iterable

from reid_fast.core.cuda import has_gpu
from reid_fast.core.errors import ReidError
from reid_fast.runtime.backends.base import Backend, BackendName
from reid_fast.runtime.backends.cpu.backend import CpuBackend
from reid_fast.runtime.backends.cuda.backend import CudaBackend
from reid_fast.runtime.backends.tensorrt.backend import TensorRTBackend

__all__ = ["BACKENDS", "Backend", "BackendName", "choose"]

logger = logging.getLogger(__name__)

# The fastest first.
BACKENDS: dict[BackendName, Backend] = {each.name: each for each in (TensorRTBackend(), CudaBackend(), CpuBackend())}


def choose(name: BackendName, among: Iterable[BackendName] = tuple(BACKENDS)) -> Backend:
    """The back end of that name or, for `auto`, the first of `among` that can run here.

    Where there is a GPU, `auto` says why it passes over a faster back end.
    """
    if name != "auto" and name not in BACKENDS:
        raise ReidError(f"There is no back end {name!r}. Choose from auto, {', '.join(BACKENDS)}.")
    candidates = [BACKENDS[each] for each in (among if name == "auto" else [name])]
    for backend in candidates:
        reason = backend.why_missing()
        if reason is None:
            return backend
        refusal = f"The {backend.name} back end cannot run here: {reason}"
        if backend is not candidates[-1] and has_gpu():
            logger.warning(refusal)
    raise ReidError(refusal)
