"""Starting and resuming a run: logging, validation and checkpoints around the training step."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.progress import progress
from reid_fast.data.dataset import Protocol, identities_of, modalities_of
from reid_fast.data.fingerprints import fingerprints_of, save_fingerprints, training_fingerprints
from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.data.runs import data_of
from reid_fast.data.validation import validation_protocols
from reid_fast.embedder import diverged
from reid_fast.evaluation.protocols import evaluate
from reid_fast.formats import run as runs
from reid_fast.formats.recipe import Recipe
from reid_fast.formats.run import NO_EXTRA_INPUTS, ExtraInputs, Run, RunMetadata
from reid_fast.models.devices import setting
from reid_fast.models.trained import Reference
from reid_fast.training import ranks
from reid_fast.training.inputs import TrainingInputs
from reid_fast.training.log import append_to_log, rewind_log
from reid_fast.training.memory import explaining_out_of_memory
from reid_fast.training.trainer import Trainer

logger = logging.getLogger(__name__)

_STEPS_PER_LOG_LINE = 10
_SECONDS_BETWEEN_CHECKPOINTS = 600


def train(recipe: Recipe, data: Path | None, folder: Path, extra: ExtraInputs = NO_EXTRA_INPUTS) -> Run:
    """Train a new run to its end.

    Args:
        recipe: What to train, and how.
        data: The data set's folder. None stands for the generated set.
        folder: The run's. It has to be new or empty.
        extra: Any teacher, unlabelled crops or weights to start from.
    """
    if ranks.leads():
        runs.refuse_to_overwrite(folder)
    inputs = TrainingInputs.gather(recipe, read_dataset(data or generated_set(), recipe.trial), extra)
    metadata = RunMetadata(
        format=runs.FORMAT,
        data=str(data.resolve()) if data else None,
        data_digest=inputs.digest,
        modalities=modalities_of(inputs.samples),
        validation_identities=identities_of(inputs.validation),
        extra_inputs=extra,
    )
    run = Run(folder, metadata, recipe)
    with explaining_out_of_memory(recipe):
        trainer = inputs.trainer()
        with _writing(folder):
            if ranks.leads():
                runs.refuse_to_overwrite(folder)  # again, now that the folder is locked
                run.save()
            _train_to_end(run, inputs, trainer)
    return run


def resume(run: Run, data: Path | None = None, extra: ExtraInputs = NO_EXTRA_INPUTS) -> Run:
    """Continue from the last checkpoint.

    Args:
        run: It is left as it is if it has finished.
        data: The data set's folder, if that has moved.
        extra: The folders of any other inputs that have moved.
    """
    with _writing(run.folder), explaining_out_of_memory(run.recipe):
        dataset = read_dataset(data or data_of(run), run.recipe.trial)
        inputs = TrainingInputs.gather(run.recipe, dataset, run.metadata.extra_inputs.moved_to(extra))
        if inputs.digest != run.metadata.data_digest:
            what = "The" if inputs.extra == NO_EXTRA_INPUTS else "The earlier weights, the unlabelled crops or the"
            raise ReidError(
                f"{what} training images in {dataset.root} are not those that {run.folder} started with. "
                "Give the original folder as --data, or start a new run."
            )
        checkpoint = run.folder / runs.STATE
        if (run.folder / runs.WEIGHTS).exists():
            logger.info(f"{run.folder} has already finished.")
            checkpoint.unlink(missing_ok=True)
            return run
        trainer = inputs.trainer(checkpoint if checkpoint.exists() else None)
        _train_to_end(run, inputs, trainer)
    return run


def train_or_resume(recipe: Recipe, data: Path | None, folder: Path, extra: ExtraInputs = NO_EXTRA_INPUTS) -> Run:
    """Finish the run in `folder`, however far it had come. The arguments are those of `train`."""
    if not runs.has_started(folder):
        return train(recipe, data, folder, extra)
    run = Run.open(folder)
    if run.recipe != recipe:
        raise ReidError(f"{folder} was started with other settings. Give the same ones again, or choose another --out.")
    return resume(run, data, extra)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Lock the run's folder, and explain a failure to write into it."""
    if not ranks.leads():
        yield
        return
    with runs.exclusive(folder):
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise ReidError(
                f"Training into {folder} stopped ({error}). Its last checkpoint is intact: "
                "put the cause right, such as a full disk, and run the command again with --resume."
            ) from error


def _train_to_end(run: Run, inputs: TrainingInputs, trainer: Trainer) -> None:
    if not ranks.all_equal((trainer.done, repr(run.recipe), run.metadata.data_digest)):
        raise ReidError(
            "The processes differ in their step, recipe or data. Give every machine the same command and "
            f"images and, to resume, a copy of {run.folder}."
        )
    if ranks.leads():
        kind = "unlinked tracks" if trainer.tracks else "identities"
        logger.info(
            f"Training {run.folder} on {trainer.device} in {str(trainer.dtype).removeprefix('torch.')}: "
            f"{len(trainer.sampler.labels)} images of {trainer.sampler.classes} {kind}, "
            f"{len(run.metadata.validation_identities)} more held out, steps {trainer.done + 1} to {trainer.steps}."
        )
        earlier_models = filter(None, (inputs.extra.teacher, inputs.extra.finetune))
        inherited = [training_fingerprints(Path(folder)) for folder in earlier_models]
        save_fingerprints(fingerprints_of(inputs.samples).union(*inherited), run.folder)
        rewind_log(run.folder, trainer.done)
    validation = validation_protocols(inputs.validation, inputs.seen_together)
    steps_per_validation = math.ceil(trainer.steps / run.recipe.validations)
    saved_at = time.monotonic()
    for line in _log_lines(trainer, steps_per_validation):
        if not ranks.leads():
            continue
        is_last = trainer.done == trainer.steps
        validation_due = is_last or trainer.done % steps_per_validation == 0
        checkpoint_due = validation_due or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if not math.isfinite(line["loss"]) or (checkpoint_due and not trainer.is_finite()):
            raise diverged(f"The loss or the weights became NaN or infinite by step {trainer.done}, and were not saved")
        if checkpoint_due:
            with _as_reference(run, trainer) as reference:
                # Finite weights can still overflow in eval mode. The reference raises then, before they are saved.
                reference.embed_pixels(np.array(trainer.pixels[:2]), trainer.codes[:2])
                if validation_due and validation:
                    line["validation"] = _validate(reference, validation[0], trainer.done)
        append_to_log(run.folder, line)
        if is_last:
            _save(trainer.network.state_dict(), run.folder / runs.WEIGHTS)
            (run.folder / runs.STATE).unlink(missing_ok=True)
        elif checkpoint_due:
            _save(trainer.state(), run.folder / runs.STATE)
            saved_at = time.monotonic()


def _log_lines(trainer: Trainer, steps_per_validation: int) -> Iterator[dict[str, Any]]:
    """Train to the end, pausing with the mean losses every few steps and whenever a validation is due."""
    window: list[dict[str, Tensor]] = []
    status = ""
    with progress("Training", trainer.steps) as report:
        while trainer.done < trainer.steps:
            with setting(torch.backends.cudnn, "deterministic", True):
                window.append(trainer.step())
            if ranks.leads():
                report(trainer.done, status)
            due = trainer.done % _STEPS_PER_LOG_LINE == 0 or trainer.done % steps_per_validation == 0
            if due or trainer.done == trainer.steps:
                means = {name: ranks.mean(torch.stack([s[name] for s in window]).mean()).item() for name in window[0]}
                window = []
                status = f"loss {means['loss']:.3f}"
                line = {"step": trainer.done, "lr": trainer.rate(trainer.done - 1), **means}
                if trainer.tracks:
                    line["people"] = len(trainer.tracks.people)
                    status += f", tracks joined into {line['people']} people"
                yield line


@contextmanager
def _as_reference(run: Run, trainer: Trainer) -> Iterator[Reference]:
    yield Reference(trainer.network.eval(), run.metadata.modalities)
    trainer.network.train()


def _validate(reference: Reference, protocol: Protocol, step: int) -> dict[str, Any]:
    (scores,) = evaluate(reference, [protocol])
    caveat = "" if protocol.seen_together is None else f"; {protocol.name}"
    logger.info(f"Step {step}, validation: rank-1 {scores.rank1:.1%}, mAP {scores.mean_ap:.1%}{caveat}")
    return asdict(scores)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    with staged(path) as draft:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft)
        shutil.copymode(path.with_name(runs.METADATA), draft)  # save_file ignores the umask
