"""`reid-fast search`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import (
    BackendChoice,
    BackendOption,
    BlackHot,
    Json,
    ModalityName,
    Model,
    Overwrite,
    color_of,
    modality_of,
)
from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_outputs

if TYPE_CHECKING:
    from reid_fast import Gallery
    from reid_fast.core.types import Vectors
    from reid_fast.data.dataset import Sample


def search(
    model: Model,
    queries: Annotated[list[Path], Argument(help="Person crops, or folders of them.")],
    gallery: Annotated[Path, Option(help="A folder of crops, or a gallery file.")],
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Of the queries.")] = None,
    gallery_modality: Annotated[
        ModalityName | None,
        Option(case_sensitive=False, help="Default: from folders named visible or infrared."),
    ] = None,
    top: Annotated[int, Option(min=1, help="Matches per query.")] = 10,
    sheet: Annotated[Path | None, Option(help="Draw the results into this picture.", dir_okay=False)] = None,
    overwrite: Overwrite = False,
    black_hot: BlackHot = False,
    backend: BackendOption = BackendChoice.auto,
    as_json: Json = False,
) -> None:
    """Rank a folder of crops, or a gallery's people, by similarity to each query."""
    from reid_fast.data.folders import IMAGE_SUFFIXES
    from reid_fast.evaluation import search as searching
    from reid_fast.evaluation.protocols import embed_samples

    paths = [path for query in queries for path in searching.pictures(query)]
    is_gallery_file = gallery.is_file() and gallery.suffix.lower() not in IMAGE_SUFFIXES
    if sheet:
        if is_gallery_file:
            raise ReidError("A sheet shows a folder's pictures, and this is a gallery file. Leave --sheet out.")
        check_outputs([sheet], [model, *paths, *searching.pictures(gallery)], overwrite)
    embedder = reid_fast.load(model, backend.value)
    query_modality, color = modality_of(modality, black_hot), color_of(black_hot)
    query_samples = [searching.as_sample(embedder, path, query_modality, "--modality") for path in paths]
    if is_gallery_file:
        vectors = embed_samples(embedder, query_samples, color)
        with reid_fast.Gallery(gallery, embedder, create=False) as people:
            _print_people(paths, _search_people(people, vectors, query_samples, top), as_json)
        return
    gallery_samples = searching.gallery_samples(embedder, gallery, modality_of(gallery_modality))
    if sheet:
        searching.check_sheet(sheet, query_samples, gallery_samples, top)
    results = searching.search(embedder, query_samples, gallery_samples, top, color)
    if sheet:
        searching.draw_sheet(results, sheet, overwrite=overwrite)
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2, default=str))
        return
    for result in results:
        print(result.query)
        for rank, match in enumerate(result.matches, 1):
            print(f"{rank:4}  {match.score:6.3f}  {match.path}")


def _search_people(gallery: "Gallery", vectors: "Vectors", queries: "list[Sample]", top: int) -> list[list[Any]]:
    """Each query's matches. The queries of one modality are searched for together."""
    matches_by_row: dict[int, list[Any]] = {}
    for modality in {query.modality for query in queries}:
        rows = [row for row, query in enumerate(queries) if query.modality == modality]
        matches_by_row.update(zip(rows, gallery.search(vectors[rows], modality, top), strict=True))
    return [matches_by_row[row] for row in range(len(queries))]


def _print_people(paths: list[Path], found: list[list[Any]], as_json: bool) -> None:
    results = list(zip(paths, found, strict=True))
    if as_json:
        rows = [{"query": str(path), "matches": [match._asdict() for match in matches]} for path, matches in results]
        print(json.dumps(rows, indent=2))
        return
    for path, matches in results:
        print(path)
        for rank, match in enumerate(matches, 1):
            remark = f"  ({match.reason})" if match.reason not in (None, "below threshold") else ""
            print(f"{rank:4}  {match.score:6.3f}  {'accepted' if match.accepted else '-':<8}  {match.name}{remark}")
