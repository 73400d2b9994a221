"""The head that TFCNet and the edge network share: horizontal stripes, each projected on its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.core.errors import ReidError


def check_stripes(stripes: int, rows: int) -> None:
    if rows % stripes:
        raise ReidError(
            f"{stripes} stripes do not divide the last map's {rows} rows. Change model.stripes or model.height."
        )


def pool_stripes(x: Tensor, stripes: int) -> Tensor:
    """A map to its stripes' averages, (B, C, stripes, 1)."""
    return F.avg_pool2d(x, (x.shape[2] // stripes, x.shape[3]))


class StripeProjections(nn.ModuleList):
    def __init__(self, channels: int, stripes: int, width: int) -> None:
        super().__init__(nn.Sequential(nn.Linear(channels, width), nn.BatchNorm1d(width)) for _ in range(stripes))

    def forward(self, pooled: Tensor) -> Tensor:
        """(B, C, stripes) to (B, stripes, width)."""
        return torch.stack([project(pooled[..., k]) for k, project in enumerate(self)], dim=1)
