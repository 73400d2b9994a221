"""HFF's loss function (section 3.4)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.formats.recipe import Recipe
from reid_fast.kernels.pcl import pcl, pcl_reference
from reid_fast.models.losses import (
    Losses,
    Objective,
    TrainingSet,
    batch_hard_triplet,
    create_classifier,
    identity_loss,
    supervised_contrast,
)
from reid_fast.models.network import Features


class HFFObjective(Objective):
    """Cross-entropy, batch-hard triplet loss, and the pixel-level contrastive loss (PCL) of section 3.1.

    Args:
        recipe: Gives the weights, and whether PCL runs as a kernel.
        dimension: The descriptor's.
        training_set: Gives the number of classes.
    """

    def __init__(self, recipe: Recipe, dimension: int, training_set: TrainingSet) -> None:
        super().__init__(recipe)
        self.classifier = create_classifier(dimension, training_set.identities)
        self.fused = recipe.kernels

    def terms(self, features: Features, labels: Tensor, strangers: Tensor) -> Losses:
        settings = self.settings
        parts = features.parts
        terms = {}
        if settings.identity:
            # Each part is classified by its own columns of the one classifier. HFF itself has a single part.
            weights = self.classifier.weight.unflatten(1, parts.shape[1:])
            logits = torch.einsum("bpw,cpw->bpc", parts, weights)
            terms["identity"] = identity_loss(logits, labels, strangers, settings.smoothing)
        terms["triplet"] = batch_hard_triplet(F.normalize(parts.flatten(1)), labels, strangers, settings.margin)
        if settings.contrast:  # not in the paper
            units = F.normalize(F.normalize(parts, dim=2).flatten(1))
            terms["contrast"] = supervised_contrast(units, labels, strangers)
        if settings.pcl:
            assert features.pixels is not None
            infrared, visible = features.pixels.chunk(2)
            if self.fused:
                terms["pcl"] = pcl(infrared, visible, settings.eps)
            else:
                terms["pcl"] = pcl_reference(infrared.float(), visible.float(), settings.eps)
        return terms
