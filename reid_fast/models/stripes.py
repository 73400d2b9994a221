"""The head that TFCNet and the edge network share: horizontal stripes, each projected on its own."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

from reid_fast.core.errors import ReidError
from reid_fast.models.operations import Operations


def check_stripes(stripes: int, rows: int) -> None:
    """Refuse a number of `stripes` that would not be equally high in a map of `rows` rows."""
    if rows % stripes:
        raise ReidError(
            f"{stripes} stripes do not divide the last map's {rows} rows. Change model.stripes or model.height."
        )


def pool_stripes(x: Tensor, stripes: int) -> Tensor:
    """A (B, C, H, W) map to its stripes' averages, (B, C, stripes, 1)."""
    return F.avg_pool2d(x, (x.shape[2] // stripes, x.shape[3]))


class StripeProjections(nn.ModuleList):
    """A linear layer and a BatchNorm for each stripe.

    Args:
        channels: Of the pooled map.
        stripes: How many there are.
        width: Of each projected stripe.
    """

    def __init__(self, channels: int, stripes: int, width: int) -> None:
        super().__init__(nn.Sequential(nn.Linear(channels, width), nn.BatchNorm1d(width)) for _ in range(stripes))

    def forward(self, pooled: Tensor) -> Tensor:
        """(B, C, stripes) to (B, stripes, width)."""
        return torch.stack([project(pooled[..., k]) for k, project in enumerate(self)], dim=1)


class FoldedStripeHead(nn.Module):
    """All the stripes' projections as one batched product, and then the embedding.

    Args:
        projections: The trained ones, which are left unchanged.
        ops: Gives the operation that normalises the stripes.
    """

    def __init__(self, projections: StripeProjections, ops: Operations) -> None:
        super().__init__()
        linears = [fuse_linear_bn_eval(*copy.deepcopy(pair).eval().children()) for pair in projections]  # type: ignore[arg-type, type-var]
        self.weight = nn.Parameter(torch.stack([linear.get_parameter("weight").T for linear in linears]))
        self.bias = nn.Parameter(torch.stack([linear.get_parameter("bias")[None] for linear in linears]))
        self.ops = ops

    def forward(self, values: list[Tensor], infrared: Tensor) -> list[Tensor]:
        stripes = values[0][..., 0].permute(2, 0, 1) @ self.weight + self.bias  # (stripes, B, width)
        return [self.ops.unit_stripes(stripes.transpose(0, 1))]
