"""Opening a run or a bundle, and making a bundle's engine on the machine at hand."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import Bundle, is_bundle, refuse_onnx_file
from reid_fast.formats.packaged import find_model
from reid_fast.runtime.adapted import AdaptedModel
from reid_fast.runtime.backends import BACKENDS, BackendName, choose
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.parity import Parity, Probes, require_crop_parity, require_parity

logger = logging.getLogger(__name__)

MAX_THREADS = 1024


def load(
    path: str | os.PathLike[str],
    backend: BackendName = "auto",
    modality: Modality | None = None,
    threads: int | None = None,
) -> Embedder:
    """Open a bundle as an engine, or a run as the plain PyTorch reference.

    Args:
        path: The folder of a bundle or of a run, or "starter" for the model that comes with the package.
        backend: "tensorrt", "cuda", "cpu", or "auto" for the best one present. For a run, it only chooses between
            the GPU and the CPU.
        modality: Load only what "visible" or "infrared" images need, and load it now. By default a network with a
            graph for each modality loads each when it is first used.
        threads: The most CPU threads to compute with, which leaves the other cores to the host program. By default,
            every core that the process may use.

    Raises:
        ReidError: With the cause and the remedy, if the folder is damaged or the back end cannot run here.
    """
    folder = find_model(path)
    refuse_onnx_file(folder)
    if not folder.is_dir():
        raise ReidError(f"There is no folder {folder}. Give the folder of a run or of a bundle, or the name starter.")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise ReidError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}, or None for every core.")
    model: Embedder
    adaptation = None
    if is_bundle(folder):
        bundle = Bundle.open(folder, modality)
        adaptation = bundle.adaptation()
        model = _open_engine(bundle, backend, threads)
    elif backend == "tensorrt":
        raise ReidError(f"{folder} is not a bundle, which TensorRT needs. Run: reid-fast build {folder} --fp16")
    else:
        model = _open_reference(folder, backend, modality)
    model.threads = threads
    return AdaptedModel(model, adaptation) if adaptation else model


def _open_reference(run: Path, backend: BackendName, modality: Modality | None) -> Embedder:
    from reid_fast.models.trained import Trained

    return Trained.open(run).reference(choose(backend, among=["cuda", "cpu"]).name, modality)


def backends_for(name: BackendName, is_imported: bool) -> list[BackendName]:
    """Those that can run a model, fastest first. Raises if `name` is a back end and not among them.

    Args:
        name: What the user asked for.
        is_imported: Whether the model came as an ONNX file.
    """
    able = [each for each, backend in BACKENDS.items() if backend.runs_any_onnx or not is_imported]
    if name in BACKENDS and name not in able:
        raise ReidError(
            f"The {name} back end runs PyTorch networks, and this model came as an ONNX file. "
            f"Choose {' or '.join(able)}."
        )
    return able


def _open_engine(bundle: Bundle, name: BackendName, threads: int | None) -> Engine:
    """Never builds. `auto` passes over a back end that has no engine for this bundle yet."""
    remaining = backends_for(name, bundle.manifest.is_imported)
    while True:
        backend = choose(name, among=remaining)
        remaining = remaining[remaining.index(backend.name) + 1 :]
        try:
            open_runner = backend.opener(bundle, threads)
            break
        except ReidError as error:
            if name != "auto" or not remaining:
                raise
            logger.warning(str(error))
    if name == "auto":
        logger.info(f"Using the {backend.name} back end.")
    return Engine(bundle, backend.name, open_runner, verify=True, precision=backend.precision_of(bundle))


class Built(NamedTuple):
    engine: Engine
    parity: list[Parity]
    notes: list[str]  # what was tried, and what was kept


def build_engine(bundle: Bundle, name: BackendName, probe_sets: dict[str, Probes], rebuild: bool = True) -> Built:
    """Make the engine and check it. Without `rebuild`, a sound engine or an earlier choice is kept.

    An adapted bundle's engine, like its probes, is that of the unadapted network.
    """
    backend = choose(name, backends_for(name, bundle.manifest.is_imported))
    notes = [note for graph in bundle.graphs for note in backend.prepare(bundle, graph, probe_sets, rebuild)]
    open_runner = backend.opener(bundle, threads=None)
    engine = Engine(bundle, backend.name, open_runner, verify=False, precision=backend.precision_of(bundle))
    checks = require_parity(engine, probe_sets, engine.precision)
    if backend.uses_gpu:
        checks += require_crop_parity(engine, probe_sets, engine.precision)
    return Built(engine, checks, notes)
