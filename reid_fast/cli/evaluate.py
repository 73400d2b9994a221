"""`reid-fast evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import reid_fast
from reid_fast.cli.options import BackendChoice, BackendOption, Json, Model
from reid_fast.core.errors import ReidError


def evaluate(
    model: Model,
    data: Annotated[Path, Option(help="The data set.")],
    protocol: Annotated[str, Option(help="Only the protocols whose names contain this.")] = "",
    rerank: Annotated[bool, Option("--rerank", help="Add rows with k-reciprocal re-ranking.")] = False,
    adapt: Annotated[bool, Option("--adapt", help="Add rows with the model adapted to each camera.")] = False,
    backend: BackendOption = BackendChoice.auto,
    as_json: Json = False,
) -> None:
    """Score a model on a data set's test identities."""
    from reid_fast.data.layouts import read_dataset
    from reid_fast.evaluation import protocols
    from reid_fast.evaluation.adaptation import evaluate_adapted

    embedder = reid_fast.load(model, backend.value)
    known = read_dataset(data, embedder.trial).protocols
    chosen = [each for each in known if protocol.lower() in each.name.lower()]
    if known and not chosen:
        raise ReidError(
            f"No protocol's name contains {protocol!r}. They are: {'; '.join(each.name for each in known)}."
        )
    results = (evaluate_adapted if adapt else protocols.evaluate)(embedder, chosen, rerank)
    if as_json:
        every = [asdict(scores) for scores in results]
        print(json.dumps({**every[0], "backend": embedder.backend, "protocols": every}, indent=2))
        return
    width = max(len(scores.protocol) for scores in results)
    columns = "rank-1", "rank-5", "rank-10", "rank-20", "mAP", "mINP", "queries"
    print(f"{'protocol':<{width}}" + "".join(f"{column:>9}" for column in columns))
    for s in results:
        figures = s.rank1, s.rank5, s.rank10, s.rank20, s.mean_ap, s.mean_inp
        print(f"{s.protocol:<{width}}" + "".join(f"{100 * figure:9.1f}" for figure in figures) + f"{s.queries:9}")
