"""TFCNet's loss function (section 3.6). Centres have the shape (modality, identity, stripe, width)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.formats.networks import TFCNetConfig
from reid_fast.formats.recipe import Recipe
from reid_fast.models.losses import Losses, Objective, TrainingSet, batch_hard_triplet, create_classifier, identity_loss
from reid_fast.models.network import Features


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(dim=-1).clamp(min=1e-12).sqrt()


def hetero_centre(centres: Tensor) -> Tensor:
    """Equation 11: the distance between each identity's two centres, summed over identities and stripes."""
    return _distance(centres[0], centres[1]).sum()


def hetero_centre_triplet(centres: Tensor, are_strangers: Tensor, margin: float) -> Tensor:
    """Equation 14: the positive is the other modality's centre, the negative the nearest of the same modality.

    `are_strangers` is (identity, identity), and says which of the batch's identities may be each other's negatives.
    """
    within_modality = _distance(centres[:, :, None], centres[:, None])  # (modality, identity, identity, stripe)
    nearest_negative = within_modality.masked_fill(~are_strangers[..., None], torch.inf).amin(dim=2)
    return F.relu(margin + _distance(centres[0], centres[1]) - nearest_negative).sum()


class TFCNetObjective(Objective):
    """Equation 15, summed over the stripes. With one modality, equation 13 takes the place of equations 11 and 14.

    Args:
        recipe: Gives the weights, the stripes and the images per identity.
        dimension: The descriptor's, which the stripes share equally.
        training_set: Gives the number of classes, and whether an identity has two centres.
    """

    def __init__(self, recipe: Recipe, dimension: int, training_set: TrainingSet) -> None:
        super().__init__(recipe)
        assert isinstance(recipe.model, TFCNetConfig)
        stripes = recipe.model.stripes
        self.pairs = recipe.batch.pairs
        self.has_both_modalities = training_set.has_both_modalities
        self.classifiers = nn.ModuleList(
            create_classifier(dimension // stripes, training_set.identities) for _ in range(stripes)
        )

    def terms(self, features: Features, labels: Tensor, strangers: Tensor) -> Losses:
        settings = self.settings
        stripes = features.parts
        logits = [classify(F.leaky_relu(stripes[:, k], 0.1)) for k, classify in enumerate(self.classifiers)]
        mean_entropy = identity_loss(torch.stack(logits, dim=1), labels, strangers, settings.smoothing)
        terms = {"identity": len(logits) * mean_entropy}  # equation 10
        units = F.normalize(stripes, dim=2)
        if self.has_both_modalities:
            centres = units.unflatten(0, (2, -1, self.pairs)).mean(dim=2)
            terms["centre"] = hetero_centre(centres)
            one_each = slice(0, len(labels) // 2, self.pairs)
            terms["triplet"] = hetero_centre_triplet(
                centres, strangers.index_select(1, labels)[one_each, one_each], settings.margin
            )
        else:
            triplets = [batch_hard_triplet(stripe, labels, strangers, settings.margin) for stripe in units.unbind(1)]
            terms["triplet"] = torch.stack(triplets).sum()
        return terms
