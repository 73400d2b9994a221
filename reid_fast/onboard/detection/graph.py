"""What a detector's ONNX file says about itself: its inputs, its outputs' names and its exporter's metadata."""

import ast
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Size
from reid_fast.formats.bundle import Precision
from reid_fast.formats.detector import METADATA_KEY, DetectorSettings
from reid_fast.runtime.int8 import is_quantised

SIZE_INPUT = "orig_target_sizes"  # RT-DETR and D-FINE scale their boxes to this width and height
_DEFAULT_SIDE = 640
_MAX_SIDE = 8192
_BOX_TASKS = ("detect", "pose", "segment")


@dataclass(frozen=True)
class DetectorGraph:
    """A detector's description, read without running it.

    Args:
        path: The file, for messages.
        image_input: The name of the input that takes the picture.
        input_types: The type of each input, by name.
        channels: Of the picture: 3, or 1 for grey.
        size: The picture's height and width.
        output_names: In the graph's order.
        metadata: The exporter's entries.
        class_names: By class number. Empty if the file names none.
        class_count: From the names or the weights, or None if neither tells.
        settings: Those stored by `reid-fast detector`, if it wrote the file.
        precision: The one that `reid-fast detector` checked it in. Any other file counts as fp32.
    """

    path: Path
    image_input: str
    input_types: dict[str, np.dtype[Any]]
    channels: int
    size: Size
    output_names: tuple[str, ...]
    metadata: dict[str, str]
    class_names: dict[int, str]
    class_count: int | None
    settings: DetectorSettings | None
    precision: Precision


def describe(path: Path, model: onnx.ModelProto) -> DetectorGraph:
    """Raises if the graph takes anything but one picture and, optionally, the frame's size."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata.get("task", "detect") not in _BOX_TASKS and "stride" in metadata:
        raise ReidError(f"{path} is a model for the task {metadata['task']}. Export one for detect, pose or segment.")

    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: value.type.tensor_type for value in model.graph.input if value.name not in weights}
    shapes = {name: [max(axis.dim_value, 0) for axis in kind.shape.dim] for name, kind in inputs.items()}  # 0 is open
    images = [name for name in inputs if name != SIZE_INPUT]
    if len(images) != 1 or not _takes_one_picture(inputs[images[0]].elem_type, shapes[images[0]]):
        raise ReidError(f"{path} takes {shapes}. Export it with one float input of shape (1, 3, height, width).")
    _, channels, height, width = shapes[images[0]]

    try:
        class_names = _class_names(metadata)
        exported_height, exported_width = map(int, ast.literal_eval(metadata.get("imgsz", "[0, 0]")))
        stored = metadata.get(METADATA_KEY)
        settings = msgspec.json.decode(stored, type=DetectorSettings) if stored else None
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, msgspec.DecodeError) as error:
        raise ReidError(f"The metadata of {path} cannot be read ({error}). Export it again.") from error
    size = height or exported_height or _DEFAULT_SIDE, width or exported_width or _DEFAULT_SIDE
    if not all(0 < side <= _MAX_SIDE for side in size):
        raise ReidError(f"{path} takes pictures of {size}. Export it with sides of up to {_MAX_SIDE:,} pixels.")
    return DetectorGraph(
        path=path,
        image_input=images[0],
        input_types={name: onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) for name, kind in inputs.items()},
        channels=channels or 3,
        size=size,
        output_names=tuple(output.name for output in model.graph.output),
        metadata=metadata,
        class_names=class_names,
        class_count=max(class_names) + 1 if class_names else _score_head_width(model),
        settings=settings,
        precision=_precision(model) if settings else "fp32",
    )


def _precision(model: onnx.ModelProto) -> Precision:
    has_fp16_weights = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    return "int8" if is_quantised(model) else "fp16" if has_fp16_weights else "fp32"


def _takes_one_picture(element_type: int, shape: list[int]) -> bool:
    is_float = element_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    return is_float and len(shape) == 4 and shape[0] in (0, 1) and shape[1] in (0, 1, 3)


def _class_names(metadata: dict[str, str]) -> dict[int, str]:
    """RF-DETR stores them as JSON. Ultralytics and YOLOv5 store a Python dictionary or list, as text."""
    if "rfdetr_inference" in metadata:
        names = json.loads(metadata["rfdetr_inference"])["class_id_to_name"]
    else:
        names = ast.literal_eval(metadata.get("names", "{}"))
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    return {int(number): str(name) for number, name in pairs}


def _score_head_width(model: onnx.ModelProto) -> int | None:
    """RT-DETR and D-FINE output only their best labels, but their classifier has a bias for every class."""
    biases = (x for x in model.graph.initializer if "score_head" in x.name and x.name.endswith(".bias"))
    return next((bias.dims[0] for bias in biases if len(bias.dims) == 1), None)
