"""Rewriting an fp32 ONNX graph to compute in fp16."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

# Images in the field may drive a tensor further than the probes do, so keep a factor of four in hand.
SAFE_LIMIT = float(np.finfo(np.float16).max) / 4

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}  # what tensor cores speed up
# Between two products, these would otherwise force a cast to fp32 and back. Normalisations are not among them.
_CHEAP_IN_FP16 = {
    *("Add", "Mul", "Clip", "Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Gelu"),
    *("MaxPool", "AveragePool", "Resize", "Concat", "Split", "Slice", "Reshape", "Transpose", "Identity"),
}


def is_fp32(tensor: gs.Tensor) -> bool:
    return bool(tensor.dtype == np.float32)


def lower(graph: gs.Graph, stays_fp32: Callable[[gs.Node], bool]) -> None:
    """Put the other float operations in fp16, in place, with casts where the two types meet."""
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

    for node, is_kept in [(node, stays_fp32(node)) for node in graph.nodes]:
        dtype = np.dtype(np.float32 if is_kept else np.float16)
        values = 1 if node.op == "Resize" else len(node.inputs)  # ONNX wants a Resize's scales in fp32
        node.inputs = [*(as_type(tensor, dtype) for tensor in node.inputs[:values]), *node.inputs[values:]]
        for tensor in node.outputs:
            if tensor.name in floats:
                tensor.dtype = dtype
                if node.op == "Cast":
                    node.attrs["to"] = helper.np_dtype_to_tensor_dtype(dtype)
    graph.cleanup().toposort()


def _leading_to(graph: gs.Graph, ops: Collection[str]) -> set[int]:
    """The ids of a sorted graph's nodes that have one of these operations, or lead to one that has."""
    found: set[int] = set()
    for node in reversed(graph.nodes):
        readers = (reader for tensor in node.outputs for reader in tensor.outputs)
        if node.op in ops or any(id(reader) in found for reader in readers):
            found.add(id(node))
    return found


def after_the_last_products(graph: gs.Graph) -> list[gs.Node]:
    """The nodes of a sorted graph that are no convolution or matrix product, and lead to none."""
    body = _leading_to(graph, _PRODUCTS)
    return [node for node in graph.nodes if id(node) not in body]


def _reads_int8(node: gs.Node) -> bool:
    return any(producer.op == "DequantizeLinear" for tensor in node.inputs for producer in tensor.inputs)


def with_fp16_body(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Somebody else's network with its products in fp16. None if it has none in fp32.

    What follows the last products stays in fp32. In a detector that is the decoding of boxes, and fp16 cannot hold a
    coordinate above 1,024 to within half a pixel. In a quantised network, only what follows the int8 layers changes.
    """
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(model)).toposort()
    if any(node.op in ("If", "Loop", "Scan") for node in graph.nodes):
        return None
    outputs = {tensor.name for tensor in graph.outputs}
    body = _leading_to(graph, _PRODUCTS) - _leading_to(graph, {"DequantizeLinear"})
    lowered = {
        id(node)
        for node in graph.nodes
        if id(node) in body and _suits_fp16(node) and outputs.isdisjoint(tensor.name for tensor in node.outputs)
    }
    if not any(id(node) in lowered for node in graph.nodes if node.op in _PRODUCTS):
        return None
    lower(graph, stays_fp32=lambda node: id(node) not in lowered)
    return gs.export_onnx(graph, ir_version=model.ir_version)


def _suits_fp16(node: gs.Node) -> bool:
    has_known_types = all(tensor.dtype is not None for tensor in node.inputs if tensor.name)
    weights = [tensor.values for tensor in node.inputs if isinstance(tensor, gs.Constant) and is_fp32(tensor)]
    fits = all(np.abs(values).max(initial=0) <= SAFE_LIMIT for values in weights)
    is_plain_fp32 = all(map(is_fp32, node.outputs)) and not _reads_int8(node)
    return node.op in _PRODUCTS | _CHEAP_IN_FP16 and has_known_types and fits and is_plain_fp32
