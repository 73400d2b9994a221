"""One stream of TFCNet with less work: BatchNorms folded, stripes pooled before they are resized and added."""

import copy

from torch import Tensor, nn

from reid_fast.core.types import Modality
from reid_fast.models.folded.base import HEAD, Folded, FoldedResNet, StripeHead
from reid_fast.models.operations import Operations
from reid_fast.models.pretrained import resnet_stages
from reid_fast.models.stripes import pool_stripes
from reid_fast.models.tfcnet import Compensation, TFCNet


class _Backbone(FoldedResNet):
    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        return resnet_stages(self.resnet, self.centre(values[0]))


class _Transformers(nn.Module):
    def __init__(self, compensation: Compensation, ops: Operations) -> None:
        super().__init__()
        self.compensation, self.ops = compensation, ops

    def forward(self, x: list[Tensor], infrared: Tensor) -> list[Tensor]:
        compensation = self.compensation
        if compensation.skip or list(compensation.hfa)[-1:] in (["1"], ["2"]):
            return [compensation(x, self.ops)]  # S changes height and width here, so it has to come first
        x4, *terms = (pool_stripes(term, compensation.stripes) for term in (x[3], *compensation.terms(x, self.ops)))
        return [self.ops.resize_add(x4, *terms) if terms else x4]


def fold_tfcnet(network: TFCNet, modality: Modality, ops: Operations) -> Folded:
    stream = copy.deepcopy(network.stream(modality)).eval()
    backbone, transformers = _Backbone(stream.backbone, network), _Transformers(stream.transformers, ops)
    return Folded({"backbone": backbone, "transformers": transformers, HEAD: StripeHead(network.projections, ops)})
