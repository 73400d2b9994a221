"""Running a family of recipes over seeds and data splits. Finished runs are kept and not trained again."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.data.layouts import read_dataset
from reid_fast.evaluation.protocols import evaluate, require_matchable
from reid_fast.formats.recipe import Experiment
from reid_fast.formats.recipe_files import load_recipe, parse_override
from reid_fast.formats.run import METRICS, Run
from reid_fast.runtime.load import load
from reid_fast.training import ranks
from reid_fast.training.loop import train_or_resume

FIGURES = ("rank1", "rank10", "rank20", "mean_ap", "mean_inp")


@dataclass(frozen=True)
class Row:
    """One variant under one protocol. `deviation` is the sample standard deviation, and None for a single run."""

    protocol: str
    variant: str
    runs: int
    mean: dict[str, float]
    deviation: dict[str, float] | None


def run_experiment(
    experiment: Experiment,
    data: Path,
    out: Path,
    overrides: Sequence[str],
    seeds: int,
    trials: int | None,
    on_validation: bool,
) -> list[Row]:
    """Train and score every variant, and give a row for each protocol and variant.

    Args:
        experiment: The variants and their base recipe.
        data: The data set's folder.
        out: The folder under which the runs are kept.
        overrides: KEY=VALUE settings for every variant.
        seeds: Runs per variant and trial.
        trials: How many of the data set's splits to use. None stands for all.
        on_validation: Score on the held-out training identities, and leave the test set unopened.
    """
    dataset = read_dataset(data)
    if trials and trials > dataset.splits:
        raise ReidError(f"{data} has {dataset.splits} split(s), not {trials}. Use --seeds to repeat runs on one.")
    if not on_validation:
        require_matchable(dataset.protocols)
    # Every recipe is resolved before any is trained, so that a mistake in the last one costs nothing.
    plan = [
        (name, load_recipe(experiment.base, [*overrides, f"trial={trial}", f"seed={seed}"], variant))
        for (name, variant), trial, seed in product(
            experiment.variants.items(), range(1, (trials or dataset.splits) + 1), range(seeds)
        )
    ]
    overridden = {parse_override(text)[0] for text in overrides}
    fixed = overridden & experiment.varied_keys
    if fixed:
        raise ReidError(f"The experiment varies {min(fixed)}, so --set would make its variants alike. Leave it out.")

    results: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for name, recipe in plan:
        folder = out / re.sub(r"[^\w+=,-]", "_", name) / f"trial{recipe.trial}-seed{recipe.seed}"
        run = train_or_resume(recipe, data, folder)
        if ranks.leads():
            for scores in [_validation_scores(run)] if on_validation else _test_scores(run, data):
                results.setdefault((scores["protocol"], name), []).append(scores)
    protocols = list(dict.fromkeys(protocol for protocol, _ in results))
    return [_row(*key, results[key]) for key in product(protocols, experiment.variants)]


def _validation_scores(run: Run) -> dict[str, Any]:
    last = json.loads((run.folder / METRICS).read_text().splitlines()[-1])
    if "validation" not in last:
        raise ReidError(f"{run.folder} held no identities out. Set validation above 0, in a new --out.")
    return last["validation"] | {"protocol": f"validation identities, {last['validation']['protocol']}"}


def _test_scores(run: Run, data: Path) -> list[dict[str, Any]]:
    return [asdict(s) for s in evaluate(load(run.folder), read_dataset(data, run.recipe.trial).protocols)]


def _row(protocol: str, variant: str, runs: list[dict[str, Any]]) -> Row:
    values = {name: [scores[name] for scores in runs] for name in FIGURES}
    deviation = {name: float(np.std(values[name], ddof=1)) for name in FIGURES} if len(runs) > 1 else None
    return Row(protocol, variant, len(runs), {name: float(np.mean(values[name])) for name in FIGURES}, deviation)
