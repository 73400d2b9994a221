"""The thermal person detector's network and loss: a centre-point detector (Zhou et al., 2019) of plain convolutions.

Every activation follows a ReLU and there are no residual sums, so each convolution is one int8 kernel on any back end.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reid_fast.formats.thermal import POINT_SPACING, SIZE_UNIT, VALUES

_FIRST_LOGIT = -4.0  # few points are people
_BOX_WEIGHT = 2.0


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    padding = (kernel - stride + 1) // 2
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=0.03), nn.ReLU(inplace=True))


class ThermalNetwork(nn.Module):
    """From (N, 1, H, W) grey levels to (N, 20, H / 8, W / 8) maps, as `formats/thermal.py` describes them.

    Each stage is named after its stride. The head predicts 2 x 2 points for each cell, which separates neighbours as
    a map of stride 4 would, at a quarter of the cost.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down8 = nn.Sequential(_layer(1, 32, kernel=8, stride=4), _layer(32, 48, stride=2), _layer(48, 48))
        self.down16 = nn.Sequential(_layer(48, 64, stride=2), _layer(64, 64), _layer(64, 64))
        self.down32 = nn.Sequential(_layer(64, 96, stride=2), _layer(96, 96), _layer(96, 96), _layer(96, 64, kernel=1))
        self.up16 = nn.Sequential(_layer(64, 64), _layer(64, 48, kernel=1))
        self.up8 = _layer(48, 48)
        self.head = nn.Conv2d(48, 4 * len(VALUES), 1)
        nn.init.normal_(self.head.weight, std=0.01)
        self.head.bias = nn.Parameter(torch.tensor([_FIRST_LOGIT, 0, 0, 0, 0]).repeat_interleave(4))

    def forward(self, frames: Tensor) -> Tensor:
        fine = self.down8(frames / 128 - 1)
        middle = self.down16(fine)
        middle = self.up16(middle + functional.interpolate(self.down32(middle), scale_factor=2.0))
        return self.head(self.up8(fine + functional.interpolate(middle, scale_factor=2.0)))


def detection_loss(maps: Tensor, heat: Tensor, counts: Tensor, targets: Tensor) -> Tensor:
    """Quality focal loss (Li et al., 2020) on the scores, and generalised IoU on the boxes, for each person.

    Args:
        maps: The network's output.
        heat: (N, H / 4, W / 4) the scores to learn: a Gaussian around each person's centre.
        counts: Of the same shape, 0 where a score counts neither way and 1 elsewhere.
        targets: (M, 8) for each point that learns a box: its picture, row and column, the box's corners, and a
            weight. One person's weights add up to 1.
    """
    points = functional.pixel_shuffle(maps.float(), 2)
    logits = points[:, 0]
    errors = functional.binary_cross_entropy_with_logits(logits, heat, reduction="none")
    score_loss = (errors * (logits.sigmoid() - heat).square() * counts).sum()

    picture, row, column = targets[:, :3].long().T
    wanted, weights = targets[:, 3:7], targets[:, 7]
    values = points[picture, 1:, row, column]
    sizes = values[:, 2:].clamp(max=5).exp() * SIZE_UNIT
    centres = (torch.stack([column, row], dim=1) + 0.5) * POINT_SPACING + values[:, :2] * sizes
    box_loss = (weights * (1 - _generalised_iou(centres - sizes / 2, centres + sizes / 2, wanted))).sum()
    return (score_loss + _BOX_WEIGHT * box_loss) / weights.sum().clamp(min=len(maps))


def _generalised_iou(starts: Tensor, ends: Tensor, wanted: Tensor) -> Tensor:
    shared = (torch.minimum(ends, wanted[:, 2:]) - torch.maximum(starts, wanted[:, :2])).clamp(min=0).prod(dim=1)
    hull = (torch.maximum(ends, wanted[:, 2:]) - torch.minimum(starts, wanted[:, :2])).prod(dim=1)
    union = (ends - starts).prod(dim=1) + (wanted[:, 2:] - wanted[:, :2]).prod(dim=1) - shared
    return shared / union - (hull - union) / hull
