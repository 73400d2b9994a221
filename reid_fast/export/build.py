"""Writing a bundle. It is assembled and checked out of sight, and appears only if every check passes."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import sha256, staged, write_record
from reid_fast.core.overwrite import check_outputs
from reid_fast.core.types import MODALITIES, Modality
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.fingerprints import save_fingerprints, training_fingerprints
from reid_fast.data.layouts import read_dataset
from reid_fast.data.runs import data_of, validation_samples
from reid_fast.embedder import Embedder
from reid_fast.evaluation.calibration import calibrate
from reid_fast.export import deepstream
from reid_fast.export.fp16 import emulated
from reid_fast.export.precisions import GraphWriter
from reid_fast.export.probes import calibration_probes, generated_probes, real_probes
from reid_fast.export.ranges import bytes_per_image
from reid_fast.export.trace import export_graph
from reid_fast.formats import bundle as bundles
from reid_fast.formats.bundle import Bundle, File, Manifest, Precision
from reid_fast.formats.calibration import DEFAULT_RATE
from reid_fast.formats.run import FINGERPRINTS
from reid_fast.kernels.aot import compiled_kernels
from reid_fast.models.trained import Trained
from reid_fast.runtime.backends import BackendName, choose
from reid_fast.runtime.load import build_engine
from reid_fast.runtime.parity import Parity, Probes, require_parity

logger = logging.getLogger(__name__)

_SHARED_GRAPH = "model"
_OUR_NAMES = {
    *(bundles.MANIFEST, bundles.REPORT, bundles.WEIGHTS, bundles.PROBES, bundles.KERNELS, bundles.CALIBRATION),
    deepstream.FOLDER,
    FINGERPRINTS,
    *(f"{name}{suffix}" for name in (_SHARED_GRAPH, *MODALITIES) for suffix in (".onnx", ".cpu.onnx")),
    *(f"{deepstream.FOLDER}/{name}{suffix}" for name in MODALITIES for suffix in (".onnx", ".yml")),
}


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


def _dataset(source: Trained, options: Options) -> Dataset | None:
    data = options.data
    if data is None and source.run:
        data = data_of(source.run) if data_of(source.run).exists() else None
        if data is None:
            logger.warning(f"The run's data is no longer at {data_of(source.run)}, so its images cannot be used.")
    if data is None and options.precision == "int8":
        raise ReidError("int8 is calibrated on training images, and there are none at hand. Give them as --data.")
    return read_dataset(data, source.trial) if data else None


def build_bundle(model: Path, out: Path, options: Options) -> list[Parity]:
    """Build `out` from a run or from another bundle's weights, and return the checks that it passed."""
    _refuse_to_overwrite(out, model, options)
    backend, source, precision = choose(options.backend).name, Trained.open(model), options.precision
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
        write_record(draft / bundles.REPORT, Report(checks))
        _refuse_to_overwrite(out, model, options)
    return checks


def _write(folder: Path, source: Trained, dataset: Dataset | None, options: Options) -> dict[str, Probes]:
    """All but the report. Gives the probes to check it on."""
    reference, int8 = source.reference("cpu"), options.precision == "int8"
    network = reference.network
    probe_sets = {"generated": generated_probes(reference, extremes=not int8)}
    if dataset:
        probe_sets["data set"] = real_probes(reference, dataset)
    range_probes = [probe_sets["generated"]]
    if dataset:
        range_probes.append(calibration_probes(reference, dataset) if int8 else probe_sets["data set"])
    writer = GraphWriter(folder, options.precision, range_probes)

    graphs, max_batch = [], options.max_batch
    for name, modalities in _graph_names(source).items():
        graph = export_graph(network, modalities[0])
        need = bytes_per_image(graph) / 2**20
        if need > options.memory:
            raise ReidError(f"One image needs about {need:.0f} MB, which is over the budget. Raise --memory.")
        max_batch = min(max_batch, int(options.memory / need))
        graphs.append(writer.write(graph, name, modalities))
        for modality in modalities if options.deepstream else ():
            probes = probe_sets["generated"].only([modality])
            deepstream.write_deepstream(graph, graphs[-1], options.precision, probes, max_batch, folder)
    if max_batch < options.max_batch:
        logger.info(f"Batches are split at {max_batch} images, to stay within {options.memory} MB.")

    shutil.copyfile(source.weights, folder / bundles.WEIGHTS)
    probe_sets["generated"].save(folder / bundles.PROBES)
    if source.run and dataset and dataset.root.resolve() == data_of(source.run).resolve():
        _store_calibration(reference, validation_samples(source.run, dataset), folder)
    elif source.bundle and bundles.CALIBRATION in source.bundle.manifest.files:
        shutil.copyfile(source.bundle.file(bundles.CALIBRATION), folder / bundles.CALIBRATION)
    if fingerprints := training_fingerprints(reference.folder, dataset):
        save_fingerprints(fingerprints, folder)
    if kernels := compiled_kernels():
        shutil.copytree(kernels, folder / bundles.KERNELS)
    paths = [*folder.glob("*.*"), *folder.glob(f"{bundles.KERNELS}/*")]
    files = {path.relative_to(folder).as_posix(): File(path.stat().st_size, sha256(path)) for path in sorted(paths)}
    manifest = Manifest(
        bundles.FORMAT, source.config, source.trial, network.dimension, options.precision, max_batch, graphs, files
    )
    write_record(folder / bundles.MANIFEST, manifest)
    return probe_sets


def _graph_names(source: Trained) -> dict[str, tuple[Modality, ...]]:
    """The graphs to export, each with the modalities that it serves."""
    if source.config.streams_per_modality:
        return {modality: (modality,) for modality in source.modalities}
    return {_SHARED_GRAPH: source.modalities}


def _store_calibration(reference: Embedder, held_out: list[Sample], folder: Path) -> None:
    try:
        calibration = calibrate(reference, held_out, DEFAULT_RATE)
    except ReidError:
        logger.warning("The run held out too few people to set a threshold. Set one with: reid-fast gallery calibrate")
    else:
        (folder / bundles.CALIBRATION).write_bytes(msgspec.json.encode(calibration))


def _refuse_to_overwrite(out: Path, model: Path, options: Options) -> None:
    """An earlier bundle is replaced if the user asked for that, and only if nothing else would be lost with it."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ReidError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    ours = _OUR_NAMES if (out / bundles.PROBES).exists() else set()
    paths = [*out.iterdir(), *out.glob(f"{deepstream.FOLDER}/*")]
    if others := sorted({path.relative_to(out).as_posix() for path in paths if path.name != ".DS_Store"} - ours):
        raise ReidError(f"{out} holds {others[0]}, which building there would delete. Choose another --out.")
    check_outputs([out], [model], options.overwrite)
