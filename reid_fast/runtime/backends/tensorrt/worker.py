"""Building one engine, checking it and timing it, in a process of its own.

A fault in TensorRT or in a plugin can abort a process or spoil its CUDA context, and the user's has to survive that.
"""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import write_metadata
from reid_fast.core.types import Modality
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends.tensorrt.cache import PLAN, current_target
from reid_fast.runtime.backends.tensorrt.device import open_device
from reid_fast.runtime.backends.tensorrt.plugins import load_plugins_in
from reid_fast.runtime.cache import path_to_write, short_hash
from reid_fast.runtime.contest import Candidate, run_trial, time_per_image
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.parity import Probes, require_parity

_RESULT = "result.json"
# TensorRT's default is all of the GPU's memory, which on a Jetson is also the system's.
_WORKSPACE_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Verification:
    bundle: Path
    modalities: tuple[Modality, ...]  # the graph's


@dataclasses.dataclass(frozen=True)
class Job:
    graph: Path
    folder: Path  # holds any plugin library and the probes, and receives the plan
    max_batch: int
    verification: Verification | None = None  # without it, the engine is neither checked nor timed


def run_in_child(job: Job) -> float:
    """The engine's milliseconds an image. Raises if it cannot be built, or fails parity."""
    timings = path_to_write(f"timings/{short_hash(current_target())}")
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    request = json.dumps([dataclasses.asdict(job), timings], default=str).encode()
    child = subprocess.run(command, input=request, stdout=subprocess.DEVNULL, check=False)
    if child.returncode:
        raise ReidError(f"its build ended with status {child.returncode}. If memory ran out, lower --max-batch.")
    result = msgspec.json.decode((job.folder / _RESULT).read_bytes(), type=Candidate)
    if result.failure:
        raise ReidError(result.failure)
    return result.milliseconds


def serve() -> None:
    """The child's side of `run_in_child`."""
    job, timings = msgspec.convert(json.load(sys.stdin), tuple[Job, Path], dec_hook=lambda _, path: Path(path))
    write_metadata(job.folder / _RESULT, run_trial(job.folder.name, lambda: _run(job, timings)))


def _run(job: Job, timings: Path) -> float:
    import tensorrt

    from reid_fast.runtime.backends.tensorrt.builder import build_plan
    from reid_fast.runtime.backends.tensorrt.runner import TensorRTRunner
    from reid_fast.runtime.backends.tensorrt.session import LOGGER

    device = open_device()
    device.close()
    load_plugins_in(job.folder, tensorrt)
    workspace = int(_WORKSPACE_SHARE * device.memory)
    plan = build_plan(tensorrt, LOGGER, job.graph.read_bytes(), job.max_batch, workspace, timings)
    (job.folder / PLAN).write_bytes(plan)
    if job.verification is None:
        return 0.0

    modalities = job.verification.modalities
    bundle = dataclasses.replace(Bundle.open(job.verification.bundle, modalities[0]), modalities=modalities)
    probe_sets = {path.stem: Probes.load(path) for path in job.folder.glob("*.safetensors")}
    with Engine(bundle, "tensorrt", lambda _: TensorRTRunner(bundle, job.folder), verify=False) as engine:
        require_parity(engine, probe_sets, engine.precision)
        return time_per_image(engine, seconds=1)
