"""Lowering a graph to fp16: finding what would overflow, rewriting the rest, and emulating the result."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from reid_fast.export.graph import to_model
from reid_fast.models.folded import FoldedHFF
from reid_fast.runtime.bundle import IMAGES, MODALITY
from reid_fast.runtime.cpu import CpuEngine, open_session, widen
from reid_fast.runtime.parity import Probes

# Images in the field may drive a tensor further than the probes do, so keep a factor of four in hand.
LIMIT = float(np.finfo(np.float16).max) / 4
_IMAGES_PER_PASS = 8


def _is_fp32(tensor: gs.Tensor) -> bool:
    return bool(tensor.dtype == np.float32)


def _peaks(graph: gs.Graph, probe_sets: list[Probes]) -> dict[str, float]:
    """The largest magnitude that each float tensor, weight or activation, reaches on the probes."""
    tensors = [tensor for tensor in graph.tensors().values() if _is_fp32(tensor)]
    peaks = {t.name: float(np.abs(t.values).max(initial=0)) for t in tensors if isinstance(t, gs.Constant)}
    names = [tensor.name for tensor in tensors if isinstance(tensor, gs.Variable)]
    model = to_model(graph)
    nodes, watched = list(model.graph.node), set(names)
    del model.graph.node[:], model.graph.output[:]
    for node in nodes:
        model.graph.node.append(node)
        for name in watched.intersection(node.output):
            model.graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
            model.graph.node.append(helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0))
    model.graph.output.extend(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, []) for name in names)
    session = open_session(model.SerializeToString(), optimize=False)
    passes = [
        session.run(None, {IMAGES: probes.images[rows], MODALITY: probes.modality[rows]})
        for probes in probe_sets
        for rows in (slice(start, start + _IMAGES_PER_PASS) for start in range(0, len(probes.images), _IMAGES_PER_PASS))
    ]
    return peaks | dict(zip(names, np.max(passes, axis=0).tolist(), strict=True))


def find_overflows(graph: gs.Graph, probe_sets: list[Probes]) -> list[str]:
    """The nodes that read or write a value too large for fp16."""
    peaks = _peaks(graph, probe_sets)
    return [
        node.name for node in graph.nodes if any(peaks.get(t.name, 0) > LIMIT for t in (*node.inputs, *node.outputs))
    ]


def lower(graph: gs.Graph, fp32_nodes: list[str]) -> None:
    """Put every float operation but these and the head in fp16, with casts where the two meet."""
    floats = {name for name, tensor in graph.tensors().items() if _is_fp32(tensor)}
    converted: dict[tuple[str, Any], gs.Tensor] = {}

    def as_type(tensor: gs.Tensor, dtype: Any) -> gs.Tensor:
        if tensor.name not in floats or tensor.dtype == dtype:
            return tensor
        if (tensor.name, dtype) not in converted:
            name = f"{tensor.name}/{dtype.name}"
            if isinstance(tensor, gs.Constant):
                copy = gs.Constant(name, tensor.values.astype(dtype))
            else:
                copy = gs.Variable(name, dtype, tensor.shape)
                to = helper.np_dtype_to_tensor_dtype(dtype)
                graph.nodes.append(gs.Node("Cast", f"{name}/Cast", {"to": to}, [tensor], [copy]))
            converted[tensor.name, dtype] = copy
        return converted[tensor.name, dtype]

    for node in list(graph.nodes):
        kept = node.name in fp32_nodes or node.name.startswith(f"{FoldedHFF.HEAD}/")
        dtype = np.dtype(np.float32 if kept else np.float16)
        node.inputs = [as_type(tensor, dtype) for tensor in node.inputs]
        for tensor in node.outputs:
            if tensor.name in floats:
                tensor.dtype = dtype
                if node.op == "Cast":
                    node.attrs["to"] = helper.np_dtype_to_tensor_dtype(dtype)
    graph.cleanup().toposort()


class EmulatedFp16(CpuEngine):
    """Runs an fp16 graph on a CPU with each fp16 tensor rounded as a GPU would round it, overflow included."""

    backend = "emulated fp16"

    def _open(self, path: str) -> Any:
        model = onnx.load(path)
        halves = {v.name for v in model.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
        nodes = list(widen(model).graph.node)
        del model.graph.node[:]
        for node in nodes:
            rounded = halves.intersection(node.output)
            node.output[:] = [f"{name}/exact" if name in rounded else name for name in node.output]
            model.graph.node.append(node)
            for name in rounded:
                down = helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=TensorProto.FLOAT16)
                model.graph.node.extend([down, helper.make_node("Cast", down.output, [name], to=TensorProto.FLOAT)])
        return open_session(model.SerializeToString(), optimize=False)
