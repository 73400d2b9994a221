"""Each network's objective, with the classifiers that only training needs.

An objective takes this process's features and the whole batch's labels, outside autocast. It gives each term
before its weight, and the weighted sum as `loss`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.formats.networks import TFCNetConfig
from reid_fast.formats.recipe import Loss, Recipe
from reid_fast.kernels.pcl import pcl, pcl_reference
from reid_fast.models.network import Features
from reid_fast.training import ranks
from reid_fast.training.batches import PairSampler


def batch_hard_triplet(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Each anchor's farthest positive against its nearest negative, by Euclidean distance."""
    squares = features.square().sum(dim=1)
    distances = (squares[:, None] + squares - 2 * features @ features.T).clamp(min=1e-12).sqrt()
    same = labels[:, None] == labels
    farthest = distances.masked_fill(~same, 0).amax(dim=1)
    nearest = distances.masked_fill(same, torch.inf).amin(dim=1)
    return F.relu(farthest - nearest + margin).mean()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(dim=-1).clamp(min=1e-12).sqrt()


def hetero_centre(centres: Tensor) -> Tensor:
    """TFCNet's equation 11, summed over stripes. Centres are (modality, identity, stripe, width)."""
    return _distance(centres[0], centres[1]).sum()


def hetero_centre_triplet(centres: Tensor, margin: float) -> Tensor:
    """Equation 14: the positive is the other modality's centre, the negative the nearest of the same modality."""
    between = _distance(centres[:, :, None], centres[:, None])  # (modality, identity, identity, stripe)
    itself = torch.eye(centres.shape[1], dtype=torch.bool, device=centres.device)[..., None]
    nearest = between.masked_fill(itself, torch.inf).amin(dim=2)
    return F.relu(margin + _distance(centres[0], centres[1]) - nearest).sum()


def _classifier(width: int, classes: int) -> nn.Linear:
    classifier = nn.Linear(width, classes, bias=False)
    nn.init.normal_(classifier.weight, std=0.001)
    return classifier


def _weighted(terms: dict[str, Tensor], settings: Loss) -> dict[str, Tensor]:
    return {"loss": torch.stack([getattr(settings, name) * term for name, term in terms.items()]).sum(), **terms}


class AlignedObjective(nn.Module):
    """HFF's section 3.4: cross-entropy, batch-hard triplet loss and PCL. The edge network classifies each stripe."""

    def __init__(self, settings: Loss, dimension: int, classes: int, fused: bool) -> None:
        super().__init__()
        self.settings, self.classifier = settings, _classifier(dimension, classes)
        self.pcl = pcl if fused else lambda q, p, eps: pcl_reference(q.float(), p.float(), eps)

    def forward(self, features: Features, labels: Tensor) -> dict[str, Tensor]:
        settings, parts = self.settings, ranks.whole_batch(features.parts.float())
        logits = torch.einsum("bpw,cpw->bcp", parts, self.classifier.weight.unflatten(1, parts.shape[1:]))
        of_parts = labels[:, None].expand(parts.shape[:2])
        terms = {
            "identity": F.cross_entropy(logits, of_parts, label_smoothing=settings.smoothing),
            "triplet": batch_hard_triplet(F.normalize(parts.flatten(1)), labels, settings.margin),
        }
        if settings.pcl:
            assert features.pixels is not None
            infrared, visible = features.pixels.chunk(2)
            terms["pcl"] = self.pcl(infrared, visible, settings.eps)
        return _weighted(terms, settings)


class TFCNetObjective(nn.Module):
    """Equation 15, on each stripe. With one modality there are no hetero-centres, and the triplets are of images."""

    def __init__(self, settings: Loss, config: TFCNetConfig, classes: int, pairs: int, both_modalities: bool) -> None:
        super().__init__()
        self.settings, self.pairs, self.both_modalities = settings, pairs, both_modalities
        self.classifiers = nn.ModuleList(_classifier(config.stripe_width, classes) for _ in range(config.stripes))

    def forward(self, features: Features, labels: Tensor) -> dict[str, Tensor]:
        settings, stripes = self.settings, ranks.whole_batch(features.parts.float())
        logits = [classify(F.leaky_relu(stripes[:, k], 0.1)) for k, classify in enumerate(self.classifiers)]
        each = [F.cross_entropy(x, labels, label_smoothing=settings.smoothing) for x in logits]
        terms, units = {"identity": torch.stack(each).sum()}, F.normalize(stripes, dim=2)
        if self.both_modalities:
            centres = units.unflatten(0, (2, -1, self.pairs)).mean(dim=2)
            terms |= {"centre": hetero_centre(centres), "triplet": hetero_centre_triplet(centres, settings.margin)}
        else:
            terms["triplet"] = torch.stack(
                [batch_hard_triplet(x, labels, settings.margin) for x in units.unbind(1)]
            ).sum()
        return _weighted(terms, settings)


def create_objective(recipe: Recipe, dimension: int, sampler: PairSampler, both_modalities: bool) -> nn.Module:
    if isinstance(recipe.model, TFCNetConfig):
        return TFCNetObjective(recipe.loss, recipe.model, sampler.classes, sampler.pairs, both_modalities)
    return AlignedObjective(recipe.loss, dimension, sampler.classes, recipe.kernels)
