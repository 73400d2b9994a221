"""Choosing a back end, and opening or building a bundle's engine on it."""

import ctypes
import importlib
import importlib.util
from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

from reid_fast.errors import ReidError
from reid_fast.progress import say
from reid_fast.runtime.bundle import Bundle, Graph
from reid_fast.runtime.engine import Engine, Runner
from reid_fast.runtime.parity import Parity, Probes, require_crop_parity, require_parity
from reid_fast.runtime.trt.cache import PLAN, EngineCache
from reid_fast.runtime.trt.device import adapter
from reid_fast.runtime.trt.plugins import LIBRARY, load_plugins

Backend = Literal["auto", "tensorrt", "cuda", "cpu"]
BEST_FIRST: tuple[Backend, ...] = ("tensorrt", "cuda", "cpu")


def has_gpu() -> bool:
    """Ask the driver itself: importing torch is slow, and TensorRT can crash where there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def why_missing(backend: str) -> str | None:
    """The cause and the remedy if this back end cannot run here."""
    if backend == "cpu":
        return None
    if not has_gpu():
        return "no NVIDIA GPU or driver was found. Check nvidia-smi, or choose the cpu back end."
    if backend == "cuda":
        installed = all(map(importlib.util.find_spec, ("torch", "timm", "triton")))
        usable = installed and importlib.import_module("torch").cuda.is_available()
        return None if usable else "it needs a CUDA build of torch with Triton, and reid-fast's train extra."
    try:
        version = importlib.import_module("tensorrt").__version__
    except ImportError as error:
        return f"TensorRT cannot be imported ({error}). Install TensorRT 10.3 or later."
    if tuple(map(int, version.split(".")[:2])) < (10, 3):
        return f"TensorRT {version} is too old. Install 10.3 or later."
    if adapter() is None or importlib.util.find_spec("onnx_graphsurgeon") is None:
        return "it needs reid-fast's tensorrt extra, and cuda-bindings or pycuda for this CUDA version."
    return None


def choose(backend: Backend, among: Sequence[Backend] = BEST_FIRST) -> Backend:
    """Where there is a GPU, `auto` says why it passes over a faster back end."""
    if backend not in get_args(Backend):
        raise ReidError(f"There is no back end {backend!r}. Choose from {', '.join(get_args(Backend))}.")
    for name in among if backend == "auto" else [backend]:
        reason = why_missing(name)
        if reason is None:
            return name
        if backend == "auto" and has_gpu():
            say(f"The {name} back end cannot run here: {reason}")
    raise ReidError(f"The {name} back end cannot run here: {reason}")


def open_engine(bundle: Bundle, backend: Backend) -> Engine:
    """Never builds. Whatever can come out differently on this machine has to pass the bundle's probes."""
    chosen = choose(backend)
    if chosen == "tensorrt":
        try:
            for graph in bundle.graphs:
                EngineCache(bundle, graph).verified()
        except ReidError as error:
            if backend != "auto":
                raise
            say(str(error))
            chosen = choose("auto", among=BEST_FIRST[1:])
    if backend == "auto":
        say(f"Using the {chosen} back end.")
    return _engine(bundle, chosen, verify=chosen != "cpu" or bundle.manifest.precision == "int8")


def build_engine(
    bundle: Bundle, backend: Backend, probe_sets: dict[str, Probes], rebuild: bool = True
) -> tuple[Engine, list[Parity]]:
    """Make the engine and check it. Without `rebuild`, a sound TensorRT engine in the cache is kept."""
    for cache in (EngineCache(bundle, graph) for graph in bundle.graphs if backend == "tensorrt"):
        if rebuild or not _is_sound(cache):
            cache.build(probe_sets)
    engine = _engine(bundle, backend, verify=False)
    checks = require_parity(engine, probe_sets, engine.precision)
    return engine, checks + (require_crop_parity(engine, probe_sets, engine.precision) if backend != "cpu" else [])


def _is_sound(cache: EngineCache) -> bool:
    try:
        cache.verified()
    except ReidError as error:
        say(str(error).partition(" Run: ")[0])
        return False
    return True


def _engine(bundle: Bundle, backend: Backend, verify: bool) -> Engine:
    if (backend, bundle.manifest.precision) == ("cuda", "int8"):
        say("The cuda back end has no int8 kernels, so it runs this bundle in fp16.")
    return Engine(bundle, backend, partial(_runner, bundle, backend), verify)


def _runner(bundle: Bundle, backend: Backend, graph: Graph) -> Runner:
    if backend == "tensorrt":
        import tensorrt

        from reid_fast.runtime.trt.runner import TensorRTRunner

        cache = EngineCache(bundle, graph)
        if LIBRARY in cache.verified().files:
            load_plugins(tensorrt, cache.folder / LIBRARY)
        return TensorRTRunner(bundle, (cache.folder / PLAN).read_bytes())
    if backend == "cuda":
        from reid_fast.runtime.cuda import CudaRunner

        return CudaRunner(bundle, graph)
    from reid_fast.runtime.cpu import CpuRunner

    return CpuRunner.open(bundle, graph)
