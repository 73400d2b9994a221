"""One stream of TFCNet with less work: BatchNorms folded, stripes pooled before they are resized and added."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

from reid_fast.data.dataset import Modality
from reid_fast.models.folded.base import HEAD, Folded, FoldedResNet
from reid_fast.models.operations import Operations
from reid_fast.models.pretrained import resnet_stages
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
        x4, *terms = map(compensation.pool, (x[3], *compensation.terms(x, self.ops)))
        return [self.ops.resize_add(x4, *terms) if terms else x4]


class _Head(nn.Module):
    """All the stripes' projections as one batched product."""

    def __init__(self, network: TFCNet) -> None:
        super().__init__()
        linears = [fuse_linear_bn_eval(*copy.deepcopy(pair).eval().children()) for pair in network.projections]  # type: ignore[arg-type, type-var]
        self.weight = nn.Parameter(torch.stack([linear.get_parameter("weight").T for linear in linears]))
        self.bias = nn.Parameter(torch.stack([linear.get_parameter("bias")[None] for linear in linears]))

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        stripes = values[0][..., 0].permute(2, 0, 1) @ self.weight + self.bias  # (stripes, B, width)
        return [F.normalize(stripes, dim=2).transpose(0, 1).flatten(1) / math.sqrt(len(self.weight))]


def fold_tfcnet(network: TFCNet, modality: Modality, ops: Operations) -> Folded:
    stream = copy.deepcopy(network.stream(modality)).eval()
    backbone, transformers = _Backbone(stream.backbone, network), _Transformers(stream.transformers, ops)
    return Folded({"backbone": backbone, "transformers": transformers, HEAD: _Head(network)})
