"""A bundle's folder: its manifest, and files that are verified before use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import read_metadata, sha256
from reid_fast.core.types import Modality
from reid_fast.formats.imported import ImportedConfig
from reid_fast.formats.networks import ModelConfig

FORMAT = 2  # which added imported models
TRAINED_FORMAT = 1  # all that a run's bundle needs, so that earlier releases open it too
MANIFEST = "manifest.json"
REPORT = "parity.json"
WEIGHTS = "weights.safetensors"
SOURCE = "source.onnx"  # in place of WEIGHTS, for an imported model
PROBES = "probes.safetensors"
CALIBRATION = "calibration.json"
KERNELS = "kernels"
IMAGES, MODALITY, EMBEDDINGS = "images", "modality", "embeddings"  # the graphs' inputs and output
MAX_BATCH = 1024

Precision = Literal["fp32", "fp16", "int8"]
FileName = Annotated[str, msgspec.Meta(pattern=rf"^({KERNELS}/)?\w[\w.]*$")]

_REMEDY = "Copy the bundle again, or build it again."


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
    model: ModelConfig | ImportedConfig
    trial: int
    dimension: int
    precision: Precision
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)]
    graphs: list[Graph]
    files: dict[FileName, File]

    @property
    def is_imported(self) -> bool:
        """Whether the model came as an ONNX file, and so has no PyTorch network."""
        return isinstance(self.model, ImportedConfig)

    @property
    def weights(self) -> str:
        """The file that the bundle was built from, and can be built from again."""
        return SOURCE if self.is_imported else WEIGHTS

    @property
    def checksum(self) -> str:
        """What galleries are tied to. An imported model's embeddings depend on its preprocessing as well."""
        of_weights = self.files[self.weights].sha256
        return self.model.checksum(of_weights) if isinstance(self.model, ImportedConfig) else of_weights


@dataclass(frozen=True)
class Bundle:
    """Opened for one modality, it needs no file that only the other one uses."""

    folder: Path
    manifest: Manifest
    modalities: tuple[Modality, ...]

    @classmethod
    def open(cls, folder: Path, modality: Modality | None = None) -> "Bundle":
        refuse_onnx_file(folder)
        if not folder.is_dir():
            raise ReidError(f"There is no folder {folder}. Give the folder that build wrote.")
        if not (folder / MANIFEST).is_file():
            raise ReidError(f"{folder} is damaged or not a bundle: it has no {MANIFEST}. {_REMEDY}")
        manifest = read_metadata(folder / MANIFEST, Manifest, FORMAT, _REMEDY)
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
        graphs = [file for graph in self.graphs for file in (graph.file, graph.cpu_file)]
        return list(dict.fromkeys([*graphs, self.manifest.weights, PROBES, *extras]))

    @property
    def network_config(self) -> ModelConfig:
        """The settings of its PyTorch network, for whatever needs that."""
        if isinstance(self.manifest.model, ImportedConfig):
            raise ReidError(
                f"{self.folder} was built from an ONNX file, and has no PyTorch network to explain, fine-tune or run "
                "on the cuda back end. Run it on tensorrt or cpu, or train a network from it with --teacher."
            )
        return self.manifest.model

    def file(self, name: str) -> Path:
        """The path of one of its files, once that has matched its checksum."""
        path = self.folder / name
        if name not in self.manifest.files or sha256(path) != self.manifest.files[name].sha256:
            raise ReidError(f"{self.folder} is damaged: {name} does not match its checksum. {_REMEDY}")
        return path


def refuse_onnx_file(path: Path) -> None:
    """Where a run or a bundle is expected."""
    if path.suffix.lower() == ".onnx" and path.is_file():
        raise ReidError(f"{path} is an ONNX file. Make a bundle of it first: reid-fast build {path} --preset NAME")


def is_bundle(folder: Path) -> bool:
    """True for a damaged one too, so that opening it can say what is missing."""
    return any((folder / name).exists() for name in (MANIFEST, PROBES))
