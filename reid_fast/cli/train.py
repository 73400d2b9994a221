"""`reid-fast train`, which is also `python -m reid_fast.train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from reid_fast.cli.options import Settings, Steps, overrides_of


def train(
    recipe: Annotated[
        str | None, Option(help="A recipe's name or a TOML file. Default: hff-quick with --data, else demo.")
    ] = None,
    data: Annotated[Path | None, Option(help="The data set. Default: the generated one.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/<recipe>-<time>.")] = None,
    steps: Steps = None,
    settings: Settings = None,
    resume: Annotated[bool, Option("--resume", help="Continue --out, or else the newest run.")] = False,
) -> None:
    """Train a model, and print its run's folder."""
    from reid_fast.training import run as runs
    from reid_fast.training.recipe import load_recipe

    if resume:
        out = out or runs.newest_run(finished=False)
        if runs.has_started(out) or not (recipe or data):  # otherwise the command says enough to start it
            recipe = recipe or str(runs.Run.open(out).folder / runs.RECIPE)
    recipe = recipe or ("hff-quick" if data else "demo")
    resolved = load_recipe(recipe, overrides_of(settings, steps))

    from reid_fast.models.devices import keep_freed_memory
    from reid_fast.training import loop, ranks

    keep_freed_memory()
    with ranks.joined():
        run = (loop.train_or_resume if resume else loop.train)(resolved, data, out or runs.new_folder(recipe))
        if ranks.leads():
            print(run.folder)
