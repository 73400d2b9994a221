"""The folded network as an fp32 ONNX graph with a dynamic batch."""

import ast
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.export.portable import MARK, portable_operations
from reid_fast.formats.bundle import EMBEDDINGS, IMAGES, MODALITY
from reid_fast.models.network import Network
from reid_fast.models.registry import fold

# TensorRT 10.3 and ONNX Runtime 1.20 read these, and opset 19 is the first with fp16 scales for int8.
OPSET, IR_VERSION = 19, 10
_MAX_WEIGHTS = 500_000_000  # in fp32 they have to fit into protobuf's 2 GB


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def export_onnx(module: nn.Module, inputs: tuple[Tensor, ...], **options: Any) -> onnx.ModelProto:
    with quiet(), torch.no_grad():
        program = torch.onnx.export(module, inputs, opset_version=OPSET, dynamo=True, verbose=False, **options)
    assert program is not None
    return program.model_proto


def trace(module: nn.Module, images: Tensor) -> onnx.ModelProto:
    """torch's own export of a module that takes images and modality codes."""
    batch, codes = torch.export.Dim("batch"), torch.zeros(len(images), dtype=torch.int32, device=images.device)
    names = {"input_names": [IMAGES, MODALITY], "output_names": [EMBEDDINGS]}
    return export_onnx(module, (images, codes), dynamic_shapes=({0: batch}, {0: batch}), **names)


def export_graph(network: Network, modality: Modality) -> gs.Graph:
    """Nodes are named "<stage>/<operation>". The exporter's notes, with their local paths, are left behind."""
    folded = fold(network, modality, portable_operations())
    if (count := sum(weight.numel() for weight in folded.parameters())) > _MAX_WEIGHTS:
        raise ReidError(
            f"The network has {count:,} weights, and an ONNX file holds {_MAX_WEIGHTS:,}. Train a smaller one."
        )
    model = trace(folded, torch.zeros((3, *network.config.size, 3), dtype=torch.uint8))
    stage = next(iter(folded.stages))
    for index, node in enumerate(model.graph.node):
        notes = {note.key: note.value for note in node.metadata_props}
        for scope in ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]")):
            if scope.startswith("stages."):
                stage = scope.split(".")[1]
        node.name = f"{stage}/{node.op_type}_{index}"
    graph = gs.import_onnx(model)
    graph.import_domains = [onnx.helper.make_opsetid("", OPSET)]
    for node in graph.nodes:
        if node.op == MARK:
            node.op, node.domain = "Identity", None
            node.name = f"{node.name.partition('/')[0]}/{node.attrs.pop('name')}"
    return graph.cleanup(remove_unused_graph_inputs=True)


def to_model(graph: gs.Graph) -> onnx.ModelProto:
    return gs.export_onnx(graph, ir_version=IR_VERSION)
