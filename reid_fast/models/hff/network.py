"""The HFF network: a ResNet whose pixels are the tokens of a ViT, with NCA and MDA after each layer.

Shapes use B for images, N for pixels of the backbone's map (32), C for token width (768) and D for node width (256).
"""

import math
from collections.abc import Sequence

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from reid_fast.core.types import INFRARED, MODALITIES, VISIBLE, Modality
from reid_fast.formats.networks import HFFConfig
from reid_fast.kernels.mda import mda, mda_reference
from reid_fast.kernels.nca import nca, nca_reference
from reid_fast.models.network import Features, Network, ParameterGroups
from reid_fast.models.pretrained import create_resnet, create_vit, resnet_blocks

_MOMENTUM = 0.1  # of MDA's running means, as in BatchNorm
_POOLING_GAIN = 4


class NCA(nn.Module):
    """Node-level coupling attention, section 3.2: gathers the patch tokens into the class token.

    Args:
        width: D.
        fused: Use the kernel, which never stores the (N, N, D) couplings of equation 4.
    """

    def __init__(self, width: int, fused: bool) -> None:
        super().__init__()
        self.W = nn.Linear(2 * width, width)
        self.q = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.operation = nca if fused else nca_reference

    def forward(self, t: Tensor, c: Tensor) -> Tensor:
        """Patch tokens t (B, N, D) and class token c (B, D) give c' (B, D)."""
        return self.operation(t, c, self.W.weight, self.W.bias, self.q)


class MDA(nn.Module):
    """Modality-level decoupling attention, section 3.3.

    The paper reads a class token of each modality, but a query is one image. Its partner is therefore the
    other modality's mean class token: over the batch in training and a running mean at inference, as in
    BatchNorm. A modality that training never saw keeps a mean of zero.

    Args:
        width: D.
        pair_by_identity: In training, take the paired image of the same identity as the partner, as the paper does.
        fused: Use the kernel.
    """

    running_mean: Tensor

    def __init__(self, width: int, pair_by_identity: bool, fused: bool) -> None:
        super().__init__()
        self.W = nn.Linear(2 * width, width)
        self.Q = nn.Parameter(torch.randn(2 * width, 2) / math.sqrt(2 * width))
        self.register_buffer("running_mean", torch.zeros(2, width))
        self.pair_by_identity = pair_by_identity
        self.operation = mda if fused else mda_reference

    def forward(self, c: Tensor, codes: Tensor) -> Tensor:
        """c' (B, D) and modality codes (B,) give c'' (B, D)."""
        partner = self._training_partner(c, codes) if self.training else self.running_mean[1 - codes.long()]
        return self.operation(c, partner.to(c.dtype), codes, self.W.weight, self.W.bias, self.Q)

    def _training_partner(self, c: Tensor, codes: Tensor) -> Tensor:
        member = torch.stack([codes == VISIBLE, codes == INFRARED])[..., None]  # (2, B, 1)
        count = member.sum(1)
        batch_mean = (member * c.float()).sum(1) / count.clamp(min=1)
        mean = torch.where(count > 0, batch_mean, self.running_mean.clone())
        self.running_mean.lerp_(mean.detach(), _MOMENTUM)
        partner = torch.where(member[VISIBLE], mean[INFRARED], mean[VISIBLE])
        if self.pair_by_identity:  # a training batch pairs image i with image i + B/2
            half = len(c) // 2
            crosses_modalities = codes.roll(half) != codes
            partner = torch.where(crosses_modalities[:, None], c.roll(half, 0), partner)
        return partner


class Fusion(nn.Module):
    """What follows each ViT layer: reduce the tokens to D, apply NCA and MDA, project back and add.

    Args:
        config: Gives D, and which of NCA and MDA there are.
        token_width: C.
        fused: Use their kernels.
    """

    def __init__(self, config: HFFConfig, token_width: int, fused: bool) -> None:
        super().__init__()
        width = config.node_width
        self.reduce_patches = nn.Linear(token_width, width)
        self.reduce_cls = nn.Linear(token_width, width)
        self.nca = NCA(width, fused) if config.nca else None
        self.mda = MDA(width, config.partner == "identity", fused) if config.mda else None
        self.expand_patches = nn.Linear(width, token_width)
        self.expand_cls = nn.Linear(width, token_width)
        for parameter in (*self.expand_patches.parameters(), *self.expand_cls.parameters()):
            nn.init.zeros_(parameter)  # the pretrained ViT starts intact

    def forward(self, tokens: Tensor, codes: Tensor) -> Tensor:
        """(B, 1 + N, C) to the same shape."""
        c = self.reduce_cls(tokens[:, 0])
        t = self.reduce_patches(tokens[:, 1:])
        if self.nca:
            c = self.nca(t, c)
        if self.mda:
            c = self.mda(c, codes)
        return tokens + torch.cat([self.expand_cls(c)[:, None], self.expand_patches(t)], dim=1)


class HFF(Network):
    """One set of weights for both modalities. `registry.create_network` describes the arguments."""

    config: HFFConfig
    has_few_tokens = True

    def __init__(
        self,
        config: HFFConfig,
        modalities: Sequence[Modality] = MODALITIES,
        pretrained: bool = False,
        fused: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self.backbone = create_resnet(config.backbone, config.last_stride, pretrained)
        vit = create_vit(config.transformer, config.depth, pretrained)
        self.dimension = vit.embed_dim
        grid = [math.ceil(side / (16 * config.last_stride)) for side in config.size]
        self.projection = nn.Linear(self.backbone.num_features, self.dimension)
        self.cls_token = vit.get_parameter("cls_token")
        self.position = nn.Parameter(resample_abs_pos_embed(vit.get_parameter("pos_embed").detach(), grid))
        self.layers = nn.ModuleList(vit.blocks[: config.depth])
        has_fusion = config.nca or config.mda
        self.fusions = nn.ModuleList(Fusion(config, self.dimension, fused) for _ in self.layers if has_fusion)
        self.norm = vit.norm
        self.neck = nn.BatchNorm1d(self.dimension, affine=False) if config.neck else nn.Identity()
        if config.start == "pool":
            self._start_as_pooling()

    @torch.no_grad()
    def _start_as_pooling(self) -> None:
        """Make the class token start as the backbone's average pixel, which is a useful descriptor before training.

        With q = 0, NCA averages the patches. Each of the first C / D fusions carries one slice of an
        orthogonal basis, and the gain lets the sum outweigh what the ViT layers add.
        """
        nn.init.orthogonal_(self.projection.weight, _POOLING_GAIN)
        nn.init.zeros_(self.projection.bias)
        basis = nn.init.orthogonal_(torch.empty(self.dimension, self.dimension))
        for fusion, rows in zip(self.fusions, basis.split(self.config.node_width), strict=False):
            assert isinstance(fusion, Fusion)
            if fusion.nca:
                fusion.reduce_patches.weight[: len(rows)] = rows
                fusion.expand_cls.weight[:, : len(rows)] = _POOLING_GAIN * rows.T
                nn.init.zeros_(fusion.reduce_cls.weight)
                nn.init.zeros_(fusion.nca.q)

    def forward(self, images: Tensor, codes: Tensor) -> Features:
        pixels = self.backbone.forward_features((images - self.mean) / self.std).flatten(2).transpose(1, 2)
        patches = self.projection(pixels)
        tokens = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1) + self.position
        for index, layer in enumerate(self.layers):
            tokens = layer(tokens)
            if self.fusions:
                tokens = self.fusions[index](tokens, codes)
        descriptor = self.neck(self.norm(tokens)[:, 0])
        return Features(descriptor, pixels, descriptor[:, None])

    def parameter_groups(self) -> ParameterGroups:
        return ParameterGroups(backbone=[self.backbone], transformer=[self.layers])

    def blocks(self) -> list[nn.Module]:
        return [*resnet_blocks(self.backbone), *self.layers, *self.fusions]

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        return {f"stage {k}": self.backbone.get_submodule(f"layer{k}") for k in range(1, 5)}
