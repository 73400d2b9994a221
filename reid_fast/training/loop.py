"""Starting and resuming a run: logging, validation and checkpoints around the training step."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reid_fast.data.dataset import (
    Dataset,
    Protocol,
    Sample,
    hold_out,
    identities_of,
    modalities_of,
    protocols_among,
)
from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import decode
from reid_fast.errors import ReidError
from reid_fast.evaluation.protocols import evaluate, matchable
from reid_fast.models.devices import best_device
from reid_fast.models.reference import Reference
from reid_fast.progress import progress, say
from reid_fast.storage import staged
from reid_fast.training import run as runs
from reid_fast.training.recipe import Recipe
from reid_fast.training.run import Run, RunRecord
from reid_fast.training.trainer import Trainer

_STEPS_PER_LOG_LINE = 10
_SECONDS_BETWEEN_CHECKPOINTS = 600


def train(recipe: Recipe, data: Path | None, folder: Path) -> Run:
    """Train a new run into `folder`, on the generated set if `data` is None."""
    runs.refuse_to_overwrite(folder)
    dataset = read_dataset(data or generated_set())
    samples, validation = _split(dataset, recipe)
    source = str(data.resolve()) if data else None
    record = RunRecord(runs.FORMAT, source, _digest(dataset), modalities_of(samples), identities_of(validation))
    run = Run(folder, record, recipe)
    trainer = Trainer(recipe, samples, best_device(), recipe.model.pretrained)
    with runs.exclusive(folder):
        runs.refuse_to_overwrite(folder)
        run.save()
        _continue(run, trainer, protocols_among(validation))
    return run


def resume(run: Run, data: Path | None = None) -> Run:
    """Continue from the last checkpoint. `data` is for a data set that has moved."""
    with runs.exclusive(run.folder):
        if (run.folder / runs.WEIGHTS).exists():
            say(f"{run.folder} has already finished.")
            return run
        dataset = read_dataset(data or (Path(run.record.data) if run.record.data else generated_set()))
        if _digest(dataset) != run.record.data_digest:
            raise ReidError(
                f"The training images in {dataset.root} are not those that {run.folder} started with. "
                "Give the original folder as --data, or start a new run."
            )
        samples, validation = _split(dataset, run.recipe)
        saved = (run.folder / runs.STATE).exists()
        trainer = Trainer(run.recipe, samples, best_device(), run.recipe.model.pretrained and not saved)
        if saved:
            trainer.restore(run.folder / runs.STATE)
        for unfinished_write in run.folder.glob(".*.safetensors.*"):
            shutil.rmtree(unfinished_write)
        _continue(run, trainer, protocols_among(validation))
    return run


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
        say("Too few identities can be matched to hold any out, so this run has no validation.")
    return dataset.train, []


def _digest(dataset: Dataset) -> str:
    listing = [(s.path.relative_to(dataset.root).as_posix(), s.identity, s.modality) for s in dataset.train]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _continue(run: Run, trainer: Trainer, validation: list[Protocol]) -> None:
    say(
        f"Training {run.folder} on {trainer.device} in {str(trainer.dtype).removeprefix('torch.')}: "
        f"{len(trainer.pixels)} images of {trainer.sampler.classes} identities, "
        f"{len(run.record.validation_identities)} more held out, steps {trainer.done + 1} to {trainer.steps}."
    )
    log = run.folder / runs.METRICS
    _trim_log(log, trainer.done)
    steps_per_validation = math.ceil(trainer.steps / run.recipe.validations)
    window: list[dict[str, Tensor]] = []
    saved_at, status = time.monotonic(), ""
    repeatable = torch.backends.cudnn.flags(enabled=True, deterministic=True)
    with progress("Training", trainer.steps) as report, repeatable:
        while trainer.done < trainer.steps:
            window.append(trainer.step())
            last = trainer.done == trainer.steps
            milestone = last or trainer.done % steps_per_validation == 0
            if milestone or trainer.done % _STEPS_PER_LOG_LINE == 0:
                line: dict[str, Any] = {"step": trainer.done, "lr": trainer.rate(trainer.done - 1)}
                line |= {name: torch.stack([step[name] for step in window]).mean().item() for name in window[0]}
                window.clear()
                checkpoint = milestone or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                if not math.isfinite(line["loss"]) or (checkpoint and not trainer.is_finite()):
                    raise _diverged(trainer.done)
                if milestone and validation:
                    line["validation"] = _validate(run, trainer, validation[0])
                with log.open("a") as file:
                    file.write(json.dumps(line) + "\n")
                if checkpoint and not last:
                    _save(trainer.state(), run.folder / runs.STATE)
                    saved_at = time.monotonic()
                status = f"loss {line['loss']:.3f}"
            report(trainer.done, status)
    _save(trainer.network.state_dict(), run.folder / runs.WEIGHTS)
    (run.folder / runs.STATE).unlink(missing_ok=True)


def _diverged(step: int) -> ReidError:
    return ReidError(
        f"The loss or the weights became NaN or infinite by step {step}, and nothing from then on was saved. "
        "Train again with a lower optimizer.lr, a longer schedule.warmup or precision=fp32."
    )


def _validate(run: Run, trainer: Trainer, protocol: Protocol) -> dict[str, Any]:
    (scores,) = evaluate(Reference(trainer.network.eval(), run.record.modalities), [protocol])
    trainer.network.train()
    say(f"Step {trainer.done}, validation: rank-1 {scores.rank1:.1%}, mAP {scores.mean_ap:.1%}")
    return asdict(scores)


def _trim_log(log: Path, step: int) -> None:
    """Drop the lines written after the checkpoint at `step`, a half-written one included."""
    lines = log.read_text().splitlines(keepends=True) if log.exists() and step else []
    with staged(log) as draft:
        draft.write_text("".join(x for x in lines if x.endswith("\n") and json.loads(x)["step"] <= step))


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        with staged(path) as draft:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft)
    except (SafetensorError, OSError) as error:
        raise ReidError(f"{path} could not be written ({error}). Free some space, then use --resume.") from error
