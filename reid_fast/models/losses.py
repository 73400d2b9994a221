"""What the networks' objectives share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.formats.recipe import Recipe
from reid_fast.models.network import Features

Losses = dict[str, Tensor]

_CONTRAST_TEMPERATURE = 0.07
IMPOSSIBLE = -1e4  # a logit with no chance. Minus infinity would give NaN when multiplied by its target of 0


class TrainingSet(NamedTuple):
    """What an objective has to know of the training images."""

    identities: int
    has_both_modalities: bool


class Objective(nn.Module):
    """A network's loss, with the classifiers that only training needs. It runs outside autocast.

    A subclass is made from the recipe, the descriptor's dimension and a `TrainingSet`.

    Args:
        recipe: Its `loss` section gives each term's weight.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.settings = recipe.loss

    def terms(self, features: Features, labels: Tensor, strangers: Tensor) -> Losses:
        """Each term before it is weighted, under the name of its weight in the recipe's `loss` section.

        A batch's first half is infrared, and its second half visible. Image i and image i + B/2 show one identity,
        and within a half, an identity's images are neighbours.

        Args:
            features: `parts` is in fp32, and holds the images of all processes. `pixels` holds this process's.
            labels: (B,), the identity of each row of `parts`, counted from 0.
            strangers: (B, identities), true for the identities that an image is to be told from. With labelled
                people, those are all but its own.
        """
        raise NotImplementedError

    def forward(self, features: Features, labels: Tensor, strangers: Tensor) -> Losses:
        """The `terms`, and their weighted sum as "loss"."""
        terms = self.terms(features, labels, strangers)
        weighted = [getattr(self.settings, name) * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}


def create_classifier(width: int, identities: int) -> nn.Linear:
    """A layer from `width` features to a logit for each of the `identities`, all near zero at the start."""
    classifier = nn.Linear(width, identities, bias=False)
    nn.init.normal_(classifier.weight, std=0.001)
    return classifier


def identity_loss(logits: Tensor, labels: Tensor, strangers: Tensor, smoothing: float) -> Tensor:
    """The mean cross-entropy of picking an image's identity from among itself and its strangers.

    Args:
        logits: (B, parts, identities).
        labels: (B,) identities.
        strangers: (B, identities), as for `Objective.terms`.
        smoothing: The share of the target that is spread evenly over those choices.
    """
    own = labels[:, None] == torch.arange(strangers.shape[1], device=labels.device)
    choices = own | strangers
    target = (1 - smoothing) * own + smoothing * choices / choices.sum(dim=1, keepdim=True)
    log_chances = logits.masked_fill(~choices[:, None], IMPOSSIBLE).log_softmax(dim=2)
    return -(target[:, None] * log_chances).sum(dim=2).mean()


def batch_hard_triplet(features: Tensor, labels: Tensor, strangers: Tensor, margin: float) -> Tensor:
    """Each anchor's farthest positive against its nearest negative: TFCNet's equation 13, averaged over the batch.

    Args:
        features: (B, width), compared by Euclidean distance.
        labels: (B,) identities.
        strangers: (B, identities), as for `Objective.terms`. Their images are the negatives.
        margin: How much nearer than the negative the positive has to be.
    """
    squares = features.square().sum(dim=1)
    distances = (squares[:, None] + squares - 2 * features @ features.T).clamp(min=1e-12).sqrt()
    same_identity = labels[:, None] == labels
    farthest_positive = distances.masked_fill(~same_identity, 0).amax(dim=1)
    nearest_negative = distances.masked_fill(~strangers.index_select(1, labels), torch.inf).amin(dim=1)
    return F.relu(farthest_positive - nearest_negative + margin).mean()


def supervised_contrast(units: Tensor, labels: Tensor, strangers: Tensor) -> Tensor:
    """The cross-entropy of picking an image's own identity from the rest of the batch (Khosla et al., 2020).

    It has no weights to learn for each identity, so it suits a set of many people with a few pictures each.

    Args:
        units: (B, width) unit vectors.
        labels: (B,) identities, each of which occurs at least twice.
        strangers: (B, identities), as for `Objective.terms`.
    """
    same_image = torch.eye(len(units), dtype=torch.bool, device=units.device)
    positives = (labels[:, None] == labels) & ~same_image
    choices = positives | strangers.index_select(1, labels)
    logits = (units @ units.T / _CONTRAST_TEMPERATURE).masked_fill(~choices, IMPOSSIBLE)
    return F.cross_entropy(logits, positives / positives.sum(dim=1, keepdim=True))
