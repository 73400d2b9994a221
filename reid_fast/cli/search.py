"""`reid-fast search`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import Backend, BackendName, Json, ModalityName, Model


def search(
    model: Model,
    queries: Annotated[list[Path], Argument(help="Person crops, or folders of them.")],
    gallery: Annotated[Path, Option(help="The folder of crops to search.")],
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Of the queries.")] = None,
    gallery_modality: Annotated[
        ModalityName | None,
        Option(case_sensitive=False, help="Default: from folders named visible or infrared."),
    ] = None,
    top: Annotated[int, Option(min=1, help="Matches per query.")] = 10,
    sheet: Annotated[Path | None, Option(help="Draw the results into this picture.")] = None,
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Rank a folder of crops by similarity to each query."""
    from reid_fast.evaluation import search as searching
    from reid_fast.evaluation.sheet import check_sheet, draw_sheet

    paths = [path for query in queries for path in searching.pictures(query)]
    embedder = reid_fast.load(model, backend.value)
    asked = [searching.as_sample(embedder, path, modality.value if modality else None, "--modality") for path in paths]
    known = searching.gallery_samples(embedder, gallery, gallery_modality.value if gallery_modality else None)
    if sheet:
        check_sheet(sheet, asked, known, top)
    results = searching.search(embedder, asked, known, top)
    if sheet:
        draw_sheet(results, sheet)
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2, default=str))
        return
    for result in results:
        print(result.query)
        for rank, match in enumerate(result.matches, 1):
            print(f"{rank:4}  {match.score:6.3f}  {match.path}")
