"""TensorRT engines, cached by graph, GPU and TensorRT version, apart from the bundle."""

import functools
import hashlib
import logging
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import cache_folder, read_record, sha256, staged, write_record
from reid_fast.formats.bundle import Bundle, Graph
from reid_fast.runtime.backends.tensorrt.device import open_device
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY, compile_plugins
from reid_fast.runtime.latency import Candidate
from reid_fast.runtime.parity import Probes

logger = logging.getLogger(__name__)

FORMAT = 1
PLAN, RECORD, RESULT = "engine.plan", "engine.json", "result.json"


class Record(msgspec.Struct, frozen=True):
    format: int
    target: str
    kept: str
    candidates: list[Candidate]
    files: dict[str, str]  # checksums: TensorRT may crash on a damaged plan


@functools.cache
def current_target() -> str:
    import tensorrt

    device = open_device()
    device.close()
    return f"{device.name} (sm_{device.arch}), TensorRT {tensorrt.__version__}"


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class EngineCache:
    """The place of one graph's engine for the GPU and the TensorRT at hand."""

    def __init__(self, bundle: Bundle, graph: Graph) -> None:
        self._bundle, self._graph, self._target = bundle, graph, current_target()
        source = f"{bundle.manifest.files[graph.file].sha256} {bundle.manifest.max_batch}"
        self.folder = cache_folder() / "engines" / _short(source) / _short(self._target)

    def verified(self, remedy: str | None = None) -> Record:
        """Raises, with the cause and the remedy, unless a whole engine for this target is there."""
        remedy = f"Run: reid-fast check {shlex.quote(str(self._bundle.folder))}" if remedy is None else remedy
        found = (
            [self.folder / RECORD] if (self.folder / RECORD).is_file() else list(self.folder.parent.glob(f"*/{RECORD}"))
        )
        if not found:
            raise ReidError(f"No TensorRT engine has been built for this bundle here. {remedy}")
        record = read_record(found[0], Record, FORMAT, remedy)
        if record.target != self._target:
            raise ReidError(
                f"The TensorRT engine is stale: it is for {record.target}, and this is {self._target}. {remedy}"
            )
        for name, checksum in record.files.items():
            if not (self.folder / name).is_file() or sha256(self.folder / name) != checksum:
                raise ReidError(f"{self.folder / name} is missing or damaged. {remedy}")
        return record

    def build(self, probe_sets: dict[str, Probes]) -> Record:
        """Build the plain graph and the plugin graph, and keep the faster of those that pass parity."""
        with staged(self.folder) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
            candidates = [self._try(Path(scratch) / name, probe_sets) for name in ("plain", "plugins")]
            passed = [candidate for candidate in candidates if not candidate.failure]
            if not passed:
                raise ReidError(f"TensorRT gave no usable engine. {candidates[0]}")
            best = min(passed, key=lambda candidate: candidate.ms_per_image)
            draft.mkdir()
            for name in (PLAN, LIBRARY) if best.name == "plugins" else (PLAN,):
                (Path(scratch) / best.name / name).replace(draft / name)
            record = Record(FORMAT, self._target, best.name, candidates, {p.name: sha256(p) for p in draft.iterdir()})
            write_record(draft / RECORD, record)
        return record

    def _try(self, folder: Path, probe_sets: dict[str, Probes]) -> Candidate:
        logger.info(f"Building the {folder.name} TensorRT engine for {self._graph.file}, which can take minutes.")
        folder.mkdir()
        for name, probes in probe_sets.items():
            probes.only(self._graph.modalities).save(folder / f"{name}.safetensors")
        try:
            if folder.name == "plugins":
                compile_plugins(self._bundle, folder / "cmake").replace(folder / LIBRARY)
        except ReidError as error:
            candidate = Candidate(folder.name, failure=str(error))
        else:
            timings = cache_folder() / "timings" / _short(self._target)
            arguments = self._bundle.folder, self._graph.file, folder, timings, self._graph.modalities[0]
            command = [sys.executable, "-m", "reid_fast.runtime.backends.tensorrt.candidate", *map(str, arguments)]
            code = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
            if code:
                failure = f"its build ended with status {code}. If memory ran out, use a smaller --max-batch."
                candidate = Candidate(folder.name, failure=failure)
            else:
                candidate = msgspec.json.decode((folder / RESULT).read_bytes(), type=Candidate)
        logger.info(str(candidate))
        return candidate
