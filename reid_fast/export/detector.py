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

_PLAIN_PIXELS = ("rt_detr", "rt_detr_v2", "d_fine")  # the families that take values from 0 to 1


class _Outputs(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(pixel_values=images)
        return outputs.logits, outputs.pred_boxes


def export_detector(name: str, size: Size, out: Path, overwrite: bool = False) -> None:
    try:
        model = AutoModelForObjectDetection.from_pretrained(name, use_safetensors=True, attn_implementation="eager")
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ReidError(f"{name} could not be loaded ({cause}). Check the name and the connection.") from error
    people = [int(index) for index, label in model.config.id2label.items() if label.lower() == "person"]
    if not people:
        raise ReidError(f"{name} has no class named person. Choose a detector trained on COCO.")
    module, images = _Outputs(model).eval(), torch.rand((1, 3, *size), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = [output.numpy() for output in module(images)]
    graph = export_onnx(module, (images,), input_names=["images"], output_names=["logits", "boxes"])
    graph.ir_version = IR_VERSION
    for node in graph.graph.node:  # the exporter's notes hold local paths
        del node.metadata_props[:]
    for got, want in zip(
        open_session(graph.SerializeToString()).run(None, {"images": images.numpy()}), expected, strict=True
    ):
        if not np.median(np.abs(np.sort(got, axis=1) - np.sort(want, axis=1))) < 1e-3:
            raise ReidError(f"{name} gives other results as ONNX than in PyTorch. Choose another detector.")
    settings = DetectorSettings(
        person=people[0],
        softmax=expected[0].shape[2] > model.config.num_labels,
        normalise=model.config.model_type not in _PLAIN_PIXELS,
    )
    onnx.helper.set_model_props(
        graph, {METADATA_KEY: msgspec.json.encode(settings).decode(), "source": Path(name).name}
    )
    with staged(out, overwrite) as draft:
        draft.write_bytes(graph.SerializeToString())
