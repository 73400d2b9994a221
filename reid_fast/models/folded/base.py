"""What the folded networks share: named stages with their own precision, a folded ResNet, and the stripes' head."""

import copy
from collections.abc import Collection
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from reid_fast.core.types import INFRARED
from reid_fast.models.network import Network
from reid_fast.models.operations import Operations
from reid_fast.models.pretrained import ResNet
from reid_fast.models.stripes import StripeProjections

HEAD = "head"


class Folded(nn.Module):
    """Stages in a row. Each takes a list of tensors and which images are infrared, and gives a list."""

    def __init__(self, stages: dict[str, nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleDict(stages)
        self.eval().requires_grad_(False)

    def to_fp16(self, except_stages: Collection[str]) -> "Folded":
        """The head always stays in fp32: in fp16 a sum of squares overflows, and its floor is zero."""
        for name, stage in self.stages.items():
            if name != HEAD and name not in except_stages:
                stage.half()
        return self

    def forward(self, images: Tensor, modality: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 images and (B,) modality codes give (B, dimension) unit vectors."""
        values, infrared = [images], (modality == INFRARED)[:, None]
        for stage in self.stages.values():
            if (weight := next(stage.parameters(), None)) is not None:
                values = [value.to(weight.dtype) for value in values]
            values = stage(values, infrared)
        return values[0]


class FoldedResNet(nn.Module):
    """Takes over a ResNet, with its BatchNorms and the input's deviation folded into its convolutions.

    The input's mean stays a subtraction: as a bias it would be wrong at the padded border.
    """

    def __init__(self, resnet: ResNet, network: Network) -> None:
        super().__init__()
        for parent in list(resnet.modules()):
            # In timm's ResNets, a BatchNorm registered right after a convolution is applied to its output.
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, nn.Identity())
        next(m for m in resnet.modules() if isinstance(m, nn.Conv2d)).weight.div_(network.std)
        self.resnet, self.mean = resnet, nn.Parameter(network.mean.clone())

    def centre(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2) - self.mean


class StripeHead(nn.Module):
    """All the stripes' projections as one batched product."""

    def __init__(self, projections: StripeProjections, ops: Operations) -> None:
        super().__init__()
        linears = [fuse_linear_bn_eval(*copy.deepcopy(pair).eval().children()) for pair in projections]  # type: ignore[arg-type, type-var]
        self.weight = nn.Parameter(torch.stack([linear.get_parameter("weight").T for linear in linears]))
        self.bias = nn.Parameter(torch.stack([linear.get_parameter("bias")[None] for linear in linears]))
        self.ops = ops

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        stripes = values[0][..., 0].permute(2, 0, 1) @ self.weight + self.bias  # (stripes, B, width)
        return [self.ops.unit_stripes(stripes.transpose(0, 1))]
