"""Writing a bundle. It is assembled and checked out of sight, and appears only if every check passes."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx

from reid_fast.data.dataset import Modality
from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.errors import ReidError
from reid_fast.export import fp16
from reid_fast.export.graph import export_graph, to_model
from reid_fast.export.probes import generated_probes, real_probes
from reid_fast.models.config import HFFConfig
from reid_fast.models.folded import FoldedHFF
from reid_fast.models.reference import Reference, load_network
from reid_fast.progress import say
from reid_fast.runtime import bundle as bundles
from reid_fast.runtime.backends import Backend, build_engine, choose
from reid_fast.runtime.bundle import Bundle, File, Manifest, Precision
from reid_fast.runtime.parity import Parity, require_parity
from reid_fast.storage import sha256, staged, write_record
from reid_fast.training.run import Run

DEFAULT_MAX_BATCH = 64


class Report(msgspec.Struct):
    checks: list[Parity]


@dataclass(frozen=True)
class _Source:
    config: HFFConfig
    weights: Path
    modalities: list[Modality]
    data: Path | None

    @classmethod
    def open(cls, folder: Path) -> "_Source":
        if bundles.is_bundle(folder):
            bundle = Bundle.open(folder)
            return cls(bundle.manifest.model, bundle.file(bundles.WEIGHTS), bundle.manifest.modalities, None)
        run = Run.open(folder)
        data = Path(run.record.data) if run.record.data else generated_set()
        return cls(run.recipe.model, run.weights, run.record.modalities, data)


def build_bundle(
    model: Path,
    out: Path,
    precision: Precision = "fp32",
    backend: Backend = "auto",
    data: Path | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
) -> Sequence[Parity]:
    """Build `out` from a run or from another bundle's weights, and return the checks that it passed."""
    backend = choose(backend)
    source = _Source.open(model)
    _refuse_to_overwrite(out)
    if data is None and source.data:
        if source.data.is_dir():
            data = source.data
        else:
            say(f"The run's data is no longer at {source.data}, so only generated images are checked.")
    dataset = read_dataset(data) if data else None

    network = load_network(source.config, source.weights)
    reference = Reference(network, source.modalities)
    probe_sets = {"generated": generated_probes(reference)}
    if dataset:
        probe_sets["data set"] = real_probes(reference, dataset)

    say(f"Exporting {model} in {precision}.")
    graph, fp32_nodes = export_graph(FoldedHFF(network), source.config.size), []
    if precision == "fp16":
        fp32_nodes = fp16.find_overflows(graph, list(probe_sets.values()))
        fp16.lower(graph, fp32_nodes)
        if fp32_nodes:
            say(f"Keeping {len(fp32_nodes)} operations in fp32, where fp16 would overflow.")

    with staged(out) as draft:
        draft.mkdir()
        onnx.save(to_model(graph), draft / bundles.GRAPH)
        shutil.copyfile(source.weights, draft / bundles.WEIGHTS)
        probe_sets["generated"].save(draft / bundles.PROBES)
        files = {name: File((draft / name).stat().st_size, sha256(draft / name)) for name in bundles.PAYLOAD}
        manifest = Manifest(
            bundles.FORMAT,
            source.config,
            network.dimension,
            source.modalities,
            precision,
            fp32_nodes,
            max_batch,
            files,
        )
        write_record(draft / bundles.MANIFEST, manifest)

        say("Checking parity.")
        bundle = Bundle.open(draft)
        checks = list(build_engine(bundle, "cpu", probe_sets))
        if precision == "fp16":
            checks += require_parity(fp16.EmulatedFp16(bundle), probe_sets, precision)
        if backend != "cpu":
            checks += build_engine(bundle, backend, probe_sets)
        write_record(draft / bundles.REPORT, Report(checks))
        _refuse_to_overwrite(out)
    return checks


def _refuse_to_overwrite(out: Path) -> None:
    """An earlier bundle is replaced, but only if nothing else would be lost with it."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ReidError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    ours = {bundles.MANIFEST, bundles.REPORT, *bundles.PAYLOAD} if (out / bundles.PROBES).exists() else set()
    if others := sorted(path.name for path in out.iterdir() if path.name not in {*ours, ".DS_Store"}):
        raise ReidError(f"{out} holds {others[0]}, which building there would delete. Choose another --out.")
