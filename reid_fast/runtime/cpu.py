"""The `cpu` back end: ONNX Runtime, always computing in fp32."""

import os
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

from reid_fast.data.preprocess import Pixels
from reid_fast.runtime.bundle import GRAPH, IMAGES, MODALITY, Bundle
from reid_fast.runtime.embedder import Codes, Vectors
from reid_fast.runtime.engine import Engine


def open_session(graph: str | bytes, optimize: bool = True) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 0):
        options.intra_op_num_threads = len(os.sched_getaffinity(0))  # its default ignores taskset and cpusets
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def widen(model: onnx.ModelProto) -> onnx.ModelProto:
    """Turn an fp16 graph into an fp32 one with the same weights, in place.

    ONNX Runtime would compute it in fp32 anyway, but without its fused and blocked kernels.
    """
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    for value in model.graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


class CpuEngine(Engine):
    backend = "cpu"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._session = self._open(str(bundle.file(GRAPH)))

    def _open(self, path: str) -> Any:
        return open_session(path if self.precision == "fp32" else widen(onnx.load(path)).SerializeToString())

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        return self._session.run(None, {IMAGES: pixels, MODALITY: codes})[0]
