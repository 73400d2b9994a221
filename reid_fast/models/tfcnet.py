"""TFCNet ("Transformer-Based Feature Compensation Network for Aerial Photography Person and Ground Object
Recognition"). docs/tfcnet.md separates what the paper states from our reading.

Maps are (B, C, H, W). At 288x144 the stages give x1 256x72x36, x2 512x36x18, x3 1024x18x9 and x4 2048x18x9.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Modality
from reid_fast.formats.networks import TFCNetConfig
from reid_fast.models.network import Features, Network
from reid_fast.models.operations import FUSED, PLAIN, Operations
from reid_fast.models.pretrained import create_resnet, resnet_stages
from reid_fast.models.stripes import StripeProjections, check_stripes, pool_stripes

_STRIDES = (4, 8, 16, 16)


class EncoderLayer(nn.Module):
    """Equations 2 to 4, normalised before each sub-layer as in ViT."""

    def __init__(self, width: int, heads: int, ffn_ratio: float) -> None:
        super().__init__()
        self.heads, hidden = heads, round(width * ffn_ratio)
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.W1, self.W2 = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        for parameter in (*self.out.parameters(), *self.W2.parameters()):
            nn.init.zeros_(parameter)  # the layer starts as the identity, so the pretrained features pass

    def forward(self, tokens: Tensor, ops: Operations) -> Tensor:
        """(B, N, width) to the same shape."""
        s = tokens + self.out(ops.attend(self.qkv(self.norm1(tokens)), self.heads))
        return s + self.W2(F.relu(self.W1(self.norm2(s))))


class Encoder(nn.Module):
    """One Transformer_k: a map becomes tokens (equation 1), passes the layers, and is a map again."""

    def __init__(self, channels: int, grid: Sequence[int], depth: int, heads: int, config: TFCNetConfig) -> None:
        super().__init__()
        self.patch, width = config.patch, channels * config.patch**2
        if width % heads:
            raise ReidError(f"{heads} heads do not divide a token width of {width}. Change the heads setting.")
        if any(side % self.patch for side in grid):
            raise ReidError(f"model.patch does not divide a {grid[0]}x{grid[1]} map. Change it or the input size.")
        self.position = nn.Parameter(0.02 * torch.randn(1, math.prod(grid) // self.patch**2, width))
        self.layers = nn.ModuleList(EncoderLayer(width, heads, config.ffn_ratio) for _ in range(depth))

    def forward(self, x: Tensor, ops: Operations) -> Tensor:
        x = F.pixel_unshuffle(x, self.patch) if self.patch > 1 else x
        tokens = x.flatten(2).transpose(1, 2) + self.position
        for layer in self.layers:
            tokens = layer(tokens, ops)
        x = tokens.transpose(1, 2).unflatten(2, x.shape[2:])  # a view: the resize reads it as it lies
        return F.pixel_shuffle(x, self.patch) if self.patch > 1 else x


class Compensation(nn.Module):
    """What is added to the backbone: HFA (section 3.3) and GFC (section 3.4)."""

    def __init__(self, channels: Sequence[int], config: TFCNetConfig) -> None:
        super().__init__()
        grids = [[math.ceil(side / stride) for side in config.size] for stride in _STRIDES]
        check_stripes(config.stripes, grids[3][0])
        self.stripes, self.skip = config.stripes, config.aggregation == "skip"
        self.hfa = nn.ModuleDict()
        for stage, depth in enumerate(config.depths):
            if depth and not self.skip:
                width = channels[stage] * (2 if self.hfa else 1)
                self.hfa[str(stage + 1)] = Encoder(width, grids[stage], depth, config.heads, config)
        self.gfc = (
            Encoder(channels[2], grids[2], config.gfc_depth, config.gfc_heads, config) if config.gfc_depth else None
        )
        self.channels = sum(channels) if self.skip else channels[3]

    def terms(self, x: Sequence[Tensor], ops: Operations) -> list[Tensor]:
        """T3 and T4 of equations 5 to 8, before their last S."""
        terms: list[Tensor] = []
        for stage, encoder in self.hfa.items():
            x_k = x[int(stage) - 1]
            terms = [encoder(ops.resize_concat(terms[0], x_k, x_k.shape[1]) if terms else x_k, ops)]
        return [*terms, self.gfc(x[2], ops)] if self.gfc else terms

    def forward(self, x: Sequence[Tensor], ops: Operations) -> Tensor:
        """The four stages' maps to the pooled stripes of X = x4 + T3 + T4 (equation 9)."""
        X = ops.resize_add(x[3], *terms) if (terms := self.terms(x, ops)) else x[3]
        if self.skip:  # section 4.3's comparison: the earlier stages, at x4's size, joined to it
            for x_k in reversed(x[:3]):
                X = ops.resize_concat(x_k, X, x_k.shape[1])
        return pool_stripes(X, self.stripes)  # section 3.5


class Stream(nn.Module):
    """One modality's own ResNet and transformers."""

    def __init__(self, config: TFCNetConfig, pretrained: bool) -> None:
        super().__init__()
        self.backbone = create_resnet(config.backbone, 1, pretrained)
        stages: list[dict[str, Any]] = self.backbone.feature_info[1:]
        self.transformers = Compensation([stage["num_chs"] for stage in stages], config)

    def forward(self, images: Tensor, ops: Operations) -> Tensor:
        return self.transformers(resnet_stages(self.backbone, images), ops)


class TFCNet(Network):
    """A stream for each of `modalities`, then stripe projections that they share."""

    config: TFCNetConfig

    def __init__(
        self, config: TFCNetConfig, modalities: Sequence[Modality], pretrained: bool = False, fused: bool = False
    ) -> None:
        super().__init__()
        self.config, self.ops = config, FUSED if fused else PLAIN
        self.dimension = config.stripes * config.stripe_width
        self.streams = nn.ModuleDict({modality: Stream(config, pretrained) for modality in modalities})
        self.channels = self.stream(modalities[0]).transformers.channels
        self.projections = StripeProjections(self.channels, config.stripes, config.stripe_width)

    def stream(self, modality: Modality) -> Stream:
        stream = self.streams[modality]
        assert isinstance(stream, Stream)
        return stream

    def forward(self, images: Tensor, modality: Tensor) -> Features:
        images = (images - self.mean) / self.std
        pooled = images.new_zeros(len(images), self.channels, self.config.stripes)
        for name, stream in self.streams.items():
            rows = (modality == MODALITIES.index(name)).nonzero()[:, 0]
            if len(rows):
                pooled[rows] = stream(images[rows], self.ops)[..., 0].to(pooled.dtype)
        stripes = self.projections(pooled)
        return Features(F.normalize(stripes, dim=2).flatten(1), None, stripes)

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        stream = self.stream(modality)
        maps = {f"stage {k}": stream.backbone.get_submodule(f"layer{k}") for k in range(1, 5)}
        maps |= {f"HFA {stage}": encoder for stage, encoder in stream.transformers.hfa.items()}
        return maps | ({"GFC": stream.transformers.gfc} if stream.transformers.gfc else {})
