"""A DETR-style detector from Hugging Face, as an ONNX graph that `track` reads."""

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Size
from reid_fast.export import rewrites
from reid_fast.export.trace import OPSET, export_onnx, to_model
from reid_fast.formats.bundle import HEAD
from reid_fast.formats.detector import METADATA_KEY, DetectorSettings
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.fp16 import after_the_last_products

_INPUT, _OUTPUTS = "images", ["logits", "boxes"]
_DEFAULT_SIZE = (608, 800)  # for a detector that was trained at many sizes, as DETR was
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TOLERANCE = 1e-3


class _LogitsAndBoxes(nn.Module):
    """Leaves out the model's other outputs, such as its hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(pixel_values=images)
        return outputs.logits, outputs.pred_boxes


def export_detector(name: str, height: int | None = None, width: int | None = None) -> onnx.ModelProto:
    """The graph in fp32, with the settings that `Detector` needs, and checked against PyTorch.

    Args:
        name: A model on Hugging Face, or its folder.
        height: Of the input. By default, the one that its image processor resizes every picture to, or else 608.
        width: Likewise, or else 800.
    """
    try:
        model = AutoModelForObjectDetection.from_pretrained(name, use_safetensors=True, attn_implementation="eager")
        processor = AutoImageProcessor.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ReidError(
            f"{name} could not be loaded ({cause}). Check the name and the connection, or that the folder has "
            "safetensors weights and preprocessor_config.json."
        ) from error
    own_height, own_width = _input_size(processor)
    shape = (1, 3, height or own_height, width or own_width)
    module = _LogitsAndBoxes(model).eval()
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            expected = [output.numpy() for output in module(images)]
    except RuntimeError as error:
        raise ReidError(
            f"{name} cannot take pictures of {shape[2]} x {shape[3]} ({str(error).splitlines()[0]}). "
            "Leave out --height and --width, or give larger multiples of 32."
        ) from error
    settings = _settings(name, model.config, processor, logit_count=expected[0].shape[2])

    exported = _simplified(_trace(name, module, images))
    outputs = OnnxRuntimeSession(exported).run({_INPUT: images.numpy()})
    for got, want in zip(outputs.values(), expected, strict=True):
        # Sorted along the queries, because a head that ranks them may order near ties differently.
        errors = np.abs(np.sort(got, axis=1) - np.sort(want, axis=1))
        if not np.median(errors) < _TOLERANCE:
            raise ReidError(f"{name} gives other results as ONNX than in PyTorch. Choose another detector.")
    metadata = {METADATA_KEY: msgspec.json.encode(settings).decode(), "source": Path(name).name}
    onnx.helper.set_model_props(exported, metadata)
    return exported


def _trace(name: str, module: nn.Module, images: Tensor) -> onnx.ModelProto:
    # transformers asserts on a tensor in deformable attention, and ONNX has no operation for that.
    with patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
        try:
            return export_onnx(module, (images,), input_names=[_INPUT], output_names=_OUTPUTS)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise ReidError(f"{name} cannot be exported to ONNX ({cause}). Choose another detector.") from error


def _input_size(processor: Any) -> Size:
    height, width = processor.size.get("height"), processor.size.get("width")
    return (height, width) if height and width else _DEFAULT_SIZE


def _settings(name: str, config: Any, processor: Any, logit_count: int) -> DetectorSettings:
    people = [int(index) for index, label in config.id2label.items() if label.lower() == "person"]
    if not people:
        raise ReidError(f"{name} has no class named person. Choose a detector trained on COCO.")
    softmax = logit_count > config.num_labels  # the extra logit is "no object"
    normalise = bool(processor.do_normalize)
    is_imagenets = np.allclose(processor.image_mean, _IMAGENET_MEAN) and np.allclose(processor.image_std, _IMAGENET_STD)
    has_a_family = is_imagenets if normalise else not softmax
    if not (has_a_family and processor.do_rescale and np.isclose(processor.rescale_factor, 1 / 255)):
        raise ReidError(f"{name} takes its pixels as neither DETR nor RT-DETR does. Choose another detector.")
    return DetectorSettings(people[0], softmax, normalise)


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With position embeddings, anchors and BatchNorm folded, and without the exporter's notes, which hold local paths.

    Nodes are named "<stage>/<operation>", as in a bundle.
    """
    graph = rewrites.with_constants_folded(model)
    rewrites.fold_scales_into_convolutions(graph)
    graph.import_domains = [onnx.helper.make_opsetid("", OPSET)]
    head = set(map(id, after_the_last_products(graph)))
    for index, node in enumerate(graph.nodes):
        node.name = f"{HEAD if id(node) in head else 'network'}/{node.op}_{index}"
    return to_model(graph)
