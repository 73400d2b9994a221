"""A DETR-style detector from Hugging Face, as an ONNX file that `track` reads."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from transformers import AutoModelForObjectDetection

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.types import Size
from reid_fast.export.trace import IR_VERSION, export_onnx
from reid_fast.formats.detector import METADATA_KEY, DetectorSettings
from reid_fast.runtime.backends.cpu.onnx_runtime import open_session

_UNNORMALISED_TYPES = ("rt_detr", "rt_detr_v2", "d_fine")  # their input runs from 0 to 1
_TOLERANCE = 1e-3


class _LogitsAndBoxes(nn.Module):
    """Leaves out the model's other outputs, such as its hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(pixel_values=images)
        return outputs.logits, outputs.pred_boxes


def export_detector(name: str, size: Size, out: Path, overwrite: bool = False) -> None:
    """Export a detector with the settings that `Detector` needs, and check it against PyTorch.

    Args:
        name: A model on Hugging Face, or its folder.
        size: The input's height and width.
        out: The ONNX file.
        overwrite: Whether an existing file may be replaced.
    """
    try:
        model = AutoModelForObjectDetection.from_pretrained(name, use_safetensors=True, attn_implementation="eager")
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ReidError(f"{name} could not be loaded ({cause}). Check the name and the connection.") from error
    people = [int(index) for index, label in model.config.id2label.items() if label.lower() == "person"]
    if not people:
        raise ReidError(f"{name} has no class named person. Choose a detector trained on COCO.")
    module = _LogitsAndBoxes(model).eval()
    images = torch.rand((1, 3, *size), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = [output.numpy() for output in module(images)]
    graph = export_onnx(module, (images,), input_names=["images"], output_names=["logits", "boxes"])
    graph.ir_version = IR_VERSION
    for node in graph.graph.node:  # the exporter's notes hold local paths
        del node.metadata_props[:]
    exported = open_session(graph.SerializeToString()).run(None, {"images": images.numpy()})
    for got, want in zip(exported, expected, strict=True):
        # Sorted along the queries, because a head that ranks them may order near ties differently.
        errors = np.abs(np.sort(got, axis=1) - np.sort(want, axis=1))
        if not np.median(errors) < _TOLERANCE:
            raise ReidError(f"{name} gives other results as ONNX than in PyTorch. Choose another detector.")
    logit_count = expected[0].shape[2]
    settings = DetectorSettings(
        person=people[0],
        softmax=logit_count > model.config.num_labels,  # the extra logit is "no object"
        normalise=model.config.model_type not in _UNNORMALISED_TYPES,
    )
    onnx.helper.set_model_props(
        graph, {METADATA_KEY: msgspec.json.encode(settings).decode(), "source": Path(name).name}
    )
    with staged(out, overwrite) as draft:
        draft.write_bytes(graph.SerializeToString())
