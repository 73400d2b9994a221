"""`reid-fast demo`, which `make demo` runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

import reid_fast
from reid_fast.cli.build import build, default_bundle
from reid_fast.cli.evaluate import evaluate
from reid_fast.cli.train import train

_QUERIES = 5
_MATCHES_PER_QUERY = 8


def demo(
    data: Annotated[Path | None, Option(help="The data set. Default: the generated one.")] = None,
    recipe: Annotated[str, Option(help="A recipe's name, or a TOML file.")] = "demo",
) -> None:
    """Train briefly, build an engine, check parity, score it, draw a search, and track a clip in which night falls."""
    from reid_fast.data.generated import generated_set
    from reid_fast.data.layouts import read_dataset
    from reid_fast.evaluation.protocols import require_matchable, samples_of
    from reid_fast.evaluation.search import search
    from reid_fast.evaluation.sheet import draw_sheet
    from reid_fast.formats.run import new_folder
    from reid_fast.onboard.demo import track_generated_clip
    from reid_fast.onboard.record.review import write_review

    dataset = read_dataset(data or generated_set())
    require_matchable(dataset.protocols)
    run = new_folder(recipe)
    hold_out_enough_for_a_threshold = ["validation=0.2"] if recipe == "demo" else None
    train(recipe, data, run, settings=hold_out_enough_for_a_threshold)
    bundle = default_bundle(run, "fp16")
    build(run, fp16=True, out=bundle)
    evaluate(bundle, data or dataset.root)

    trial = dataset.protocols[0].trials[0]
    query_of_person = {sample.identity: sample for sample in trial.query}
    queries = list(query_of_person.values())[:_QUERIES]
    gallery = [sample for sample in trial.gallery if sample not in queries]
    model, sheet = reid_fast.load(bundle), run / "search.png"
    results = search(model, queries, gallery, _MATCHES_PER_QUERY)
    draw_sheet(results, sheet, {sample.path: sample.identity for sample in (*queries, *gallery)})
    print(f"Search results: {sheet}")

    video, record = run / "clip.mp4", run / "record"
    print(track_generated_clip(model, samples_of(dataset.protocols), video, record))
    print(f"Tracked clip: {video}")
    print(f"Review page: {write_review(record)[0]}")
