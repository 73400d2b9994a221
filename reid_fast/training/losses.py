"""HFF's objective (section 3.4): cross-entropy, batch-hard triplet loss and PCL."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.kernels.pcl import pcl, pcl_reference
from reid_fast.models.hff import Features
from reid_fast.training.recipe import Loss


def batch_hard_triplet(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Each anchor's farthest positive against its nearest negative, by Euclidean distance."""
    squares = features.square().sum(dim=1)
    distances = (squares[:, None] + squares - 2 * features @ features.T).clamp(min=1e-12).sqrt()
    same = labels[:, None] == labels
    farthest = distances.masked_fill(~same, 0).amax(dim=1)
    nearest = distances.masked_fill(same, torch.inf).amin(dim=1)
    return F.relu(farthest - nearest + margin).mean()


class Objective(nn.Module):
    """The losses, with the classifier that only training needs. Call it outside autocast."""

    def __init__(self, settings: Loss, dimension: int, classes: int, fused: bool) -> None:
        super().__init__()
        self.settings = settings
        self.classifier = nn.Linear(dimension, classes, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)
        self.pcl = pcl if fused else lambda q, p, eps: pcl_reference(q.float(), p.float(), eps)

    def forward(self, features: Features, labels: Tensor) -> dict[str, Tensor]:
        """Each term before its weight, and the weighted sum as `loss`."""
        settings = self.settings
        descriptor = features.descriptor.float()
        logits = self.classifier(descriptor)
        terms = {
            "identity": F.cross_entropy(logits, labels, label_smoothing=settings.smoothing),
            "triplet": batch_hard_triplet(F.normalize(descriptor), labels, settings.margin),
        }
        if settings.pcl:
            infrared, visible = features.pixels.chunk(2)
            terms["pcl"] = self.pcl(infrared, visible, settings.eps)
        weighted = [getattr(settings, name) * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}
