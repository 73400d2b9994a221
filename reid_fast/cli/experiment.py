"""`reid-fast experiment`."""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.cli.options import Json, Settings, Steps, overrides_of
from reid_fast.core.errors import ReidError


def experiment(
    name: Annotated[str | None, Argument(help="An experiment or a TOML file. Leave it out to list them.")] = None,
    data: Annotated[Path | None, Option(help="The data set.")] = None,
    out: Annotated[Path | None, Option(help="The runs' folder. Default: runs/<experiment>-<data>.")] = None,
    base: Annotated[str | None, Option(help="Build the variants on this recipe, such as hff-quick.")] = None,
    seeds: Annotated[int, Option(min=1, max=100, help="Runs per variant and trial.")] = 1,
    trials: Annotated[int | None, Option(min=1, help="How many of RegDB's splits. Default: all ten.")] = None,
    steps: Steps = None,
    settings: Settings = None,
    validation: Annotated[bool, Option("--validation", help="Score on validation identities, for tuning.")] = False,
    as_json: Json = False,
) -> None:
    """Train and score a family of recipes, and print the table. Run it again to continue."""
    from msgspec.structs import replace

    from reid_fast.formats.recipe_files import EXPERIMENTS, load_experiment

    if name is None:
        for path in sorted(EXPERIMENTS.glob("*.toml")):
            print(f"{path.stem:<22}{load_experiment(path.stem).title}")
        return
    family = load_experiment(name)
    if data is None:
        raise ReidError("An experiment needs a data set. Give one with --data.")

    from reid_fast.formats.run import RUNS
    from reid_fast.models.devices import keep_freed_memory
    from reid_fast.training import ranks
    from reid_fast.training.experiment import FIGURES, run_experiment

    keep_freed_memory()
    out = out or RUNS / f"{Path(name).stem}-{data.resolve().stem}"
    with ranks.joined():
        chosen = replace(family, base=base or family.base)
        rows = run_experiment(chosen, data, out, overrides_of(settings, steps), seeds, trials, validation)
    if as_json and rows:
        print(json.dumps([asdict(row) for row in rows], indent=2))
        return
    for protocol, group in groupby(rows, lambda row: row.protocol):
        print(f"\n{family.title}; {protocol}\n\n| Variant | Runs | Rank-1 | Rank-10 | Rank-20 | mAP | mINP |")
        print("|---" * 7 + "|")
        for row in group:
            cells = [
                f"{100 * row.mean[f]:.1f}" + (f" ± {100 * row.deviation[f]:.1f}" if row.deviation else "")
                for f in FIGURES
            ]
            print(f"| {row.variant} | {row.runs} | {' | '.join(cells)} |")
