"""A bundle's folder: its manifest, and files that are verified before use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import read_record, sha256
from reid_fast.core.types import Modality
from reid_fast.formats.networks import ModelConfig

FORMAT = 1
MANIFEST = "manifest.json"
REPORT = "parity.json"
WEIGHTS = "weights.safetensors"
PROBES = "probes.safetensors"
CALIBRATION = "calibration.json"
KERNELS = "kernels"
IMAGES, MODALITY, EMBEDDINGS = "images", "modality", "embeddings"  # the graphs' inputs and output
MAX_BATCH = 1024

Precision = Literal["fp32", "fp16", "int8"]
FileName = Annotated[str, msgspec.Meta(pattern=rf"^({KERNELS}/)?\w[\w.]*$")]

_REMEDY = "Copy the bundle again, or build it again from its run."


class File(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class Graph(msgspec.Struct, frozen=True):
    """TFCNet has a graph for each modality. The other networks have one for both."""

    modalities: tuple[Modality, ...]
    file: FileName
    cpu_file: FileName  # differs from `file` only in int8
    fp32_nodes: tuple[str, ...]  # "<stage>/<operation>": kept out of fp16, where it would overflow
    float_layers: tuple[str, ...]  # kept out of int8, as too sensitive

    @property
    def fp32_stages(self) -> set[str]:
        """The stages in which a tensor is too large for fp16.

        A LayerNorm whose sum of squares alone is too large does not count: PyTorch and the kernels sum in fp32.
        """
        return {node.partition("/")[0] for node in self.fp32_nodes if "/LayerNormalization" not in node}


class Manifest(msgspec.Struct, frozen=True):
    format: int
    model: ModelConfig
    trial: int
    dimension: int
    precision: Precision
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)]
    graphs: list[Graph]
    files: dict[FileName, File]


@dataclass(frozen=True)
class Bundle:
    """Opened for one modality, it needs no file that only the other one uses."""

    folder: Path
    manifest: Manifest
    modalities: tuple[Modality, ...]

    @classmethod
    def open(cls, folder: Path, modality: Modality | None = None) -> "Bundle":
        if not folder.is_dir():
            raise ReidError(f"There is no folder {folder}. Give the folder that build wrote.")
        if not (folder / MANIFEST).is_file():
            raise ReidError(f"{folder} is damaged or not a bundle: it has no {MANIFEST}. {_REMEDY}")
        manifest = read_record(folder / MANIFEST, Manifest, FORMAT, _REMEDY)
        known = tuple(name for graph in manifest.graphs for name in graph.modalities)
        if modality not in (None, *known):
            raise ReidError(f"{folder} has no graph for {modality!r} images. Choose {' or '.join(known)}.")
        bundle = cls(folder, manifest, (modality,) if modality else known)
        for name in bundle.needed_files:
            if name not in manifest.files or not (folder / name).is_file():
                raise ReidError(f"{folder} is damaged: {name} is missing. {_REMEDY}")
            size, expected = (folder / name).stat().st_size, manifest.files[name].size
            if size != expected:
                raise ReidError(f"{folder} is damaged: {name} has {size:,} bytes, not {expected:,}. {_REMEDY}")
        return bundle

    @property
    def graphs(self) -> list[Graph]:
        return [graph for graph in self.manifest.graphs if set(graph.modalities) & set(self.modalities)]

    @property
    def needed_files(self) -> list[str]:
        extras = [name for name in self.manifest.files if name.startswith((f"{KERNELS}/", CALIBRATION))]
        return list(dict.fromkeys([*(f for g in self.graphs for f in (g.file, g.cpu_file)), WEIGHTS, PROBES, *extras]))

    def file(self, name: str) -> Path:
        """The path of one of its files, once that has matched its checksum."""
        path = self.folder / name
        if name not in self.manifest.files or sha256(path) != self.manifest.files[name].sha256:
            raise ReidError(f"{self.folder} is damaged: {name} does not match its checksum. {_REMEDY}")
        return path


def is_bundle(folder: Path) -> bool:
    """True for a damaged one too, so that opening it can say what is missing."""
    return any((folder / name).exists() for name in (MANIFEST, PROBES))
