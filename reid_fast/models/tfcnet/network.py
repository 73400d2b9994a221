"""The TFCNet network: for each modality, a ResNet and transformers that add to its last map.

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
from reid_fast.models.network import Features, Network, ParameterGroups
from reid_fast.models.operations import FUSED, PLAIN, Operations
from reid_fast.models.pretrained import create_resnet, resnet_blocks, resnet_stages
from reid_fast.models.stripes import StripeProjections, check_stripes, pool_stripes

_STRIDES = (4, 8, 16, 16)  # of each stage's map, in input pixels


class EncoderLayer(nn.Module):
    """Equations 2 to 4, normalised before each sub-layer as in ViT.

    Args:
        width: Of a token.
        heads: Of the attention.
        ffn_ratio: The feed-forward network's hidden width, as a multiple of `width`.
    """

    def __init__(self, width: int, heads: int, ffn_ratio: float) -> None:
        super().__init__()
        hidden = round(width * ffn_ratio)
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)  # equation 2
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.W1 = nn.Linear(width, hidden)
        self.W2 = nn.Linear(hidden, width)
        for parameter in (*self.out.parameters(), *self.W2.parameters()):
            nn.init.zeros_(parameter)  # the layer starts as the identity, so the pretrained features pass

    def forward(self, tokens: Tensor, ops: Operations) -> Tensor:
        """(B, N, width) to the same shape."""
        s = tokens + self.out(ops.attend(self.qkv(self.norm1(tokens)), self.heads))  # equation 3
        return s + self.W2(F.relu(self.W1(self.norm2(s))))  # equation 4


class Encoder(nn.Module):
    """One Transformer_k: a map becomes tokens (equation 1), passes the layers, and is a map again.

    Args:
        channels: Of the map.
        grid: The map's height and width.
        depth: The number of layers.
        heads: Of each layer's attention.
        config: Gives the patch size and the feed-forward width.
    """

    def __init__(self, channels: int, grid: Sequence[int], depth: int, heads: int, config: TFCNetConfig) -> None:
        super().__init__()
        self.patch = config.patch
        width = channels * config.patch**2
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
        x = tokens.transpose(1, 2).unflatten(2, x.shape[2:])  # a view, since the resize kernel takes any strides
        return F.pixel_shuffle(x, self.patch) if self.patch > 1 else x


class Compensation(nn.Module):
    """Hierarchical feature aggregation (HFA, section 3.3) and global feature compensation (GFC, section 3.4).

    Args:
        channels: Of the four stages' maps.
        config: Gives the transformers' sizes.
    """

    def __init__(self, channels: Sequence[int], config: TFCNetConfig) -> None:
        super().__init__()
        grids = [[math.ceil(side / stride) for side in config.size] for stride in _STRIDES]
        check_stripes(config.stripes, grids[3][0])
        self.stripes = config.stripes
        self.skip = config.aggregation == "skip"
        self.hfa = nn.ModuleDict()  # by the stage that each transformer follows, counted from 1
        for stage, depth in enumerate(config.depths):
            if depth and not self.skip:
                # All but the first also get their predecessor's output.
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
            if terms:  # Concat(T, x) of equations 6 and 7
                x_k = ops.resize_concat(terms.pop(), x_k, x_k.shape[1])
            terms.append(encoder(x_k, ops))
        if self.gfc:
            terms.append(self.gfc(x[2], ops))  # equation 8
        return terms

    def forward(self, x: Sequence[Tensor], ops: Operations) -> Tensor:
        """The four stages' maps to the pooled stripes of X = x4 + T3 + T4 (equation 9)."""
        terms = self.terms(x, ops)
        X = ops.resize_add(x[3], *terms) if terms else x[3]
        if self.skip:  # section 4.3's comparison: the earlier stages, at x4's size, joined to it
            for x_k in reversed(x[:3]):
                X = ops.resize_concat(x_k, X, x_k.shape[1])
        return pool_stripes(X, self.stripes)  # section 3.5


class Stream(nn.Module):
    """One modality's own ResNet and transformers.

    Args:
        config: The network's settings.
        pretrained: Load the ResNet's ImageNet weights.
    """

    def __init__(self, config: TFCNetConfig, pretrained: bool) -> None:
        super().__init__()
        self.backbone = create_resnet(config.backbone, 1, pretrained)
        stages: list[dict[str, Any]] = self.backbone.feature_info[1:]
        self.transformers = Compensation([stage["num_chs"] for stage in stages], config)

    def forward(self, images: Tensor, ops: Operations) -> Tensor:
        return self.transformers(resnet_stages(self.backbone, images), ops)


class TFCNet(Network):
    """A stream for each modality, then shared stripe projections. `registry.create_network` describes the arguments."""

    config: TFCNetConfig

    def __init__(
        self, config: TFCNetConfig, modalities: Sequence[Modality], pretrained: bool = False, fused: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.ops = FUSED if fused else PLAIN
        self.dimension = config.stripes * config.stripe_width
        self.streams = nn.ModuleDict({modality: Stream(config, pretrained) for modality in modalities})
        self.channels = self.stream(modalities[0]).transformers.channels
        self.projections = StripeProjections(self.channels, config.stripes, config.stripe_width)

    def stream(self, modality: Modality) -> Stream:
        stream = self.streams[modality]
        assert isinstance(stream, Stream)
        return stream

    def forward(self, images: Tensor, codes: Tensor) -> Features:
        images = (images - self.mean) / self.std
        pooled = images.new_zeros(len(images), self.channels, self.config.stripes)
        for name, stream in self.streams.items():
            rows = (codes == MODALITIES.index(name)).nonzero()[:, 0]
            if len(rows):
                pooled[rows] = stream(images[rows], self.ops)[..., 0].to(pooled.dtype)
        return self._project(pooled)

    def forward_one_modality(self, images: Tensor, codes: Tensor, modality: Modality) -> Features:
        return self._project(self.stream(modality)((images - self.mean) / self.std, self.ops)[..., 0])

    def _project(self, pooled: Tensor) -> Features:
        stripes = self.projections(pooled)
        return Features(F.normalize(stripes, dim=2).flatten(1), None, stripes)

    def parameter_groups(self) -> ParameterGroups:
        streams = [self.stream(modality) for modality in MODALITIES if modality in self.streams]
        return ParameterGroups(
            backbone=[stream.backbone for stream in streams], transformer=[stream.transformers for stream in streams]
        )

    def blocks(self) -> list[nn.Module]:
        streams = [self.stream(modality) for modality in MODALITIES if modality in self.streams]
        residual = [block for stream in streams for block in resnet_blocks(stream.backbone)]
        return residual + [module for module in self.modules() if isinstance(module, EncoderLayer)]

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        stream = self.stream(modality)
        maps = {f"stage {k}": stream.backbone.get_submodule(f"layer{k}") for k in range(1, 5)}
        maps |= {f"HFA {stage}": encoder for stage, encoder in stream.transformers.hfa.items()}
        return maps | ({"GFC": stream.transformers.gfc} if stream.transformers.gfc else {})
