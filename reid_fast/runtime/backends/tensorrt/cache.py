"""TensorRT engines, cached by graph, GPU and TensorRT version, apart from the bundle."""

import functools
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import read_metadata, sha256, staged, write_metadata
from reid_fast.runtime.backends.tensorrt.device import open_device
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY
from reid_fast.runtime.cache import path_to_read, path_to_write, short_hash
from reid_fast.runtime.contest import Candidate, hold_contest, winner

logger = logging.getLogger(__name__)

FORMAT = 1
PLAN, METADATA = "engine.plan", "engine.json"

# Writes a plan, and any plugin library, into the empty folder that it is given. Gives the engine's time.
Build = Callable[[Path], float]


class EngineMetadata(msgspec.Struct, frozen=True):
    format: int
    target: str
    kept: str
    candidates: list[Candidate]
    files: dict[str, str]  # checksums: TensorRT may crash on a damaged plan


class CachedEngine(NamedTuple):
    folder: Path
    metadata: EngineMetadata


@functools.cache
def current_target() -> str:
    """What an engine is tied to: the GPU, and the version of TensorRT."""
    import tensorrt

    device = open_device()
    device.close()
    return f"{device.name} (sm_{device.arch}), TensorRT {tensorrt.__version__}"


class EngineCache:
    """The place of one graph's engine for the current target. `graph_key` is any text that tells graphs apart."""

    def __init__(self, graph_key: str) -> None:
        self._entry = f"engines/{short_hash(graph_key)}/{short_hash(current_target())}"

    def require(self, remedy: str) -> CachedEngine:
        """Raises, with the cause and this remedy, unless a whole engine for this target is there."""
        folder = path_to_read(self._entry)
        if not (folder / METADATA).is_file():
            for_other_target = next(folder.parent.glob(f"*/{METADATA}"), None)
            if for_other_target is None:
                raise ReidError(f"No TensorRT engine has been built for this network here. {remedy}")
            other = read_metadata(for_other_target, EngineMetadata, FORMAT, remedy).target
            raise ReidError(
                f"The TensorRT engine is stale: it is for {other}, and this is {current_target()}. {remedy}"
            )
        metadata = read_metadata(folder / METADATA, EngineMetadata, FORMAT, remedy)
        for name, checksum in metadata.files.items():
            if not (folder / name).is_file() or sha256(folder / name) != checksum:
                raise ReidError(f"{folder / name} is missing or damaged. {remedy}")
        return CachedEngine(folder, metadata)

    def find(self) -> CachedEngine | None:
        """For a caller that builds the engine if there is no sound one."""
        try:
            return self.require(remedy="It is built now.")
        except ReidError as error:
            logger.info(str(error))
            return None

    def build(self, title: str, builds: Mapping[str, Build]) -> CachedEngine:
        """Try each build, and keep the fastest engine."""
        folder = path_to_write(self._entry)
        with staged(folder) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:

            def trial(name: str) -> float:
                logger.info(f"Building the {name} TensorRT engine for {title}, which can take minutes.")
                Path(scratch, name).mkdir()
                return builds[name](Path(scratch, name))

            candidates = hold_contest({name: functools.partial(trial, name) for name in builds})
            best = winner(candidates)
            if best is None:
                raise ReidError(f"TensorRT gave no usable engine for {title}. {candidates[0]}")
            draft.mkdir()
            for path in Path(scratch, best).iterdir():
                if path.name in (PLAN, LIBRARY):
                    path.replace(draft / path.name)
            checksums = {path.name: sha256(path) for path in draft.iterdir()}
            metadata = EngineMetadata(FORMAT, current_target(), best, candidates, checksums)
            write_metadata(draft / METADATA, metadata)
        return CachedEngine(folder, metadata)
