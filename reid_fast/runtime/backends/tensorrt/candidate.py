"""Build one engine, check it and time it, in a process of its own: a fault in TensorRT or in a plugin can abort
a process or spoil its CUDA context.

    python -m reid_fast.runtime.trt.candidate BUNDLE GRAPH FOLDER TIMINGS MODALITY

FOLDER holds the probes and, for the plugin graph, the library. The plan and the result are written beside them.
"""

import dataclasses
import sys
from pathlib import Path

import onnx
import tensorrt

from reid_fast.core.errors import ReidError
from reid_fast.core.files import write_record
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends.tensorrt.builder import build_plan
from reid_fast.runtime.backends.tensorrt.cache import PLAN, RESULT
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY, load_plugins
from reid_fast.runtime.backends.tensorrt.runner import LOGGER, TensorRTRunner
from reid_fast.runtime.backends.tensorrt.swap import with_plugins
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.latency import Candidate, time_per_image
from reid_fast.runtime.parity import Probes, require_parity


def try_candidate(bundle: Bundle, file: str, folder: Path, timings: Path) -> Candidate:
    (graph,) = (graph for graph in bundle.graphs if graph.file == file)
    model = bundle.file(file).read_bytes()
    if (folder / LIBRARY).exists():
        swapped = with_plugins(onnx.load_from_string(model), graph.fp32_stages)
        if swapped is None:
            raise ReidError("this graph has no operation that a plugin could replace.")
        load_plugins(tensorrt, folder / LIBRARY)
        model = swapped.SerializeToString()
    plan = build_plan(tensorrt, LOGGER, model, bundle.manifest.max_batch, timings)
    (folder / PLAN).write_bytes(plan)

    alone = dataclasses.replace(bundle, modalities=graph.modalities)
    with Engine(alone, "tensorrt", lambda _: TensorRTRunner(bundle, plan), verify=False) as engine:
        require_parity(engine, {p.stem: Probes.load(p) for p in folder.glob("*.safetensors")}, engine.precision)
        return Candidate(folder.name, time_per_image(engine, seconds=1))


if __name__ == "__main__":
    work = Path(sys.argv[3])
    try:
        result = try_candidate(Bundle.open(Path(sys.argv[1]), sys.argv[5]), sys.argv[2], work, Path(sys.argv[4]))  # type: ignore[arg-type]
    except ReidError as error:
        result = Candidate(work.name, failure=str(error))
    write_record(work / RESULT, result)
