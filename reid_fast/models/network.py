"""What training, export and the pictures need from every network."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from reid_fast.core.types import Modality
from reid_fast.formats.networks import ModelConfig
from reid_fast.models.pretrained import MEAN, STD


class Features(NamedTuple):
    """A network's output for B images."""

    descriptor: Tensor  # (B, dimension); scaled to unit length, it is the embedding
    pixels: Tensor | None  # the backbone's last map as (B, N, C), for a network that is trained with PCL
    parts: Tensor  # (B, parts, width), each classified on its own: the stripes, or HFF's one class token


class ParameterGroups(NamedTuple):
    """The modules that have a learning rate of their own. All others take `optimizer.rest_scale`."""

    backbone: Sequence[nn.Module]  # optimizer.backbone_scale
    transformer: Sequence[nn.Module] = ()  # optimizer.transformer_scale
    stem: Sequence[nn.Module] = ()  # the backbone's first layers, which take optimizer.stem_scale too


class Network(nn.Module):
    """The base of every network. A subclass is made from the same four arguments as `registry.create_network`."""

    config: ModelConfig
    dimension: int  # of the descriptor
    mean: Tensor
    std: Tensor
    has_few_tokens: ClassVar[bool] = False  # attention is over a few dozen, so its matrix is cheap to store

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(MEAN).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(STD).view(3, 1, 1))

    def forward(self, images: Tensor, codes: Tensor) -> Features:
        """Describe a batch, which may mix the modalities.

        Args:
            images: (B, 3, H, W), with values from 0 to 255.
            codes: (B,), each image's modality code.
        """
        raise NotImplementedError

    def forward_one_modality(self, images: Tensor, codes: Tensor, modality: Modality) -> Features:
        """`forward` without any branch on a tensor's values, so that a tracer or a compiler can follow it.

        Args:
            images: As for `forward`.
            codes: As for `forward`.
            modality: The modality of all the images.
        """
        return self(images, codes)

    def parameter_groups(self) -> ParameterGroups:
        """Which modules are the backbone, and which the transformer."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The modules whose activations training may drop and compute again, when memory is short."""
        raise NotImplementedError

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        """The modules whose outputs are (B, C, H, W) maps worth drawing, in order, by title.

        Args:
            modality: That of the image which will be drawn.
        """
        raise NotImplementedError
