"""One stream of TFCNet with less work: BatchNorms folded, stripes pooled before they are resized and added."""

import copy

from torch import Tensor, nn

from reid_fast.core.types import Modality
from reid_fast.formats.bundle import HEAD
from reid_fast.models.folded import Folded, FoldedResNet
from reid_fast.models.operations import Operations
from reid_fast.models.pretrained import resnet_stages
from reid_fast.models.stripes import FoldedStripeHead, pool_stripes
from reid_fast.models.tfcnet.network import Compensation, TFCNet


class _Backbone(FoldedResNet):
    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        return resnet_stages(self.resnet, self.centre(values[0]))


class _Transformers(nn.Module):
    def __init__(self, compensation: Compensation, ops: Operations) -> None:
        super().__init__()
        self.compensation = compensation
        self.ops = ops
        # Pooling commutes with S only where S changes the channels alone. Stages 1 and 2 have larger maps than x4.
        last_hfa_stage = max(map(int, compensation.hfa), default=None)
        self.resizes_maps = compensation.skip or last_hfa_stage in (1, 2)

    def forward(self, x: list[Tensor], infrared: Tensor) -> list[Tensor]:
        compensation = self.compensation
        if self.resizes_maps:
            return [compensation(x, self.ops)]
        maps = [x[3], *compensation.terms(x, self.ops)]
        x4, *terms = (pool_stripes(term, compensation.stripes) for term in maps)
        return [self.ops.resize_add(x4, *terms) if terms else x4]


def fold_tfcnet(network: TFCNet, modality: Modality, ops: Operations) -> Folded:
    """`registry.fold` for TFCNet."""
    stream = copy.deepcopy(network.stream(modality)).eval()
    backbone = _Backbone(stream.backbone, network)
    transformers = _Transformers(stream.transformers, ops)
    return Folded(
        {"backbone": backbone, "transformers": transformers, HEAD: FoldedStripeHead(network.projections, ops)}
    )
