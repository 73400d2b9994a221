"""The networks rewritten for inference. ONNX graphs are exported from these, and the `cuda` back end runs them."""

import copy

import torch

from reid_fast.core.types import Modality
from reid_fast.models.edge import Edge
from reid_fast.models.folded.base import Folded
from reid_fast.models.folded.edge import fold_edge
from reid_fast.models.folded.hff import fold_hff
from reid_fast.models.folded.tfcnet import fold_tfcnet
from reid_fast.models.hff import HFF
from reid_fast.models.network import Network
from reid_fast.models.operations import FUSED, Operations
from reid_fast.models.tfcnet import TFCNet


@torch.no_grad()
def fold(network: Network, modality: Modality, ops: Operations = FUSED) -> Folded:
    """A folded copy that serves `modality`. Only TFCNet's does not serve the other one too."""
    if isinstance(network, TFCNet):
        return fold_tfcnet(network, modality, ops)
    if isinstance(network, Edge):
        return fold_edge(network, ops)
    assert isinstance(network, HFF)
    return fold_hff(copy.deepcopy(network).eval(), ops)
