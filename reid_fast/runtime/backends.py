"""Choosing a back end, and opening or building a bundle's engine on it."""

import ctypes
import importlib.util
from collections.abc import Sequence
from typing import Literal, get_args

from reid_fast.errors import ReidError
from reid_fast.progress import say
from reid_fast.runtime.bundle import PROBES, Bundle
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.parity import Parity, Probes, require_parity
from reid_fast.storage import staged

Backend = Literal["auto", "tensorrt", "cuda", "cpu"]

_PACKAGES = {
    "tensorrt": (("tensorrt", "cuda"), "Install TensorRT 10.3 or later, and reid-fast's tensorrt extra."),
    "cuda": (("torch", "timm", "triton"), "Install a CUDA build of torch, and reid-fast's train extra."),
}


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
        return "no NVIDIA GPU or driver was found. Choose the cpu back end, or check nvidia-smi."
    packages, remedy = _PACKAGES[backend]
    for package in packages:
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed. {remedy}"
    if backend == "cuda":
        import torch

        if not torch.cuda.is_available():
            return f"torch cannot use the GPU. {remedy}"
    return None


def choose(backend: Backend, among: Sequence[Backend] = ("tensorrt", "cuda", "cpu")) -> Backend:
    if backend not in get_args(Backend):
        raise ReidError(f"There is no back end {backend!r}. Choose from {', '.join(get_args(Backend))}.")
    if backend == "auto":
        return next(name for name in among if why_missing(name) is None)
    if reason := why_missing(backend):
        raise ReidError(f"The {backend} back end cannot run here: {reason}")
    return backend


def open_engine(bundle: Bundle, backend: Backend) -> Engine:
    """Never builds. A GPU engine has to pass the bundle's probes, since the bundle may come from elsewhere."""
    chosen, plan = choose(backend), b""
    if chosen == "tensorrt":
        from reid_fast.runtime.trt import plan_path

        unbuilt = f"TensorRT has no engine for this bundle here yet. Run: reid-fast build {bundle.folder}"
        if plan_path(bundle).is_file():
            plan = plan_path(bundle).read_bytes()
        elif backend == "auto":
            say(unbuilt)
            chosen = choose("auto", among=("cuda", "cpu"))
        else:
            raise ReidError(unbuilt)
    if backend == "auto":
        say(f"Using the {chosen} back end.")
    engine = _create(bundle, chosen, plan)
    if chosen != "cpu":
        require_parity(engine, stored_probes(bundle), engine.precision)
    return engine


def build_engine(bundle: Bundle, backend: Backend, probe_sets: dict[str, Probes]) -> Sequence[Parity]:
    """Make the engine and check it. A TensorRT engine enters the cache only once it has passed."""
    precision = bundle.manifest.precision
    if backend != "tensorrt":
        return require_parity(_create(bundle, backend), probe_sets, precision)

    from reid_fast.runtime import trt
    from reid_fast.runtime.trt_builder import build_plan

    say("Building the TensorRT engine, which can take minutes.")
    plan = build_plan(trt.tensorrt, trt.LOGGER, bundle)
    results = require_parity(_create(bundle, backend, plan), probe_sets, precision)
    with staged(trt.plan_path(bundle)) as draft:
        draft.write_bytes(plan)
    return results


def stored_probes(bundle: Bundle) -> dict[str, Probes]:
    return {"generated": Probes.load(bundle.file(PROBES))}


def _create(bundle: Bundle, backend: Backend, plan: bytes = b"") -> Engine:
    if backend == "tensorrt":
        from reid_fast.runtime.trt import TensorRTEngine

        return TensorRTEngine(bundle, plan)
    if backend == "cuda":
        from reid_fast.runtime.cuda import CudaEngine

        return CudaEngine(bundle)
    from reid_fast.runtime.cpu import CpuEngine

    return CpuEngine(bundle)
