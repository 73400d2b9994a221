"""Running an fp16 graph in fp32."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


def widen(model: onnx.ModelProto) -> onnx.ModelProto:
    """Turn an fp16 graph into an fp32 one with the same weights, in place.

    ONNX Runtime would compute it in fp32 anyway, but without its fused and blocked kernels.
    """
    constants = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def read_widened(path: Path) -> onnx.ModelProto:
    return widen(onnx.load(path))
