"""`reid-fast train`, which is also `python -m reid_fast.train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from reid_fast.errors import ReidError


def train(
    recipe: Annotated[
        str | None,
        Option(help="hff, hff-quick, demo or a TOML file. Default: hff-quick with --data, else demo."),
    ] = None,
    data: Annotated[Path | None, Option(help="The data set. Default: the generated one.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/<recipe>-<time>.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue --out, or else the newest run.")] = False,
) -> None:
    """Train a model, and print its run's folder."""
    from reid_fast.models.devices import keep_freed_memory
    from reid_fast.training import loop
    from reid_fast.training import run as runs
    from reid_fast.training.recipe import load_recipe

    keep_freed_memory()
    overrides = [*(settings or []), *([f"schedule.steps={steps}"] if steps else [])]
    if resume:
        run = runs.Run.open(out or runs.newest_run(finished=False))
        if load_recipe(recipe or run.folder / runs.RECIPE, overrides) != run.recipe:
            raise ReidError(
                f"{run.folder} was started with other settings. Resume it without --recipe, --set "
                "and --steps, or start a new run."
            )
        loop.resume(run, data)
    else:
        recipe = recipe or ("hff-quick" if data else "demo")
        run = loop.train(load_recipe(recipe, overrides), data, out or runs.new_folder(recipe))
    print(run.folder)
