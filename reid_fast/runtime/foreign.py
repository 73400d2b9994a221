"""Somebody else's ONNX network, such as a detector, run on one picture at a time."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels, Size
from reid_fast.runtime.backends import Backend, choose, why_missing
from reid_fast.runtime.backends.cpu.onnx_runtime import open_session

logger = logging.getLogger(__name__)

_OPEN_SIDE = 640  # for a side that the graph leaves open


class Foreign(NamedTuple):
    size: Size
    metadata: dict[str, str]
    run: Callable[[Pixels], list[Pixels]]  # from floats of shape (1, 3, H, W)


def open_foreign(path: Path, backend: Backend) -> Foreign:
    """On TensorRT, or else on the CPU: the `cuda` back end runs this project's own networks only."""
    if not path.is_file():
        raise ReidError(f"There is no file {path}. Give an ONNX detector, or get one with: reid-fast detector")
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ReidError(f"{path} is not a whole ONNX file ({error}). Export or copy it again.") from error
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {x.name: x.type.tensor_type for x in model.graph.input if x.name not in weights}
    shapes = [[side.dim_value for side in kind.shape.dim] for kind in inputs.values()]
    floats = all(kind.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16) for kind in inputs.values())
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][0] > 1 or shapes[0][1] not in (0, 3) or not floats:
        given = dict(zip(inputs, shapes, strict=True))
        raise ReidError(f"{path} takes {given}. Export it with one float input of shape (1, 3, height, width).")
    ((name, kind),), size = inputs.items(), (shapes[0][2] or _OPEN_SIDE, shapes[0][3] or _OPEN_SIDE)
    for side, value in zip(kind.shape.dim, (1, 3, *size), strict=True):
        side.dim_value = value
    dtype, graph = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), model.SerializeToString()
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        session = open_session(graph)
        example = np.random.default_rng(0).random((1, 3, *size)).astype(dtype)
        expected = session.run(None, {name: example})
    except Exception as error:  # ONNX Runtime's exceptions share no base
        raise ReidError(f"{path} cannot be run ({error}). Export it again with standard operations.") from error

    if choose(backend, among=("tensorrt", "cpu")) != "cpu" and why_missing("tensorrt") is None:
        from reid_fast.runtime.backends.tensorrt.foreign import ForeignEngine

        names = [name, *(output.name for output in model.graph.output)]
        return Foreign(size, metadata, ForeignEngine(graph, dict(zip(names, [example, *expected], strict=True))).run)
    if backend == "cuda":
        logger.warning(f"{path} runs on the CPU. Install TensorRT to run it on the GPU.")
    return Foreign(size, metadata, lambda images: session.run(None, {name: np.ascontiguousarray(images, dtype)}))
