"""The `tensorrt` back end's entry: which engines are built for a graph, and how they are opened."""

import importlib
import importlib.util
import logging
import shlex
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from reid_fast.core.cuda import has_gpu
from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import Bundle, Graph, Precision, is_bundle
from reid_fast.runtime.backends.base import NO_GPU, Backend, Sessions
from reid_fast.runtime.backends.tensorrt.cache import CachedEngine, EngineCache, current_target
from reid_fast.runtime.backends.tensorrt.device import adapter
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY, compile_plugins
from reid_fast.runtime.backends.tensorrt.uploader import FrameUploader
from reid_fast.runtime.backends.tensorrt.worker import Job, Verification, run_in_child
from reid_fast.runtime.cache import short_hash
from reid_fast.runtime.contest import Winners
from reid_fast.runtime.engine import OpenRunner, Runner, Session
from reid_fast.runtime.parity import Probes

if TYPE_CHECKING:
    import onnx

logger = logging.getLogger(__name__)

_OLDEST_VERSION = (10, 3)
_GRAPH = "graph.onnx"  # in a candidate's folder, where it is not one of the bundle's own


class TensorRTBackend(Backend):
    name = "tensorrt"
    uses_gpu = True
    runs_any_onnx = True

    def why_missing(self) -> str | None:
        if not has_gpu():
            return NO_GPU
        try:
            version = importlib.import_module("tensorrt").__version__
        except ImportError as error:
            return f"TensorRT cannot be imported ({error}). Install TensorRT 10.3 or later."
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_VERSION:
            return f"TensorRT {version} is too old. Install 10.3 or later."
        if adapter() is None or importlib.util.find_spec("onnx_graphsurgeon") is None:
            return "it needs reid-fast's tensorrt extra, and cuda-bindings or pycuda for this CUDA version."
        return None

    def prepare(self, bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], again: bool) -> list[str]:
        """Build the plain graph and, if it has operations for them, the graph with plugins. The faster one is kept."""
        cache = _cache_of(bundle, graph)
        engine = None if again else cache.find()
        if engine is None:
            from reid_fast.runtime.backends.tensorrt.swap import has_swappable

            builds = {"plain": partial(_build_plain, bundle, graph, probe_sets)}
            if has_swappable(bundle.file(graph.file), graph.fp32_stages):
                builds["plugins"] = partial(_build_with_plugins, bundle, graph, probe_sets)
            engine = cache.build(graph.file, builds)
        metadata = engine.metadata
        return [f"{graph.file} on {metadata.target}: kept the {metadata.kept} graph.", *map(str, metadata.candidates)]

    def opener(self, bundle: Bundle, threads: int | None) -> OpenRunner:
        remedy = f"Run: reid-fast check {shlex.quote(str(bundle.folder))}"
        engines = {graph: _cache_of(bundle, graph).require(remedy) for graph in bundle.graphs}
        return lambda graph: _open_runner(bundle, engines[graph])

    def uploader(self, model: Embedder) -> FrameUploader | None:
        return FrameUploader(Bundle.open(model.folder, model.modalities[0])) if is_bundle(model.folder) else None

    def sessions(self, model: "onnx.ModelProto", threads: int | None, precision: Precision = "fp32") -> Sessions:
        from reid_fast.runtime.fp16 import with_fp16_body

        # In fp32 TensorRT uses no tensor cores, as TF32 is off.
        graphs = {"fp32": model, "fp16": with_fp16_body(model)} if precision == "fp32" else {precision: model}
        serialised = {name: graph.SerializeToString() for name, graph in graphs.items() if graph}
        openers: dict[str, Callable[[], Session]] = {
            name: partial(_open_session, name, graph) for name, graph in serialised.items()
        }
        return Sessions(openers, Winners(*map(short_hash, serialised.values()), current_target()))


def _cache_of(bundle: Bundle, graph: Graph) -> EngineCache:
    return EngineCache(f"{bundle.manifest.files[graph.file].sha256} {bundle.manifest.max_batch}")


def _build_plain(bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], folder: Path) -> float:
    return _build_and_verify(bundle.file(graph.file), bundle, graph, probe_sets, folder)


def _build_with_plugins(bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], folder: Path) -> float:
    import onnx

    from reid_fast.runtime.backends.tensorrt.swap import with_plugins

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        compile_plugins(bundle, Path(scratch)).replace(folder / LIBRARY)
    onnx.save(with_plugins(onnx.load(bundle.file(graph.file)), graph.fp32_stages), folder / _GRAPH)
    return _build_and_verify(folder / _GRAPH, bundle, graph, probe_sets, folder)


def _build_and_verify(file: Path, bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], folder: Path) -> float:
    for name, probes in probe_sets.items():
        probes.only(graph.modalities).save(folder / f"{name}.safetensors")
    verification = Verification(bundle.folder, graph.modalities)
    return run_in_child(Job(file, folder, bundle.manifest.max_batch, verification))


def _open_runner(bundle: Bundle, engine: CachedEngine) -> Runner:
    from reid_fast.runtime.backends.tensorrt.runner import TensorRTRunner

    return TensorRTRunner(bundle, engine.folder)


def _open_session(precision: str, graph: bytes) -> Session:
    """The engine is built on first use."""
    from reid_fast.runtime.backends.tensorrt.session import TensorRTSession

    def build(folder: Path) -> float:
        (folder / _GRAPH).write_bytes(graph)
        return run_in_child(Job(folder / _GRAPH, folder, max_batch=1))

    cache = EngineCache(short_hash(graph))
    engine = cache.find() or cache.build("the detector", {precision: build})
    return TensorRTSession(engine.folder, max_batch=1, remedy=f"Delete {engine.folder} to build it again.")
