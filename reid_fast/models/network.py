"""What training, export and the pictures need from any network."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from reid_fast.core.types import Modality
from reid_fast.formats.networks import ModelConfig
from reid_fast.models.pretrained import MEAN, STD


class Features(NamedTuple):
    descriptor: Tensor  # (B, dimension), for retrieval
    pixels: Tensor | None  # the backbone's last map as (B, N, C), which PCL aligns; TFCNet has none
    parts: Tensor  # (B, parts, width), each classified on its own: the stripes, or HFF's one class token


class Network(nn.Module):
    """`forward` takes images (B, 3, H, W) with values from 0 to 255 and modality codes (B,), and gives `Features`."""

    config: ModelConfig
    dimension: int
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(MEAN).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(STD).view(3, 1, 1))

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        """The modules whose outputs are (B, C, H, W) maps worth drawing, in order, by title."""
        raise NotImplementedError
