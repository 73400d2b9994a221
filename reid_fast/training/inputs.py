"""What a run learns from: its labelled images and, if it has them, a teacher, unlabelled crops and earlier weights."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.files import sha256
from reid_fast.data.dataset import (
    Dataset,
    Sample,
    SeenTogether,
    hold_out,
    identities_of,
    modalities_of,
    protocols_among,
)
from reid_fast.data.fingerprints import without_training_people
from reid_fast.data.preprocess import decode
from reid_fast.data.runs import listing_digest, training_listing, was_trained_on
from reid_fast.data.validation import hold_out_tracks
from reid_fast.evaluation.protocols import matchable
from reid_fast.formats.recipe import Recipe
from reid_fast.formats.run import ExtraInputs
from reid_fast.models.devices import best_device, stop_keeping_freed_memory
from reid_fast.models.network import Network
from reid_fast.models.registry import load_network
from reid_fast.models.trained import Trained
from reid_fast.training.batches import PairSampler
from reid_fast.training.distillation import imported_teacher, teacher_vectors, unlabelled_samples
from reid_fast.training.memory import plan_memory
from reid_fast.training.tracks import MAX_TRACKS
from reid_fast.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingInputs:
    """A run's images and earlier models, listed and checked against each other."""

    recipe: Recipe
    extra: ExtraInputs
    samples: Sequence[Sample]
    validation: Sequence[Sample]
    unlabelled: Sequence[Sample]
    digest: str  # so that --resume notices a change in any of them
    seen_together: SeenTogether | None  # the data set's

    @classmethod
    def gather(cls, recipe: Recipe, dataset: Dataset, extra: ExtraInputs) -> "TrainingInputs":
        """Opens no image, so it is quick.

        Args:
            recipe: Gives the share of identities to hold out.
            dataset: Only its training split is used.
            extra: The teacher, unlabelled crops and earlier weights.
        """
        samples, validation = _split(dataset, recipe)
        listing = training_listing(dataset)
        if dataset.seen_together is not None:  # joining depends on these too
            listing.append([sample.camera for sample in dataset.train])
            listing.append(sorted((track, sorted(others)) for track, others in dataset.seen_together.items()))
        unlabelled = []
        if extra.teacher and not recipe.model.learns_from_teacher:
            raise ReidError("Only the edge network learns from a teacher. Add --recipe edge.")
        imported = imported_teacher(Path(extra.teacher)) if extra.teacher else None
        if imported:  # whom it was trained on is not known
            listing.append(imported.manifest.checksum)
        for folder in filter(None, (None if imported else extra.teacher, extra.finetune)):
            earlier = Trained.open(Path(folder))
            _refuse_leak(earlier, recipe, dataset, validation)
            listing.append(sha256(earlier.weights))
        if extra.unlabelled:
            if not extra.teacher:
                raise ReidError("Unlabelled crops are learnt from a teacher. Give one with --teacher.")
            unlabelled = unlabelled_samples(Path(extra.unlabelled), modalities_of(samples), dataset.root)
            listing += [os.path.relpath(sample.path, extra.unlabelled) for sample in unlabelled]
        return cls(recipe, extra, samples, validation, unlabelled, listing_digest(listing), dataset.seen_together)

    def trainer(self, checkpoint: Path | None = None) -> Trainer:
        """Check that a step fits in memory, and only then decode the images and fetch the weights.

        Args:
            checkpoint: The state to continue from, if the run has one.
        """
        recipe, extra = self.recipe, self.extra
        device = best_device()
        labelled_per_step = PairSampler(self.samples, recipe.batch, recipe.seed).batch_size
        images_per_step = 2 * labelled_per_step if self.unlabelled else labelled_per_step
        recompute = plan_memory(recipe, modalities_of(self.samples), images_per_step, device)
        if recompute and device.type == "cpu":
            stop_keeping_freed_memory()

        earlier = self._network_to_finetune(Path(extra.finetune)) if extra.finetune and not checkpoint else None
        for sample in self.validation:  # a corrupt one stops the run now, not at the first validation
            decode(sample.path)
        targets = teacher_vectors(Path(extra.teacher), [*self.samples, *self.unlabelled]) if extra.teacher else None
        pretrained = recipe.model.pretrained and not (checkpoint or earlier)
        trainer = Trainer(
            recipe, self.samples, device, pretrained, self.unlabelled, targets, recompute, self.seen_together
        )
        if checkpoint:
            trainer.restore(checkpoint)
        elif earlier:
            trainer.network.load_state_dict(earlier.state_dict())
        return trainer

    def _network_to_finetune(self, folder: Path) -> Network:
        earlier = Trained.open(folder)
        modalities = modalities_of(self.samples)
        if earlier.config != self.recipe.model:
            raise ReidError(f"The recipe's network is not that of {folder}. Leave the model settings alone.")
        missing = set(modalities) - set(earlier.modalities)
        if missing and earlier.config.streams_per_modality:
            raise ReidError(f"{folder} has no stream for {min(missing)} images. Train afresh.")
        return load_network(earlier.config, modalities, earlier.weights)


def _refuse_leak(earlier: Trained, recipe: Recipe, dataset: Dataset, validation: Sequence[Sample]) -> None:
    """An earlier model must not have been trained on this run's validation or test identities."""
    folder = earlier.weights.parent
    if dataset.splits > 1 and earlier.trial != recipe.trial:
        raise ReidError(f"{folder} may have been trained on this trial's test people. Add: --set trial={earlier.trial}")
    if earlier.run and earlier.run.metadata.data and was_trained_on(earlier.run, dataset):
        not_held_out = set(identities_of(validation)) - set(earlier.run.metadata.validation_identities)
        if dataset.seen_together is not None:  # a harvest grows, and its new tracks are new to the earlier run too
            not_held_out -= set(identities_of(without_training_people(validation, dataset, folder)))
        if not_held_out:
            share = earlier.run.recipe.validation
            raise ReidError(f"{folder} was trained on this run's validation people. Add: --set validation={share}")


def _split(dataset: Dataset, recipe: Recipe) -> tuple[Sequence[Sample], list[Sample]]:
    """Training and validation images. Training never opens a test image."""
    count = len(identities_of(dataset.train))
    if count < 2:
        raise ReidError(
            f"{dataset.root} has {count} training {'identity' if count == 1 else 'identities'}, and the "
            "losses compare different people. Add training images of at least two."
        )
    if dataset.seen_together is not None:
        if count > MAX_TRACKS:
            raise ReidError(
                f"{dataset.root} has {count:,} training tracks, and at most {MAX_TRACKS:,} can be joined. "
                "Train on some of its recordings."
            )
        division = hold_out_tracks(dataset.train, dataset.seen_together, recipe.validation)
        if recipe.validation and not division.validation:
            logger.warning(
                "No recording or stretch of time with people seen together can be spared, so this run has no "
                "validation, and its bundle may get no threshold. More footage with several people in view gives both."
            )
        return division
    samples, validation = hold_out(dataset.train, recipe.validation, salt="validation")
    keeps_every_modality = modalities_of(samples) == modalities_of(dataset.train)
    if validation and keeps_every_modality and all(map(matchable, protocols_among(validation))):
        return samples, validation
    if recipe.validation:
        logger.warning("Too few identities can be matched to hold any out, so this run has no validation.")
    return dataset.train, []
