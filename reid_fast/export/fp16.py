"""Lowering a graph to fp16: finding what would overflow, rewriting the rest, and emulating the result."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from reid_fast.export.ranges import Ranges, is_fp32
from reid_fast.formats.bundle import Bundle, Graph
from reid_fast.models.folded import HEAD
from reid_fast.runtime.backends.cpu.onnx_runtime import CpuRunner
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.widen import widen

# Images in the field may drive a tensor further than the probes do, so keep a factor of four in hand.
LIMIT = float(np.finfo(np.float16).max) / 4


def find_overflows(graph: gs.Graph, ranges: Ranges) -> list[str]:
    """The nodes that read or write a value, weight or activation, that is too large for fp16."""

    def too_large(tensor: gs.Tensor) -> bool:
        values = tensor.values if isinstance(tensor, gs.Constant) else ranges[tensor.name]
        return bool(np.abs(values).max(initial=0) > LIMIT)

    return [node.name for node in graph.nodes if any(map(too_large, filter(is_fp32, (*node.inputs, *node.outputs))))]


def lower(graph: gs.Graph, fp32_nodes: list[str]) -> None:
    """Put every float operation but these and the head in fp16, with casts where the two meet."""
    floats = {name for name, tensor in graph.tensors().items() if is_fp32(tensor)}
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
        kept = node.name in fp32_nodes or node.name.startswith(f"{HEAD}/")
        dtype = np.dtype(np.float32 if kept else np.float16)
        node.inputs = [as_type(tensor, dtype) for tensor in node.inputs]
        for tensor in node.outputs:
            if tensor.name in floats:
                tensor.dtype = dtype
                if node.op == "Cast":
                    node.attrs["to"] = helper.np_dtype_to_tensor_dtype(dtype)
    graph.cleanup().toposort()


def emulated(bundle: Bundle) -> Engine:
    """Runs the GPU's graph on a CPU, with each fp16 tensor rounded as a GPU would round it, overflow included."""

    def open_runner(graph: Graph) -> CpuRunner:
        model = onnx.load(bundle.file(graph.file))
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
        return CpuRunner(model, optimize=False)

    engine = Engine(bundle, f"emulated {bundle.manifest.precision}", open_runner, verify=False)
    engine.max_batch = max(engine.max_batch // 8, 1)  # unoptimised, a graph takes several times its memory budget
    return engine
