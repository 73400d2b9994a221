"""Proving a bundle on the device at hand: its files, its engine, parity and latency."""

import platform
from collections.abc import Sequence
from importlib import metadata
from itertools import takewhile

import msgspec

from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends import BACKENDS, BackendName, choose
from reid_fast.runtime.contest import Latency, measure_latency
from reid_fast.runtime.load import backends_for, build_engine
from reid_fast.runtime.parity import Parity, stored_probes

_PACKAGES = ("reid-fast", "numpy", "onnxruntime", "openvino", "tensorrt", "cuda-bindings", "pycuda", "torch", "triton")


class Check(msgspec.Struct):
    backend: str
    precision: str
    notes: list[str]  # what was passed over or chosen, and why
    parity: list[Parity]
    latency: list[Latency]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "machine": platform.machine()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def check_bundle(bundle: Bundle, backend: BackendName, batches: Sequence[int], seconds: float) -> Check:
    """Raises at the first thing that fails."""
    for name in bundle.needed_files:
        bundle.file(name)
    able = backends_for(backend, bundle.manifest.is_imported)
    chosen = choose(backend, able).name
    faster = takewhile(lambda name: name != chosen, able) if backend == "auto" else ()
    notes = [f"The {name} back end cannot run here: {BACKENDS[name].why_missing()}" for name in faster]
    notes += [
        f"Adapted to its {modality} camera, from {camera.crops:,} crops."
        for modality, camera in bundle.adaptation().items()
    ]
    engine, parity, tried = build_engine(bundle, chosen, stored_probes(bundle), rebuild=False)
    with engine:
        # One modality for each graph.
        timed = [next(name for name in graph.modalities if name in bundle.modalities) for graph in bundle.graphs]
        latency = [row for modality in timed for row in measure_latency(engine, modality, batches, seconds)]
    return Check(chosen, engine.precision, notes + tried, parity, latency)
