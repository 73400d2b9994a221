"""The edge network with its BatchNorms folded."""

import copy

from torch import Tensor

from reid_fast.core.types import Modality
from reid_fast.formats.bundle import HEAD
from reid_fast.models.edge.network import Edge
from reid_fast.models.folded import Folded, FoldedResNet
from reid_fast.models.operations import Operations
from reid_fast.models.stripes import FoldedStripeHead, pool_stripes


class _Backbone(FoldedResNet):
    def __init__(self, network: Edge) -> None:
        super().__init__(copy.deepcopy(network.backbone).eval(), network)
        self.stripes = network.config.stripes

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        return [pool_stripes(self.resnet.forward_features(self.centre(values[0])), self.stripes)]


def fold_edge(network: Edge, modality: Modality, ops: Operations) -> Folded:
    """`registry.fold` for the edge network."""
    return Folded({"backbone": _Backbone(network), HEAD: FoldedStripeHead(network.projections, ops)})
