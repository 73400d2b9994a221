"""A bundle's folder: its manifest, and files that are verified before use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from reid_fast.data.dataset import Modality
from reid_fast.errors import ReidError
from reid_fast.models.config import HFFConfig
from reid_fast.storage import read_record, sha256

FORMAT = 1
MANIFEST, REPORT = "manifest.json", "parity.json"
GRAPH, WEIGHTS, PROBES = "model.onnx", "weights.safetensors", "probes.safetensors"
PAYLOAD = (GRAPH, WEIGHTS, PROBES)
IMAGES, MODALITY, EMBEDDINGS = "images", "modality", "embeddings"  # the graph's inputs and output
MAX_BATCH = 1024

Precision = Literal["fp32", "fp16"]

_REMEDY = "Copy the bundle again, or build it again from its run."


class File(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class Manifest(msgspec.Struct, frozen=True):
    format: int
    model: HFFConfig
    dimension: int
    modalities: list[Modality]
    precision: Precision
    fp32_nodes: list[str]  # "<stage>/<operation>": what an fp16 graph keeps in fp32, as it would overflow
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)]
    files: dict[str, File]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        if not (folder / MANIFEST).is_file():
            raise ReidError(f"{folder} is damaged: it has no {MANIFEST}. {_REMEDY}")
        manifest = read_record(folder / MANIFEST, Manifest, FORMAT, _REMEDY)
        for name in PAYLOAD:
            if name not in manifest.files or not (folder / name).is_file():
                raise ReidError(f"{folder} is damaged: {name} is missing. {_REMEDY}")
            size, expected = (folder / name).stat().st_size, manifest.files[name].size
            if size != expected:
                raise ReidError(f"{folder} is damaged: {name} has {size:,} bytes, not {expected:,}. {_REMEDY}")
        return cls(folder, manifest)

    def file(self, name: str) -> Path:
        path = self.folder / name
        if sha256(path) != self.manifest.files[name].sha256:
            raise ReidError(f"{self.folder} is damaged: {name} does not match its checksum. {_REMEDY}")
        return path


def is_bundle(folder: Path) -> bool:
    """True for a damaged one too, so that opening it can say what is missing."""
    return any((folder / name).exists() for name in (MANIFEST, GRAPH))
