"""Which runtime the `cpu` back end uses for a graph: timed when the engine is built, and remembered per machine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from typing import TYPE_CHECKING

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Codes, Pixels, Vectors
from reid_fast.formats.bundle import Bundle, Graph, Precision
from reid_fast.runtime.backends.base import Backend, Sessions
from reid_fast.runtime.backends.cpu import onnx_runtime, processor
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cpu.openvino import OpenVinoSession
from reid_fast.runtime.cache import short_hash
from reid_fast.runtime.contest import Winners, hold_contest, time_per_image, winner
from reid_fast.runtime.engine import Engine, OpenRunner, Runner, Session, SessionRunner
from reid_fast.runtime.parity import TOLERANCES, Probes, require_parity, stored_probes

if TYPE_CHECKING:
    import onnx

ONNX_RUNTIME, OPENVINO, OPENVINO_BF16 = "ONNX Runtime", "OpenVINO", "OpenVINO bf16"

# A graph of up to this size compiles in a fraction of a second, and a compiled copy for each batch size costs little.
_SMALL_GRAPH_BYTES = 16 << 20
_BATCH_SIZES, _BATCH_SIZES_OF_A_SMALL_GRAPH = (1, 8), (1, 2, 4, 8, 32)
_SECONDS_PER_BATCH_SIZE = 0.2
# bf16's mean loss of cosine may be this share of what parity allows one picture, as the probes are few. Their lowest
# cosine would be no guide: it is that of a blank picture, which loses far more than any person does.
_BF16_MARGIN = 0.15
_CONTEST = "runtime"
# This ONNX Runtime, the last for Python 3.10, gets HFF's batches wrong in int8 with AMX, and single pictures right.
_WRONG_BATCHES_WITH_AMX = "1.23."


class _OneAtATime(SessionRunner):
    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        run_one = super().run
        return np.concatenate([run_one(pixels[k : k + 1], codes[k : k + 1]) for k in range(len(pixels))])


def _is_small(bundle: Bundle, graph: Graph) -> bool:
    return bundle.manifest.files[graph.cpu_file].size <= _SMALL_GRAPH_BYTES


def _on_onnx_runtime(bundle: Bundle, graph: Graph, threads: int | None = None, keep: bool = False) -> Runner:
    model: str | onnx.ModelProto = str(bundle.file(graph.cpu_file))
    if bundle.manifest.precision == "fp16":
        # Imported only here, as importing onnx takes longer than opening a small bundle.
        from reid_fast.runtime.backends.cpu.widen import read_widened

        model = read_widened(bundle.folder / graph.cpu_file)
    session, is_int8 = OnnxRuntimeSession(model, threads=threads), bundle.manifest.precision == "int8"
    if is_int8 and processor.has_amx() and (_version("onnxruntime") or "").startswith(_WRONG_BATCHES_WITH_AMX):
        return _OneAtATime(session)
    return SessionRunner(session, same_on_every_machine=not is_int8)  # int8 depends on the processor's instructions


def _on_openvino(
    bundle: Bundle, graph: Graph, threads: int | None = None, keep: bool = False, floats: str = "f32"
) -> Runner:
    sizes = _BATCH_SIZES_OF_A_SMALL_GRAPH if _is_small(bundle, graph) else _BATCH_SIZES
    batch_sizes = {min(size, bundle.manifest.max_batch) for size in sizes}
    graph_hash = bundle.manifest.files[graph.cpu_file].sha256 if keep else None
    rewrite_for_bf16 = floats == "bf16" and bundle.manifest.precision == "fp16"  # int8's own error is far larger
    file = bundle.file(graph.cpu_file)
    return SessionRunner(OpenVinoSession(file, floats, batch_sizes, threads, graph_hash, rewrite_for_bf16))


# Each opens a bundle's graph. With `keep`, whatever it compiles is cached for the next time.
RUNTIMES: dict[str, Callable[..., Runner]] = {
    ONNX_RUNTIME: _on_onnx_runtime,
    OPENVINO: _on_openvino,
    OPENVINO_BF16: partial(_on_openvino, floats="bf16"),
}


def _version(package: str) -> str | None:
    """Without importing it. None if it is not installed."""
    return next((installed.version for installed in distributions(name=package)), None)


def _usable_runtimes(allow_bf16: bool = False) -> list[str]:
    """The default first."""
    names = [] if onnx_runtime.why_unusable() else [ONNX_RUNTIME]
    if _version("openvino"):
        names += [OPENVINO, OPENVINO_BF16] if allow_bf16 and processor.has_bf16() else [OPENVINO]
    return names


def _runtimes_for(bundle: Bundle) -> list[str]:
    return _usable_runtimes(allow_bf16=bundle.manifest.precision != "fp32")


def _winners(graph_hash: str) -> Winners:
    return Winners(graph_hash, processor.description(), _version("onnxruntime"), _version("openvino"))


def _winners_for(bundle: Bundle, graph: Graph) -> Winners:
    return _winners(bundle.manifest.files[graph.cpu_file].sha256)


def chosen_runtime(bundle: Bundle, graph: Graph) -> str:
    usable, remembered = _runtimes_for(bundle), _winners_for(bundle, graph).get(_CONTEST)
    return remembered if remembered in usable else usable[0]


def _trial(runtime: str, bundle: Bundle, probe_sets: dict[str, Probes]) -> float:
    with Engine(bundle, runtime, partial(RUNTIMES[runtime], bundle), verify=False) as engine:
        checks = require_parity(engine, probe_sets, engine.precision)
        mean = min(check.mean_cosine for check in checks)
        allowed_loss = 1 - TOLERANCES[engine.precision].min_cosine
        if runtime == OPENVINO_BF16 and 1 - mean > _BF16_MARGIN * allowed_loss:
            raise ReidError(f"its mean cosine, {mean:.5f}, is too close to the limit.")
        return time_per_image(engine, _SECONDS_PER_BATCH_SIZE)


class CpuBackend(Backend):
    name = "cpu"
    uses_gpu = False
    runs_any_onnx = True

    def why_missing(self) -> str | None:
        return None if _usable_runtimes() else onnx_runtime.why_unusable()

    def prepare(self, bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], again: bool) -> list[str]:
        runtimes, winners, candidates = _runtimes_for(bundle), _winners_for(bundle, graph), []
        if len(runtimes) > 1 and (again or winners.get(_CONTEST) is None):
            # A graph that serves both modalities is judged on both, even if only one is being checked.
            if not set(graph.modalities) <= set(bundle.modalities):
                probe_sets = stored_probes(bundle, graph.modalities)
            own_probes = {name: probes.only(graph.modalities) for name, probes in probe_sets.items()}
            one_graph = replace(bundle, modalities=graph.modalities)
            candidates = hold_contest({name: partial(_trial, name, one_graph, own_probes) for name in runtimes})
            winners.remember(_CONTEST, winner(candidates) or runtimes[0])
        return [f"{graph.cpu_file} runs on {chosen_runtime(bundle, graph)}.", *map(str, candidates)]

    def opener(self, bundle: Bundle, threads: int | None) -> OpenRunner:
        def open_runner(graph: Graph) -> Runner:
            # ONNX Runtime, the default, is often far slower in int8. A small graph's contest is over in seconds.
            if bundle.manifest.precision == "int8" and _is_small(bundle, graph):
                self.prepare(bundle, graph, stored_probes(bundle), again=False)
            return RUNTIMES[chosen_runtime(bundle, graph)](bundle, graph, threads, keep=True)

        return open_runner

    def sessions(self, model: "onnx.ModelProto", threads: int | None, precision: Precision = "fp32") -> Sessions:
        """Each runtime, in bf16 too."""
        from reid_fast.runtime.backends.cpu.widen import widen

        if precision == "fp16":
            widen(model)
        graph_hash = short_hash(model.SerializeToString())
        openers: dict[str, Callable[[], Session]] = {
            ONNX_RUNTIME: lambda: OnnxRuntimeSession(model, threads=threads),
            OPENVINO: lambda: OpenVinoSession(model.SerializeToString(), "f32", [1], threads, graph_hash),
            OPENVINO_BF16: lambda: OpenVinoSession(model.SerializeToString(), "bf16", [1], threads, graph_hash),
        }
        return Sessions({name: openers[name] for name in _usable_runtimes(allow_bf16=True)}, _winners(graph_hash))
