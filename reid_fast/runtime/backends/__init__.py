"""Choosing a back end, and opening or building a bundle's engine on it."""

import importlib
import importlib.util
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from reid_fast.core.cuda import has_gpu
from reid_fast.core.errors import ReidError
from reid_fast.formats.bundle import Bundle, Graph
from reid_fast.runtime.backends.cpu.backend import DEFAULT, RUNTIMES, choose_runtime, chosen_runtime
from reid_fast.runtime.backends.tensorrt.cache import PLAN, EngineCache, Record
from reid_fast.runtime.backends.tensorrt.device import adapter
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY, load_plugins
from reid_fast.runtime.engine import Engine, Runner
from reid_fast.runtime.parity import Parity, Probes, require_crop_parity, require_parity, stored_probes

logger = logging.getLogger(__name__)

Backend = Literal["auto", "tensorrt", "cuda", "cpu"]
BEST_FIRST: tuple[Backend, ...] = ("tensorrt", "cuda", "cpu")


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
            logger.warning(f"The {name} back end cannot run here: {reason}")
    raise ReidError(f"The {name} back end cannot run here: {reason}")


def open_engine(bundle: Bundle, backend: Backend) -> Engine:
    """Never builds. Whatever can come out differently on this machine has to pass the bundle's probes."""
    chosen = choose(backend)
    try:
        open_runner = _opener(bundle, chosen)
    except ReidError as error:
        if backend != "auto":
            raise
        logger.warning(str(error))
        chosen = choose("auto", among=BEST_FIRST[1:])
        open_runner = _opener(bundle, chosen)
    if backend == "auto":
        logger.info(f"Using the {chosen} back end.")
    on_default = chosen == "cpu" and all(chosen_runtime(bundle, graph) == DEFAULT for graph in bundle.graphs)
    return Engine(bundle, chosen, open_runner, verify=not on_default or bundle.manifest.precision == "int8")


class Built(NamedTuple):
    engine: Engine
    parity: list[Parity]
    notes: list[str]  # what was tried, and what was kept


def build_engine(bundle: Bundle, backend: Backend, probe_sets: dict[str, Probes], rebuild: bool = True) -> Built:
    """Make the engine and check it. Without `rebuild`, a sound engine or an earlier choice is kept."""
    notes = []
    for graph in bundle.graphs:
        if backend == "tensorrt":
            cache = EngineCache(bundle, graph)
            record = (None if rebuild else _sound(cache)) or cache.build(probe_sets)
            notes += [f"{graph.file} on {record.target}: kept the {record.kept} graph.", *map(str, record.candidates)]
        elif backend == "cpu":
            # A graph that serves both modalities is judged on both, even if only one is being checked.
            whole = set(graph.modalities) <= set(bundle.modalities)
            probes = probe_sets if whole else stored_probes(bundle, graph.modalities)
            candidates = choose_runtime(bundle, graph, probes, again=rebuild)
            notes += [f"{graph.cpu_file} runs on {chosen_runtime(bundle, graph)}.", *map(str, candidates)]
    engine = Engine(bundle, backend, _opener(bundle, backend), verify=False)
    checks = require_parity(engine, probe_sets, engine.precision)
    if backend != "cpu":
        checks += require_crop_parity(engine, probe_sets, engine.precision)
    return Built(engine, checks, notes)


def _sound(cache: EngineCache) -> Record | None:
    try:
        return cache.verified(remedy="It is built now.")
    except ReidError as error:
        logger.warning(str(error))
        return None


def _opener(bundle: Bundle, backend: Backend) -> Callable[[Graph], Runner]:
    """For TensorRT, it raises at once unless every graph has a sound engine."""
    if backend == "tensorrt":
        caches = {graph: EngineCache(bundle, graph) for graph in bundle.graphs}
        records = {graph: cache.verified() for graph, cache in caches.items()}
        return lambda graph: _tensorrt_runner(bundle, caches[graph].folder, records[graph])
    if backend == "cuda":
        from reid_fast.runtime.backends.cuda.runner import CudaRunner

        if bundle.manifest.precision == "int8":
            logger.warning("The cuda back end has no int8 kernels, so it runs this bundle in fp16.")
        return partial(CudaRunner, bundle)
    return lambda graph: RUNTIMES[chosen_runtime(bundle, graph)](bundle, graph)


def _tensorrt_runner(bundle: Bundle, folder: Path, record: Record) -> Runner:
    import tensorrt

    from reid_fast.runtime.backends.tensorrt.runner import TensorRTRunner

    if LIBRARY in record.files:
        load_plugins(tensorrt, folder / LIBRARY)
    return TensorRTRunner(bundle, (folder / PLAN).read_bytes())
