"""A bundle's folder: its manifest, and files that are verified before use."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import read_metadata, sha256
from reid_fast.core.overwrite import check_outputs
from reid_fast.core.types import MODALITIES, Modality
from reid_fast.formats.adaptation import Adaptation, CameraStatistics
from reid_fast.formats.imported import ImportedConfig
from reid_fast.formats.networks import ModelConfig
from reid_fast.formats.run import FINGERPRINTS

# A bundle gets the oldest format that can describe it, so that earlier releases open all that they can run rightly.
TRAINED_FORMAT, IMPORTED_FORMAT, ADAPTED_FORMAT = 1, 2, 3
FORMAT = ADAPTED_FORMAT  # the newest that is read
MANIFEST = "manifest.json"
REPORT = "parity.json"
WEIGHTS = "weights.safetensors"
SOURCE = "source.onnx"  # in place of WEIGHTS, for an imported model
PROBES = "probes.safetensors"
CALIBRATION = "calibration.json"
ADAPTATION = "adaptation.json"
KERNELS = "kernels"
DEEPSTREAM = "deepstream"
SHARED_GRAPH = "model"  # the name of a graph that serves every modality
IMAGES, MODALITY, EMBEDDINGS = "images", "modality", "embeddings"  # the graphs' inputs and output
HEAD = "head"  # every network's last stage. In a graph, a node's name begins with its stage and a slash
MAX_BATCH = 1024

Precision = Literal["fp32", "fp16", "int8"]
FileName = Annotated[str, msgspec.Meta(pattern=rf"^({KERNELS}/)?\w[\w.]*$")]

_REMEDY = "Copy the bundle again, or build it again."
_OUR_NAMES = {
    *(MANIFEST, REPORT, WEIGHTS, SOURCE, PROBES, KERNELS, CALIBRATION, ADAPTATION, DEEPSTREAM, FINGERPRINTS),
    *(f"{name}{suffix}" for name in (SHARED_GRAPH, *MODALITIES) for suffix in (".onnx", ".cpu.onnx")),
    *(f"{DEEPSTREAM}/{name}{suffix}" for name in MODALITIES for suffix in (".onnx", ".yml")),
}


class File(msgspec.Struct, frozen=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "File":
        return cls(path.stat().st_size, sha256(path))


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
    def is_adapted(self) -> bool:
        """Whether its embeddings are adapted to a camera."""
        return ADAPTATION in self.files

    @property
    def weights(self) -> str:
        """The file that the bundle was built from, and can be built from again."""
        return SOURCE if self.is_imported else WEIGHTS

    @property
    def checksum(self) -> str:
        """What unadapted galleries are tied to. An imported model's embeddings depend on its preprocessing as well."""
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
        extras = [name for name in self.manifest.files if name.startswith((f"{KERNELS}/", CALIBRATION, ADAPTATION))]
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

    def adaptation(self) -> Adaptation:
        """The cameras that it is adapted to. It is empty for a bundle that is not adapted."""
        if not self.manifest.is_adapted:
            return {}
        return msgspec.json.decode(self.file(ADAPTATION).read_bytes(), type=dict[Modality, CameraStatistics])

    def file(self, name: str) -> Path:
        """The path of one of its files, once that has matched its checksum."""
        path = self.folder / name
        if name not in self.manifest.files or sha256(path) != self.manifest.files[name].sha256:
            raise ReidError(f"{self.folder} is damaged: {name} does not match its checksum. {_REMEDY}")
        return path


def check_bundle_folder(out: Path, model: Path, overwrite: bool) -> None:
    """An earlier bundle is replaced if the user asked for that, and only if nothing else would be lost with it.

    Args:
        out: Where a bundle is to be written.
        model: What it is made from.
        overwrite: Whether an earlier bundle there may be replaced.
    """
    if not out.exists():
        return
    if not out.is_dir():
        raise ReidError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    ours = set(_OUR_NAMES) if (out / PROBES).exists() else set()
    with suppress(OSError, ReidError):  # a packaged model's copy lists its NOTICE too
        ours.update(read_metadata(out / MANIFEST, Manifest, FORMAT, _REMEDY).files)
    paths = [*out.iterdir(), *out.glob(f"{DEEPSTREAM}/*")]
    if others := sorted({path.relative_to(out).as_posix() for path in paths if path.name != ".DS_Store"} - ours):
        raise ReidError(f"{out} holds {others[0]}, which building there would delete. Choose another --out.")
    check_outputs([out], [model], overwrite)


def refuse_onnx_file(path: Path) -> None:
    """Where a run or a bundle is expected."""
    if path.suffix.lower() == ".onnx" and path.is_file():
        raise ReidError(f"{path} is an ONNX file. Make a bundle of it first: reid-fast build {path} --preset NAME")


def is_bundle(folder: Path) -> bool:
    """True for a damaged one too, so that opening it can say what is missing."""
    return any((folder / name).exists() for name in (MANIFEST, PROBES))
