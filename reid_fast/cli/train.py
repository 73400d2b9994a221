"""`reid-fast train`, which is also `python -m reid_fast.train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from reid_fast.cli.options import Settings, Steps, model_folder, overrides_of
from reid_fast.core.errors import ReidError

# A trained edge network, of any size, needs only the shorter of the two recipes' schedules.
_FINETUNING_RECIPES = {"edge": "edge-large"}


def train(
    recipe: Annotated[
        str | None,
        Option(help="A name, a TOML file or detector. Default: edge with --teacher, hff-quick with --data, else demo."),
    ] = None,
    data: Annotated[Path | None, Option(help="The data set. Default: the generated one.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/<recipe>-<time>.")] = None,
    steps: Steps = None,
    settings: Settings = None,
    resume: Annotated[bool, Option("--resume", help="Continue --out, or else the newest run.")] = False,
    teacher: Annotated[
        Path | None,
        Option(callback=model_folder, help="A run, a bundle or starter, for the edge network to learn from."),
    ] = None,
    unlabelled: Annotated[Path | None, Option(help="More crops, of anyone, for the teacher to describe.")] = None,
    finetune: Annotated[
        Path | None, Option(callback=model_folder, help="Start from the weights of a run, a bundle or starter.")
    ] = None,
) -> None:
    """Train a model, and print its run's folder. The recipe detector trains the thermal person detector."""
    import msgspec

    from reid_fast.formats import run as runs
    from reid_fast.formats.bundle import Bundle, is_bundle
    from reid_fast.formats.networks import CONFIGS
    from reid_fast.formats.recipe_files import load_recipe
    from reid_fast.formats.thermal import RECIPE_NAME, is_detector_run

    continues_a_detector = is_detector_run(finetune) or (resume and is_detector_run(out))
    trains_a_detector = recipe.lower() == RECIPE_NAME if recipe else continues_a_detector
    if trains_a_detector:
        if teacher or unlabelled:
            raise ReidError("The detector learns from labelled boxes alone. Leave out --teacher and --unlabelled.")
        from reid_fast.cli.train_detector import train_detector

        overrides = [*(settings or []), *([] if steps is None else [f"steps={steps}"])]
        print(train_detector(data, out, overrides, finetune, resume))
        return
    if resume:
        out = out or runs.newest_run(finished=False)
        can_start_afresh = bool(recipe or data)
        if runs.has_started(out) or not can_start_afresh:
            recipe = recipe or str(runs.Run.open(out).folder / runs.RECIPE)
    if (finetune or teacher) and not (data or resume):
        raise ReidError("--finetune and --teacher need the images to train on. Give them as --data.")
    network = None  # a bundle has its network's settings, but no recipe
    if finetune and is_bundle(finetune):
        network = msgspec.to_builtins(Bundle.open(finetune).network_config)
        recipe = recipe or _FINETUNING_RECIPES.get(network["name"], network["name"])
    elif finetune and not recipe:
        recipe = str(runs.Run.open(finetune).folder / runs.RECIPE)
    recipe = recipe or ("edge" if teacher else "hff-quick" if data else "demo")
    extra = runs.ExtraInputs(*(str(path.resolve()) if path else None for path in (teacher, unlabelled, finetune)))
    overrides = overrides_of(settings, steps)
    resolved = load_recipe(recipe, overrides)
    if network and isinstance(resolved.model, type(CONFIGS[network["name"]])):
        resolved = load_recipe(recipe, overrides, variant={"model": network})

    from reid_fast.models.devices import keep_freed_memory
    from reid_fast.training import loop, ranks

    out = out or runs.new_folder("finetuned" if finetune else recipe)
    keep_freed_memory()
    with ranks.joined():
        run = (loop.train_or_resume if resume else loop.train)(resolved, data, out, extra)
        if ranks.leads():
            print(run.folder)
