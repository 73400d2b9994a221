"""Which runtime the `cpu` back end uses for a graph: timed when the engine is built, and remembered per machine."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import onnxruntime

from reid_fast.core.errors import ReidError
from reid_fast.core.files import cache_folder, staged
from reid_fast.formats.bundle import Bundle, Graph
from reid_fast.runtime.backends.cpu import processor
from reid_fast.runtime.backends.cpu.onnx_runtime import CpuRunner
from reid_fast.runtime.backends.cpu.openvino import OpenVinoRunner
from reid_fast.runtime.engine import Engine, Runner
from reid_fast.runtime.latency import Candidate, time_per_image
from reid_fast.runtime.parity import TOLERANCES, Probes, require_parity

DEFAULT, BF16 = "ONNX Runtime", "OpenVINO bf16"
RUNTIMES: dict[str, Callable[[Bundle, Graph], Runner]] = {
    DEFAULT: CpuRunner.open,
    "OpenVINO": partial(OpenVinoRunner, floats="f32"),
    BF16: partial(OpenVinoRunner, floats="bf16"),
}
_SECONDS = 0.2
_BF16_MARGIN = 0.5  # of what parity allows: the probes are few, and other images lose more


def _note(bundle: Bundle, graph: Graph) -> Path | None:
    """Where the choice for this graph, processor and pair of versions is kept. None if there is nothing to choose."""
    if (installed := next(iter(distributions(name="openvino")), None)) is None:
        return None
    versions = installed.version, onnxruntime.__version__
    key = bundle.manifest.files[graph.cpu_file].sha256, processor.description(), versions
    return cache_folder() / "cpu" / hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def chosen_runtime(bundle: Bundle, graph: Graph) -> str:
    note = _note(bundle, graph)
    name = note.read_text(errors="replace") if note and note.is_file() else ""
    return name if name in RUNTIMES else DEFAULT


def choose_runtime(bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], again: bool) -> list[Candidate]:
    """Try each runtime, and remember the fastest of those that pass parity."""
    if (note := _note(bundle, graph)) is None or (note.is_file() and not again):
        return []
    own = {name: probes.only(graph.modalities) for name, probes in probe_sets.items()}
    names = [
        name for name in RUNTIMES if name != BF16 or (bundle.manifest.precision != "fp32" and processor.has_bf16())
    ]
    candidates = [_try(name, replace(bundle, modalities=graph.modalities), own) for name in names]
    passed = [candidate for candidate in candidates if not candidate.failure]
    with staged(note) as draft:
        draft.write_text(min(passed, key=lambda candidate: candidate.ms_per_image).name if passed else DEFAULT)
    return candidates


def _try(name: str, bundle: Bundle, probe_sets: dict[str, Probes]) -> Candidate:
    try:
        with Engine(bundle, name, partial(RUNTIMES[name], bundle), verify=False) as engine:
            checks = require_parity(engine, probe_sets, engine.precision)
            lowest = min(cosine for check in checks for cosine in check.min_cosine.values())
            if name == BF16 and 1 - lowest > _BF16_MARGIN * (1 - TOLERANCES[engine.precision].min_cosine):
                return Candidate(name, failure=f"its lowest cosine, {lowest:.5f}, is too close to the limit.")
            return Candidate(name, time_per_image(engine, _SECONDS))
    except (ReidError, RuntimeError, ImportError) as error:  # OpenVINO raises the last two
        return Candidate(name, failure=str(error))
