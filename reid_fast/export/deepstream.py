"""The model and the `ReID:` block for DeepStream's tracker, which feeds one float tensor and no modality."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Modality
from reid_fast.export.fp16 import emulating_session, lower_except
from reid_fast.export.trace import to_model
from reid_fast.formats.bundle import DEEPSTREAM, EMBEDDINGS, IMAGES, MODALITY, Graph, Precision
from reid_fast.runtime.parity import Probes, compare

_LUMA = (0.299, 0.587, 0.114)
_NETWORK_MODES = {"fp32": 0, "fp16": 1}
_IMAGES_PER_PASS = 4


def write_deepstream(
    graph: gs.Graph, written: Graph, precision: Precision, probes: Probes, max_batch: int, bundle: Path
) -> None:
    """For the probes' one modality. `graph` is in fp32, and `written` is what became of it in the bundle.

    On TensorRT 11, DeepStream accepts fp16 only from a graph that computes in it. On TensorRT 10 it chooses each
    layer's type itself, so a network with a tensor that would overflow stays in fp32 altogether.
    """
    modality, folder = MODALITIES[probes.modality[0]], bundle / DEEPSTREAM
    precision = "fp32" if precision == "fp32" or written.fp32_stages else "fp16"
    graph = _with_one_float_input(graph, modality)
    if precision == "fp16":
        lower_except(graph, written.fp32_nodes)
    _require_parity(graph, probes, precision)

    folder.mkdir(exist_ok=True)
    onnx.save(to_model(graph), folder / f"{modality}.onnx")
    onnx_file = f"{bundle.name}/{DEEPSTREAM}/{modality}.onnx"
    settings = {
        "reidType": 2,
        "batchSize": max_batch,
        "workspaceSize": 1000,
        "reidFeatureSize": probes.embeddings.shape[1],
        "reidHistorySize": 100,
        "inferDims": [3, *probes.images.shape[1:3]],
        "networkMode": _NETWORK_MODES[precision],
        "inputOrder": 0,
        "colorFormat": 0,
        "offsets": [0.0, 0.0, 0.0],  # the graph normalises
        "netScaleFactor": 1.0,
        "keepAspc": 0,  # training stretches crops, and does not pad them
        "addFeatureNormalization": 0,
        "onnxFile": onnx_file,
        # The name under which DeepStream saves its engine. Without it, the engine is built again at every start.
        "modelEngineFile": f"{onnx_file}_b{max_batch}_gpu0_{precision}.engine",
    }
    lines = [f"  {key}: {json.dumps(value)}" for key, value in settings.items()]
    note = "# Replace the ReID block of the tracker's config with this one, and give both files their full paths."
    (folder / f"{modality}.yml").write_text("\n".join([note, "ReID:", *lines, ""]))


def _with_one_float_input(graph: gs.Graph, modality: Modality) -> gs.Graph:
    """A copy that takes (N, 3, H, W) floats from 0 to 255, and has its modality built in."""
    graph = graph.copy()
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    pixels = inputs[IMAGES]
    batch, height, width, _ = pixels.shape
    pixels.name, pixels.dtype = "pixels", np.dtype(np.float32)
    planar = gs.Variable(IMAGES, np.dtype(np.float32), [batch, 3, height, width])
    source = planar
    if modality == "infrared":  # as preprocessing does, in case the video is tinted
        source = gs.Variable("grey", np.dtype(np.float32), planar.shape)
        luma = gs.Constant("luma", np.tile(np.array(_LUMA, np.float32)[:, None, None], (3, 1, 1, 1)))
        graph.nodes.append(gs.Node("Conv", "input/Conv", {}, [planar, luma], [source]))
    graph.nodes.append(gs.Node("Transpose", "input/Transpose", {"perm": [0, 2, 3, 1]}, [source], [pixels]))
    if MODALITY in inputs:
        code = inputs[MODALITY].to_constant(np.array([MODALITIES.index(modality)], np.int32))
        code.name = "code"
        count, codes = gs.Variable("count", np.dtype(np.int64)), gs.Variable("codes", np.dtype(np.int32))
        for reader in list(code.outputs):
            reader.inputs = [codes if x is code else x for x in reader.inputs]
        graph.nodes.append(gs.Node("Shape", "input/Shape", {"end": 1}, [planar], [count]))
        graph.nodes.append(gs.Node("Expand", "input/Expand", {}, [code, count], [codes]))
    graph.inputs = [planar]
    return graph.cleanup().toposort()


def _require_parity(graph: gs.Graph, probes: Probes, precision: Precision) -> None:
    session = emulating_session(to_model(graph))
    batches = (part.images.transpose(0, 3, 1, 2).astype(np.float32) for part in probes.batches(_IMAGES_PER_PASS))
    vectors = np.concatenate([session.run({IMAGES: images})[EMBEDDINGS] for images in batches])
    parity = compare(vectors, probes, precision, "DeepStream's graph", "generated")
    if not parity.passed:
        raise ReidError(f"Parity failed for {parity}. Build without --deepstream.")
