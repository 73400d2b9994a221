"""HFF in eval mode with less work: BatchNorms and the neck folded into weights, NCA's W split, MDA's constant
partner turned into a bias, and only the class token kept from the last layer."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.core.types import INFRARED, VISIBLE, Modality
from reid_fast.formats.bundle import HEAD
from reid_fast.models.folded import Folded, FoldedResNet
from reid_fast.models.hff.network import HFF, MDA, NCA, Fusion
from reid_fast.models.operations import Operations


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight = nn.Parameter(weight.contiguous())
    linear.bias = nn.Parameter(bias)
    return linear


class _Backbone(FoldedResNet):
    """Images to tokens."""

    def __init__(self, network: HFF) -> None:
        super().__init__(network.backbone, network)
        self.projection = network.projection
        self.cls_token = nn.Parameter(network.cls_token + network.position[:, :1])
        self.position = nn.Parameter(network.position[:, 1:] + self.projection.bias)
        self.projection.register_parameter("bias", None)

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        pixels = self.resnet.forward_features(self.centre(values[0]))
        patches = self.projection(pixels.flatten(2).transpose(1, 2)) + self.position
        return [torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)]


class _NCA(nn.Module):
    """Equation 4's W [t_i ; t_j] + b as u_i + v_j, where one product gives u and v for all tokens."""

    def __init__(self, nca: NCA, ops: Operations) -> None:
        super().__init__()
        W, b = nca.W.weight, nca.W.bias
        self.uv = _linear(torch.cat(W.chunk(2, dim=1)), torch.cat([b, torch.zeros_like(b)]))
        self.q = nca.q
        self.ops = ops

    def forward(self, t: Tensor, c: Tensor) -> Tensor:
        u, v = self.uv(t).chunk(2, dim=2)
        return self.ops.nca(u, v, t, c, self.q)


class _MDA(nn.Module):
    """Each modality multiplies its own half of W and Q. The other half multiplies a constant, so it is a bias."""

    def __init__(self, mda: MDA, ops: Operations) -> None:
        super().__init__()
        of_infrared, of_visible = torch.cat([mda.W.weight, mda.Q.T]).chunk(2, dim=1)
        bias = F.pad(mda.W.bias, (0, 2))  # Q's two outputs have none
        mean = mda.running_mean
        biases = [bias + of_visible @ mean[VISIBLE], bias + of_infrared @ mean[INFRARED]]
        self.both = _linear(torch.cat([of_infrared, of_visible]), torch.cat(biases))
        self.ops = ops

    def forward(self, c: Tensor, infrared: Tensor) -> Tensor:
        as_infrared, as_visible = self.both(c).chunk(2, dim=1)
        own = torch.where(infrared, as_infrared, as_visible)
        return self.ops.mda(c, own[:, :-2], own[:, -2:], infrared)


class _Attention(nn.Module):
    """timm's attention, computed by `ops` so that export can choose its ONNX form."""

    def __init__(self, attention: Any, ops: Operations) -> None:
        super().__init__()
        self.qkv = attention.qkv
        self.proj = attention.proj
        self.heads = attention.num_heads
        self.ops = ops

    def forward(self, tokens: Tensor, **unused: object) -> Tensor:
        return self.proj(self.ops.attend(self.qkv(tokens), self.heads))


class _Layer(nn.Module):
    """A ViT layer and its fusion. The last one gives the class token alone, as (B, C)."""

    def __init__(self, block: nn.Module, fusion: Fusion | None, last: bool, ops: Operations) -> None:
        super().__init__()
        block.attn = _Attention(block.attn, ops)
        self.block = block
        self.last = last
        self.has_fusion = fusion is not None
        if fusion:
            self.reduce_cls = fusion.reduce_cls
            self.reduce_patches = fusion.reduce_patches
            self.expand_cls = fusion.expand_cls
            self.expand_patches = None if last else fusion.expand_patches
            self.nca = _NCA(fusion.nca, ops) if fusion.nca else None
            self.mda = _MDA(fusion.mda, ops) if fusion.mda else None

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        tokens = self.block(values[0])
        if not self.has_fusion:
            return [tokens[:, 0] if self.last else tokens]
        c = self.reduce_cls(tokens[:, 0])
        t = self.reduce_patches(tokens[:, 1:])
        if self.nca:
            c = self.nca(t, c)
        if self.mda:
            c = self.mda(c, infrared)
        if self.expand_patches is None:
            return [tokens[:, 0] + self.expand_cls(c)]
        return [tokens + torch.cat([self.expand_cls(c)[:, None], self.expand_patches(t)], dim=1)]


class _Head(nn.Module):
    """The last LayerNorm, with the neck folded into its weight and bias."""

    def __init__(self, network: HFF) -> None:
        super().__init__()
        self.norm = network.norm
        neck = network.neck
        if isinstance(neck, nn.BatchNorm1d):
            scale = (neck.get_buffer("running_var") + neck.eps).rsqrt()
            self.norm.get_parameter("weight").mul_(scale)
            self.norm.get_parameter("bias").sub_(neck.get_buffer("running_mean")).mul_(scale)

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        return [F.normalize(self.norm(values[0]))]


def fold_hff(network: HFF, modality: Modality, ops: Operations) -> Folded:
    """`registry.fold` for HFF."""
    network = copy.deepcopy(network).eval()  # the stages take over its modules, and change them
    stages: dict[str, nn.Module] = {"backbone": _Backbone(network)}
    for index, block in enumerate(network.layers):
        fusion = network.fusions[index] if network.fusions else None
        assert fusion is None or isinstance(fusion, Fusion)
        stages[f"layer{index + 1}"] = _Layer(block, fusion, index == len(network.layers) - 1, ops)
    return Folded(stages | {HEAD: _Head(network)})
