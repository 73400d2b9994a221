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

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.progress import progress
from reid_fast.data.dataset import Protocol, identities_of, modalities_of, protocols_among
from reid_fast.data.fingerprints import fingerprints_of, save_fingerprints, training_fingerprints
from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.data.runs import data_of
from reid_fast.evaluation.protocols import evaluate
from reid_fast.formats import run as runs
from reid_fast.formats.recipe import Recipe
from reid_fast.formats.run import NO_AIDS, Aids, Run, RunRecord
from reid_fast.models.devices import setting
from reid_fast.models.reference import Reference
from reid_fast.training import ranks
from reid_fast.training.log import append_to_log, rewind_log
from reid_fast.training.sources import Sources
from reid_fast.training.trainer import Trainer

logger = logging.getLogger(__name__)

_STEPS_PER_LOG_LINE = 10
_SECONDS_BETWEEN_CHECKPOINTS = 600


def train(recipe: Recipe, data: Path | None, folder: Path, aids: Aids = NO_AIDS) -> Run:
    """Train a new run into `folder`, on the generated set if `data` is None."""
    if ranks.leads():
        runs.refuse_to_overwrite(folder)
    sources = Sources.gather(recipe, read_dataset(data or generated_set(), recipe.trial), aids)
    path, held_out = str(data.resolve()) if data else None, identities_of(sources.validation)
    run = Run(
        folder, RunRecord(runs.FORMAT, path, sources.digest, modalities_of(sources.samples), held_out, aids), recipe
    )
    trainer = sources.trainer()
    with _writing(folder):
        if ranks.leads():
            runs.refuse_to_overwrite(folder)
            run.save()
            inherited = [training_fingerprints(Path(earlier)) for earlier in (aids.teacher, aids.finetune) if earlier]
            save_fingerprints(fingerprints_of(sources.samples).union(*inherited), folder)
        _continue(run, trainer, protocols_among(sources.validation))
    return run


def resume(run: Run, data: Path | None = None, aids: Aids = NO_AIDS) -> Run:
    """Continue from the last checkpoint. `data` and `aids` are for those that have moved."""
    with _writing(run.folder):
        dataset = read_dataset(data or data_of(run), run.recipe.trial)
        sources = Sources.gather(run.recipe, dataset, run.record.aids.moved_to(aids))
        if sources.digest != run.record.data_digest:
            what = "The" if sources.aids == NO_AIDS else "The earlier weights, the unlabelled crops or the"
            raise ReidError(
                f"{what} training images in {dataset.root} are not those that {run.folder} started with. "
                "Give the original folder as --data, or start a new run."
            )
        if (run.folder / runs.WEIGHTS).exists():
            logger.info(f"{run.folder} has already finished.")
            (run.folder / runs.STATE).unlink(missing_ok=True)
            return run
        state = run.folder / runs.STATE
        _continue(run, sources.trainer(state if state.exists() else None), protocols_among(sources.validation))
    return run


def train_or_resume(recipe: Recipe, data: Path | None, folder: Path, aids: Aids = NO_AIDS) -> Run:
    """Finish the run in `folder`, however far it had come."""
    if not runs.has_started(folder):
        return train(recipe, data, folder, aids)
    run = Run.open(folder)
    if run.recipe != recipe:
        raise ReidError(f"{folder} was started with other settings. Give the same ones again, or choose another --out.")
    return resume(run, data, aids)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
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


def _continue(run: Run, trainer: Trainer, validation: list[Protocol]) -> None:
    if not ranks.all_equal((trainer.done, repr(run.recipe), run.record.data_digest)):
        raise ReidError(
            "The processes differ in their step, recipe or data. Give every machine the same command and "
            f"images and, to resume, a copy of {run.folder}."
        )
    if ranks.leads():
        logger.info(
            f"Training {run.folder} on {trainer.device} in {str(trainer.dtype).removeprefix('torch.')}: "
            f"{len(trainer.sampler.labels)} images of {trainer.sampler.classes} identities, "
            f"{len(run.record.validation_identities)} more held out, steps {trainer.done + 1} to {trainer.steps}."
        )
        rewind_log(run.folder, trainer.done)
    steps_per_validation = math.ceil(trainer.steps / run.recipe.validations)
    saved_at = time.monotonic()
    for line in _log_lines(trainer, steps_per_validation):
        if not ranks.leads():
            continue
        last = trainer.done == trainer.steps
        milestone = last or trainer.done % steps_per_validation == 0
        checkpoint = milestone or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if not math.isfinite(line["loss"]) or (checkpoint and not trainer.is_finite()):
            raise ReidError(
                f"The loss or the weights became NaN or infinite by step {trainer.done}, and nothing from then on "
                "was saved. Train again with a lower optimizer.lr, a longer schedule.warmup or precision=fp32."
            )
        if milestone and validation:
            line["validation"] = _validate(run, trainer, validation[0])
        append_to_log(run.folder, line)
        if last:
            _save(trainer.network.state_dict(), run.folder / runs.WEIGHTS)
            (run.folder / runs.STATE).unlink(missing_ok=True)
        elif checkpoint:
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
                window, status = [], f"loss {means['loss']:.3f}"
                yield {"step": trainer.done, "lr": trainer.rate(trainer.done - 1), **means}


def _validate(run: Run, trainer: Trainer, protocol: Protocol) -> dict[str, Any]:
    (scores,) = evaluate(Reference(trainer.network.eval(), run.record.modalities), [protocol])
    trainer.network.train()
    logger.info(f"Step {trainer.done}, validation: rank-1 {scores.rank1:.1%}, mAP {scores.mean_ap:.1%}")
    return asdict(scores)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    with staged(path) as draft:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft)
        shutil.copymode(path.with_name(runs.RECORD), draft)  # save_file ignores the umask
