"""`reid-fast demo`, which `make demo` runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

import reid_fast
from reid_fast.cli.build import build, default_bundle
from reid_fast.cli.evaluate import evaluate
from reid_fast.cli.train import train

_QUERIES, _MATCHES = 5, 8


def demo(
    data: Annotated[Path | None, Option(help="The data set. Default: the generated one.")] = None,
    recipe: Annotated[str, Option(help="A recipe's name, or a TOML file.")] = "demo",
) -> None:
    """Train briefly, build an engine, check parity, score it, draw a search, and track a generated clip."""
    from reid_fast.data.generated import generated_set
    from reid_fast.data.layouts import read_dataset
    from reid_fast.evaluation.protocols import require_matchable, samples_of
    from reid_fast.evaluation.search import draw_sheet, search
    from reid_fast.formats.run import new_folder
    from reid_fast.onboard.demo import track_generated_clip

    dataset = read_dataset(data or generated_set())
    require_matchable(dataset.protocols)
    run = new_folder(recipe)
    bundle, sheet = default_bundle(run, "fp16"), run / "search.png"
    train(recipe, data, run, settings=["validation=0.2"] if recipe == "demo" else None)  # enough people for a threshold
    build(run, fp16=True, out=bundle)
    evaluate(bundle, data or dataset.root)

    trial = dataset.protocols[0].trials[0]
    queries = list({sample.identity: sample for sample in trial.query}.values())[:_QUERIES]
    gallery = [sample for sample in trial.gallery if sample not in queries]
    model, video = reid_fast.load(bundle), run / "clip.mp4"
    results = search(model, queries, gallery, _MATCHES)
    draw_sheet(results, sheet, {sample.path: sample.identity for sample in (*queries, *gallery)})
    print(f"Search results: {sheet}")
    print(track_generated_clip(model, samples_of(dataset.protocols), video), f"Tracked clip: {video}", sep="\n")
