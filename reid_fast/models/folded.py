"""HFF rewritten for inference. The ONNX graph is exported from it, and the `cuda` back end runs it.

It computes what `hff.HFF` does in eval mode, with less work: BatchNorm, the input's deviation and the neck
are folded into weights, NCA's W is split, MDA's constant partner is a bias, and the last layer keeps only
the class token.
"""

import copy
from collections.abc import Collection
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reid_fast.data.dataset import INFRARED, VISIBLE
from reid_fast.kernels.mda import decouple
from reid_fast.kernels.nca import nca_split
from reid_fast.models.hff import HFF, MDA, NCA, Fusion


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(*weight.shape[::-1], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)
    return linear


def fold_batch_norms(resnet: nn.Module) -> None:
    """In timm's ResNets, a BatchNorm registered right after a convolution is applied to its output."""
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


class _Backbone(nn.Module):
    """Pixels to tokens. The mean stays a subtraction: as a bias it would be wrong at the padded border."""

    def __init__(self, network: HFF) -> None:
        super().__init__()
        self.resnet, self.projection = network.backbone, network.projection
        fold_batch_norms(self.resnet)
        next(m for m in self.resnet.modules() if isinstance(m, nn.Conv2d)).weight.div_(network.std)
        self.mean = nn.Parameter(network.mean)
        self.cls_token = nn.Parameter(network.cls_token + network.position[:, :1])
        self.position = nn.Parameter(network.position[:, 1:] + self.projection.bias)
        self.projection.register_parameter("bias", None)

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        pixels = self.resnet.forward_features(images.permute(0, 3, 1, 2) - self.mean)
        patches = self.projection(pixels.flatten(2).transpose(1, 2)) + self.position
        return torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)


class _NCA(nn.Module):
    def __init__(self, nca: NCA) -> None:
        super().__init__()
        W, b = nca.W.weight, nca.W.bias
        self.uv = _linear(torch.cat(W.chunk(2, dim=1)), torch.cat([b, torch.zeros_like(b)]))
        self.q = nca.q

    def forward(self, t: Tensor, c: Tensor) -> Tensor:
        u, v = self.uv(t).chunk(2, dim=2)
        return nca_split(u, v, t, c, self.q)


class _MDA(nn.Module):
    """Each modality multiplies its own half of W and Q. The other half meets a constant, and is a bias."""

    def __init__(self, mda: MDA) -> None:
        super().__init__()
        of_infrared, of_visible = torch.cat([mda.W.weight, mda.Q.T]).chunk(2, dim=1)
        bias, mean = F.pad(mda.W.bias, (0, 2)), mda.running_mean
        biases = [bias + of_visible @ mean[VISIBLE], bias + of_infrared @ mean[INFRARED]]
        self.both = _linear(torch.cat([of_infrared, of_visible]), torch.cat(biases))

    def forward(self, c: Tensor, infrared: Tensor) -> Tensor:
        as_infrared, as_visible = self.both(c).chunk(2, dim=1)
        own = torch.where(infrared, as_infrared, as_visible)
        return decouple(c, own[:, :-2], own[:, -2:], infrared)


class _Layer(nn.Module):
    """A ViT layer and its fusion. The last one returns the class token alone, as (B, C)."""

    def __init__(self, block: nn.Module, fusion: Fusion | None, last: bool) -> None:
        super().__init__()
        self.block, self.last, self.has_fusion = block, last, fusion is not None
        if fusion:
            self.reduce_cls, self.reduce_patches = fusion.reduce_cls, fusion.reduce_patches
            self.expand_cls, self.expand_patches = fusion.expand_cls, None if last else fusion.expand_patches
            self.nca = _NCA(fusion.nca) if fusion.nca else None
            self.mda = _MDA(fusion.mda) if fusion.mda else None

    def forward(self, tokens: Tensor, infrared: Tensor) -> Tensor:
        tokens = self.block(tokens)
        if not self.has_fusion:
            return tokens[:, 0] if self.last else tokens
        c, t = self.reduce_cls(tokens[:, 0]), self.reduce_patches(tokens[:, 1:])
        if self.nca:
            c = self.nca(t, c)
        if self.mda:
            c = self.mda(c, infrared)
        if self.expand_patches is None:
            return tokens[:, 0] + self.expand_cls(c)
        return tokens + torch.cat([self.expand_cls(c)[:, None], self.expand_patches(t)], dim=1)


class _Head(nn.Module):
    def __init__(self, network: HFF) -> None:
        super().__init__()
        self.norm, neck = network.norm, network.neck
        if isinstance(neck, nn.BatchNorm1d):
            assert neck.running_var is not None
            scale = (neck.running_var + neck.eps).rsqrt()
            self.norm.weight.mul_(scale)
            self.norm.bias.sub_(neck.running_mean).mul_(scale)

    def forward(self, token: Tensor, infrared: Tensor) -> Tensor:
        return F.normalize(self.norm(token))


class FoldedHFF(nn.Module):
    """Built from a copy of the network. Each stage computes in the type of its own weights."""

    HEAD = "head"

    @torch.no_grad()
    def __init__(self, network: HFF) -> None:
        super().__init__()
        network = copy.deepcopy(network).eval()
        self.stages = nn.ModuleDict({"backbone": _Backbone(network)})
        for index, block in enumerate(network.layers):
            fusion = network.fusions[index] if network.fusions else None
            assert fusion is None or isinstance(fusion, Fusion)
            self.stages[f"layer{index + 1}"] = _Layer(block, fusion, last=index == len(network.layers) - 1)
        self.stages[self.HEAD] = _Head(network)
        self.eval().requires_grad_(False)

    def to_fp16(self, except_stages: Collection[str]) -> "FoldedHFF":
        """The head always stays in fp32: in fp16 a sum of squares overflows, and its floor is zero."""
        for name, stage in self.stages.items():
            if name != self.HEAD and name not in except_stages:
                stage.half()
        return self

    def forward(self, images: Tensor, modality: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 images and (B,) modality codes give (B, C) unit vectors."""
        x, infrared = images, (modality == INFRARED)[:, None]
        for stage in self.stages.values():
            x = stage(x.to(next(stage.parameters()).dtype), infrared)
        return x
