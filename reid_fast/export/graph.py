"""The folded network as an fp32 ONNX graph with a dynamic batch."""

import ast
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from reid_fast.data.preprocess import Size
from reid_fast.models.folded import FoldedHFF
from reid_fast.runtime.bundle import EMBEDDINGS, IMAGES, MODALITY

# The newest that TensorRT 10.3 and ONNX Runtime 1.20 both read.
OPSET, IR_VERSION = 18, 10


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def trace(module: nn.Module, images: Tensor) -> onnx.ModelProto:
    """torch's own export of a module that takes images and modality codes."""
    batch = torch.export.Dim("batch")
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            module,
            (images, torch.zeros(len(images), dtype=torch.int32)),
            input_names=[IMAGES, MODALITY],
            output_names=[EMBEDDINGS],
            dynamic_shapes=({0: batch}, {0: batch}),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def export_graph(network: FoldedHFF, size: Size) -> gs.Graph:
    """Nodes are named "<stage>/<operation>". The exporter's notes, with their local paths, are left behind."""
    model = trace(network, torch.zeros((3, *size, 3), dtype=torch.uint8))
    stage = next(iter(network.stages))
    for index, node in enumerate(model.graph.node):
        notes = {note.key: note.value for note in node.metadata_props}
        for scope in ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]")):
            if scope.startswith("stages."):
                stage = scope.split(".")[1]
        node.name = f"{stage}/{node.op_type}_{index}"
    return gs.import_onnx(model).cleanup().toposort()


def to_model(graph: gs.Graph) -> onnx.ModelProto:
    return gs.export_onnx(graph, ir_version=IR_VERSION)
