"""Writing a bundle. It is assembled and checked out of sight, and appears only if every check passes."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged, write_metadata
from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.fingerprints import save_fingerprints, training_fingerprints
from reid_fast.data.layouts import read_dataset
from reid_fast.data.runs import data_of, was_trained_on
from reid_fast.embedder import Embedder
from reid_fast.evaluation.calibration import calibrate, describe_reach, held_out_samples
from reid_fast.evaluation.protocols import samples_of
from reid_fast.export import deepstream
from reid_fast.export.fp16 import emulated
from reid_fast.export.imported import Converted, ImportedModel, ImportOptions
from reid_fast.export.precisions import GraphWriter
from reid_fast.export.probes import calibration_probes, generated_probes, real_probes
from reid_fast.export.ranges import bytes_per_image
from reid_fast.export.trace import export_graph
from reid_fast.formats import bundle as bundles
from reid_fast.formats.bundle import Bundle, File, Manifest, Precision, check_bundle_folder
from reid_fast.formats.calibration import DEFAULT_RATE
from reid_fast.formats.imported import ImportedConfig
from reid_fast.formats.networks import EdgeConfig, ModelConfig
from reid_fast.formats.run import Run
from reid_fast.kernels.aot import compiled_kernels
from reid_fast.models.trained import Reference, Trained
from reid_fast.runtime.backends import BackendName, choose
from reid_fast.runtime.load import backends_for, build_engine
from reid_fast.runtime.parity import Parity, Probes, require_parity

logger = logging.getLogger(__name__)


class Report(msgspec.Struct):
    checks: list[Parity]


@dataclass(frozen=True)
class Options:
    precision: Precision = "fp32"
    backend: BackendName = "auto"
    data: Path | None = None
    max_batch: int = 64
    memory: int = 2048  # MB for one batch's activations
    deepstream: bool = False
    overwrite: bool = False  # whether to replace an earlier bundle
    imported: ImportOptions = field(default_factory=ImportOptions)  # for an ONNX file


class _Source(ABC):
    """What a bundle is built from."""

    format: int  # the oldest manifest that can describe it
    config: ModelConfig | ImportedConfig
    reference: Embedder
    run: Run | None = None
    bundle: Bundle | None = None

    @property
    def is_adapted(self) -> bool:
        return self.bundle is not None and self.bundle.manifest.is_adapted

    @abstractmethod
    def graphs(self, probes: Probes, precision: Precision) -> Iterator[tuple[str, tuple[Modality, ...], Converted]]:
        """Each graph in fp32, with its name and the modalities that it serves."""

    @abstractmethod
    def store(self, folder: Path, dataset: Dataset | None) -> None:
        """Write the weights, and the calibration if there are people to measure one on."""


class _TrainedSource(_Source):
    format = bundles.TRAINED_FORMAT
    config: ModelConfig
    reference: Reference

    def __init__(self, trained: Trained) -> None:
        self.config, self.reference = trained.config, trained.reference("cpu")
        self.run, self.bundle = trained.run, trained.bundle

    def graphs(self, probes: Probes, precision: Precision) -> Iterator[tuple[str, tuple[Modality, ...], Converted]]:
        served: dict[str, tuple[Modality, ...]] = {bundles.SHARED_GRAPH: self.reference.modalities}
        if self.config.streams_per_modality:
            served = {modality: (modality,) for modality in self.reference.modalities}
        for name, modalities in served.items():
            graph = export_graph(self.reference.network, modalities[0])
            yield name, modalities, Converted(graph, bytes_per_image(graph), bundles.MAX_BATCH)

    def store(self, folder: Path, dataset: Dataset | None) -> None:
        shutil.copyfile(self.reference.weights, folder / bundles.WEIGHTS)
        if self.run and dataset and was_trained_on(self.run, dataset):
            _store_calibration(self.reference, held_out_samples(self.run, dataset), dataset, folder, "The run held out")
        if fingerprints := training_fingerprints(self.reference.folder, dataset):
            save_fingerprints(fingerprints, folder)


class _ImportedSource(_Source):
    format = bundles.IMPORTED_FORMAT
    reference: ImportedModel

    def __init__(self, model: ImportedModel, bundle: Bundle | None = None) -> None:
        self.config, self.reference, self.bundle = model.config, model, bundle

    def graphs(self, probes: Probes, precision: Precision) -> Iterator[tuple[str, tuple[Modality, ...], Converted]]:
        yield bundles.SHARED_GRAPH, self.reference.modalities, self.reference.convert(probes, precision)

    def store(self, folder: Path, dataset: Dataset | None) -> None:
        (folder / bundles.SOURCE).write_bytes(self.reference.serialised)
        if dataset:  # its training split may be what the model was trained on
            logger.info(f"Setting the threshold on the test people of {dataset.root}, who have to be new to the model.")
            _store_calibration(self.reference, samples_of(dataset.protocols), dataset, folder, "The test split has")
        elif self.bundle is None:
            logger.warning("Without --data, the bundle has no threshold. Set one with: reid-fast gallery calibrate")


def _open_source(model: Path, given: ImportOptions) -> _Source:
    if model.is_file():
        return _ImportedSource(ImportedModel.from_file(model, given))
    if not model.exists():
        raise ReidError(f"There is no file or folder {model}. Give a run, a bundle or an ONNX file.")
    bundle = Bundle.open(model) if bundles.is_bundle(model) else None
    if bundle and bundle.manifest.is_imported:
        return _ImportedSource(ImportedModel.from_bundle(bundle), bundle)
    return _TrainedSource(Trained.open(model))


def _dataset(source: _Source, options: Options) -> Dataset | None:
    data = options.data
    if data is None and source.run:
        data = data_of(source.run) if data_of(source.run).exists() else None
        if data is None:
            logger.warning(f"The run's data is no longer at {data_of(source.run)}, so its images cannot be used.")
    if data is None and options.precision == "int8":
        raise ReidError("int8 is calibrated on training images, and there are none at hand. Give them as --data.")
    return read_dataset(data, source.reference.trial) if data else None


def build_bundle(model: Path, out: Path, options: Options) -> list[Parity]:
    """Build `out` from a run, an ONNX file or another bundle's weights, and return the checks that it passed."""
    check_bundle_folder(out, model, options.overwrite)
    source, precision = _open_source(model, options.imported), options.precision
    if options.deepstream and source.is_adapted:
        raise ReidError(
            f"{model} is adapted to a camera, and DeepStream's graph would not be. Build that from the model that it "
            "was made from."
        )
    backend = choose(options.backend, backends_for(options.backend, isinstance(source, _ImportedSource))).name
    dataset = _dataset(source, options)
    with staged(out, options.overwrite) as draft:
        draft.mkdir()
        logger.info(f"Exporting {model} in {precision}.")
        probe_sets = _write(draft, source, dataset, options)

        logger.info("Checking parity.")
        bundle = Bundle.open(draft)
        checks = build_engine(bundle, "cpu", probe_sets).parity
        if precision != "fp32":
            checks += require_parity(emulated(bundle), probe_sets, precision)
        if backend != "cpu":
            checks += build_engine(bundle, backend, probe_sets).parity
        write_metadata(draft / bundles.REPORT, Report(checks))
        check_bundle_folder(out, model, options.overwrite)
    return checks


def _write(folder: Path, source: _Source, dataset: Dataset | None, options: Options) -> dict[str, Probes]:
    """All but the report. Gives the probes to check it on."""
    reference, precision = source.reference, options.precision
    is_imported = isinstance(source, _ImportedSource)
    probe_sets = {"generated": generated_probes(reference, extremes=precision != "int8", grainy=is_imported)}
    if dataset:
        probe_sets["data set"] = real_probes(reference, dataset)
    range_probes = [probe_sets["generated"]]
    if dataset:
        range_probes.append(calibration_probes(reference, dataset) if precision == "int8" else probe_sets["data set"])
    is_edge = isinstance(source.config, EdgeConfig)  # in the larger networks, the stem is a small share of the time
    writer = GraphWriter(folder, precision, range_probes, skips_narrow_layers=is_imported, quantises_stem=is_edge)

    graphs, max_batch = [], options.max_batch
    for name, modalities, converted in source.graphs(probe_sets["generated"], precision):
        need = converted.bytes_per_image / 2**20
        if need > options.memory:
            raise ReidError(f"One image needs about {need:.0f} MB, which is over the budget. Raise --memory.")
        max_batch = min(max_batch, converted.max_batch)
        if (affordable := int(options.memory / need)) < max_batch:
            logger.info(f"Batches are split at {affordable} images, to stay within {options.memory} MB.")
            max_batch = affordable
        graphs.append(writer.write(converted.graph, name, modalities))
        for modality in modalities if options.deepstream else ():
            probes = probe_sets["generated"].only([modality])
            deepstream.write_deepstream(converted.graph, graphs[-1], precision, probes, max_batch, folder)

    probe_sets["generated"].save(folder / bundles.PROBES)
    for name in (bundles.CALIBRATION, bundles.ADAPTATION):
        if source.bundle and name in source.bundle.manifest.files:
            shutil.copyfile(source.bundle.file(name), folder / name)
    source.store(folder, dataset)
    if kernels := compiled_kernels():
        shutil.copytree(kernels, folder / bundles.KERNELS)
    paths = [*folder.glob("*.*"), *folder.glob(f"{bundles.KERNELS}/*")]
    files = {path.relative_to(folder).as_posix(): File.of(path) for path in sorted(paths)}
    version = bundles.ADAPTED_FORMAT if source.is_adapted else source.format
    manifest = Manifest(
        version, source.config, reference.trial, reference.dimension, precision, max_batch, graphs, files
    )
    write_metadata(folder / bundles.MANIFEST, manifest)
    return probe_sets


def _store_calibration(
    reference: Embedder, held_out: Sequence[Sample], dataset: Dataset, folder: Path, origin: str
) -> None:
    """`origin` begins the warning that there are too few people."""
    has_tracks = dataset.seen_together is not None
    try:
        calibration = calibrate(reference, held_out, DEFAULT_RATE, dataset.seen_together)
    except ReidError as error:
        if has_tracks:
            logger.warning(f"The bundle has no threshold. {error} Then build again.")
        else:
            logger.warning(f"{origin} too few people to set a threshold. Set one with: reid-fast gallery calibrate")
        return
    (folder / bundles.CALIBRATION).write_bytes(msgspec.json.encode(calibration))
    if has_tracks:
        logger.info(describe_reach(calibration))
