"""The model and the `ReID:` block for DeepStream's tracker, which feeds one float tensor and no modality."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES
from reid_fast.export.trace import to_model
from reid_fast.formats.bundle import IMAGES, MODALITY
from reid_fast.runtime.backends.cpu.onnx_runtime import CpuRunner
from reid_fast.runtime.parity import Probes, compare

FOLDER = "deepstream"
_LUMA = (0.299, 0.587, 0.114)


def write_deepstream(graph: gs.Graph, probes: Probes, max_batch: int, fp16: bool, bundle: Path) -> None:
    """For the probes' one modality, from the fp32 graph: DeepStream picks the precision by `networkMode`."""
    graph, modality, folder = graph.copy(), MODALITIES[probes.modality[0]], bundle / FOLDER
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    pixels, (batch, height, width, _) = inputs[IMAGES], inputs[IMAGES].shape
    pixels.name, pixels.dtype = "pixels", np.dtype(np.float32)
    planar = gs.Variable(IMAGES, np.dtype(np.float32), [batch, 3, height, width])
    source = planar
    if modality == "infrared":  # as preprocessing does, in case the video is tinted
        source = gs.Variable("grey", np.dtype(np.float32))
        luma = gs.Constant("luma", np.tile(np.array(_LUMA, np.float32)[:, None, None], (3, 1, 1, 1)))
        graph.nodes.append(gs.Node("Conv", "input/Conv", {}, [planar, luma], [source]))
    graph.nodes.append(gs.Node("Transpose", "input/Transpose", {"perm": [0, 2, 3, 1]}, [source], [pixels]))
    if MODALITY in inputs:
        inputs[MODALITY].to_constant(np.array([MODALITIES.index(modality)], np.int32))
        inputs[MODALITY].name = "code"
        count, codes = gs.Variable("count", np.dtype(np.int64)), gs.Variable("codes", np.dtype(np.int32))
        for reader in list(inputs[MODALITY].outputs):
            reader.inputs = [codes if x is inputs[MODALITY] else x for x in reader.inputs]
        graph.nodes.append(gs.Node("Shape", "input/Shape", {"end": 1}, [planar], [count]))
        graph.nodes.append(gs.Node("Expand", "input/Expand", {}, [inputs[MODALITY], count], [codes]))
    graph.inputs = [planar]
    model = to_model(graph.cleanup().toposort())

    runner = CpuRunner(model)
    vectors = [
        runner.run(part.images.transpose(0, 3, 1, 2).astype(np.float32), part.modality) for part in probes.batches(4)
    ]
    if not (parity := compare(np.concatenate(vectors), probes, "fp32", "DeepStream's graph", "generated")).passed:
        raise ReidError(f"Parity failed for {parity}. Build without --deepstream.")

    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / f"{modality}.onnx")
    settings = {
        "reidType": 2,
        "batchSize": max_batch,
        "workspaceSize": 1000,
        "reidFeatureSize": probes.embeddings.shape[1],
        "reidHistorySize": 100,
        "inferDims": [3, height, width],
        "networkMode": int(fp16),
        "inputOrder": 0,
        "colorFormat": 0,
        "offsets": [0.0, 0.0, 0.0],  # the graph normalises
        "netScaleFactor": 1.0,
        "keepAspc": 0,  # training stretches crops, and does not pad them
        "addFeatureNormalization": 0,
        "onnxFile": f"{bundle.name}/{FOLDER}/{modality}.onnx",
    }
    lines = [f"  {key}: {json.dumps(value)}" for key, value in settings.items()]
    note = "# Replace the ReID block of the tracker's config with this one, and give onnxFile its full path."
    (folder / f"{modality}.yml").write_text("\n".join([note, "ReID:", *lines, ""]))
