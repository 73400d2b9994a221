"""What a run learns from: its labelled images and, if it has them, a teacher, unlabelled crops and earlier weights."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.files import sha256
from reid_fast.data.dataset import Dataset, Sample, hold_out, identities_of, modalities_of, protocols_among
from reid_fast.data.preprocess import decode
from reid_fast.evaluation.protocols import matchable
from reid_fast.formats.recipe import Recipe
from reid_fast.formats.run import Aids
from reid_fast.models.devices import best_device
from reid_fast.models.registry import load_network
from reid_fast.models.trained import Trained
from reid_fast.training.distillation import teacher_vectors, unlabelled_samples
from reid_fast.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    recipe: Recipe
    aids: Aids
    samples: Sequence[Sample]
    validation: Sequence[Sample]
    unlabelled: Sequence[Sample]
    digest: str  # so that --resume notices a change in any of them

    @classmethod
    def gather(cls, recipe: Recipe, dataset: Dataset, aids: Aids) -> "Sources":
        samples, validation = _split(dataset, recipe)
        listing: list[object] = [(os.path.relpath(s.path, dataset.root), s.identity, s.modality) for s in dataset.train]
        unlabelled = []
        if aids.teacher and not recipe.model.learns_from_teacher:
            raise ReidError("Only the edge network learns from a teacher. Add --recipe edge.")
        for folder in filter(None, (aids.teacher, aids.finetune)):
            earlier = Trained.open(Path(folder))
            _check_unseen(earlier, recipe, dataset, validation)
            listing.append(sha256(earlier.weights))
        if aids.unlabelled:
            if not aids.teacher:
                raise ReidError("Unlabelled crops are learnt from a teacher. Give one with --teacher.")
            unlabelled = unlabelled_samples(Path(aids.unlabelled), modalities_of(samples), dataset.root)
            listing += [os.path.relpath(sample.path, aids.unlabelled) for sample in unlabelled]
        return cls(
            recipe, aids, samples, validation, unlabelled, hashlib.sha256(json.dumps(listing).encode()).hexdigest()
        )

    def trainer(self, checkpoint: Path | None = None) -> Trainer:
        recipe, aids, start = self.recipe, self.aids, None
        if aids.finetune and not checkpoint:
            earlier, modalities = Trained.open(Path(aids.finetune)), modalities_of(self.samples)
            if earlier.config != recipe.model:
                raise ReidError(f"The recipe's network is not that of {aids.finetune}. Leave the model settings alone.")
            if earlier.config.streams_per_modality and (missing := set(modalities) - set(earlier.modalities)):
                raise ReidError(f"{aids.finetune} has no stream for {min(missing)} images. Train afresh.")
            start = load_network(earlier.config, modalities, earlier.weights)
        targets = teacher_vectors(Path(aids.teacher), [*self.samples, *self.unlabelled]) if aids.teacher else None
        pretrained = recipe.model.pretrained and not (checkpoint or start)
        trainer = Trainer(recipe, self.samples, best_device(), pretrained, self.unlabelled, targets)
        if checkpoint:
            trainer.restore(checkpoint)
        elif start:
            trainer.network.load_state_dict(start.state_dict())
        return trainer


def _check_unseen(earlier: Trained, recipe: Recipe, dataset: Dataset, validation: Sequence[Sample]) -> None:
    """What a run learns from must not have been trained on the people who judge it."""
    folder = earlier.weights.parent
    if dataset.splits > 1 and earlier.trial != recipe.trial:
        raise ReidError(f"{folder} may have been trained on this trial's test people. Add: --set trial={earlier.trial}")
    if earlier.run and earlier.run.record.data == str(dataset.root.resolve()):
        held_out = earlier.run.record.validation_identities
        if set(identities_of(validation)) - set(held_out):
            share = earlier.run.recipe.validation
            raise ReidError(f"{folder} was trained on this run's validation people. Add: --set validation={share}")


def _split(dataset: Dataset, recipe: Recipe) -> tuple[Sequence[Sample], list[Sample]]:
    """Training and validation images. Training never opens a test image."""
    if (count := len(identities_of(dataset.train))) < 2:
        raise ReidError(
            f"{dataset.root} has {count} training {'identity' if count == 1 else 'identities'}, and the "
            "losses compare different people. Add training images of at least two."
        )
    samples, validation = hold_out(dataset.train, recipe.validation, salt="validation")
    comparable = modalities_of(samples) == modalities_of(dataset.train)
    if validation and comparable and all(map(matchable, protocols_among(validation))):
        for sample in validation:  # a corrupt one stops the run now, not at the first validation
            decode(sample.path)
        return samples, validation
    if recipe.validation:
        logger.warning("Too few identities can be matched to hold any out, so this run has no validation.")
    return dataset.train, []
