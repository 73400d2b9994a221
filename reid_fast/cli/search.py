"""`reid-fast search`."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import (
    BackendChoice,
    BackendOption,
    BlackHot,
    DetectorFamily,
    Json,
    ModalityName,
    Model,
    Overwrite,
    Tiles,
    color_of,
    modality_of,
)
from reid_fast.cli.photos import BoxTexts, DetectorFile, PersonClass, PhotoOptions, PickTexts, crops_of
from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_outputs

if TYPE_CHECKING:
    from reid_fast import Gallery
    from reid_fast.core.types import Color, Modality, Pixels, Vectors
    from reid_fast.embedder import Embedder
    from reid_fast.evaluation.search import QueryResult
    from reid_fast.evaluation.sheet import Tile
    from reid_fast.onboard.record.reader import Record
    from reid_fast.onboard.record.search import TrackMatch


class _Queries(NamedTuple):
    """The pictures to look for, with an entry or a row for each."""

    paths: list[Path]
    modalities: "list[Modality]"
    crops: "list[Path | Pixels]"  # the file itself, or the person who was cut out of it
    vectors: "Vectors"

    def tile(self, row: int) -> "Tile":
        from reid_fast.evaluation.sheet import file_tile

        return file_tile(self.paths[row], "query")._replace(picture=self.crops[row])


def search(
    model: Model,
    queries: Annotated[list[Path], Argument(help="Person crops or photos, or folders of them.")],
    gallery: Annotated[Path, Option(help="A folder of crops, a gallery file, or a flight's record.")],
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Of the queries.")] = None,
    gallery_modality: Annotated[
        ModalityName | None,
        Option(case_sensitive=False, help="Default: from folders named visible or infrared; in a record, both."),
    ] = None,
    top: Annotated[int, Option(min=1, help="Matches per query, and in a record per camera.")] = 10,
    sheet: Annotated[Path | None, Option(help="Draw the results into this picture.", dir_okay=False)] = None,
    overwrite: Overwrite = False,
    detector: DetectorFile = None,
    box: BoxTexts = None,
    pick: PickTexts = None,
    tiles: Tiles = 1,
    detector_family: DetectorFamily = None,
    person_class: PersonClass = None,
    black_hot: BlackHot = False,
    backend: BackendOption = BackendChoice.auto,
    as_json: Json = False,
) -> None:
    """Rank a folder of crops, a gallery's people or a record's tracks by similarity to each query."""
    from reid_fast.core.types import MODALITIES
    from reid_fast.data.folders import IMAGE_SUFFIXES, require_images
    from reid_fast.evaluation.search import gallery_samples, rank_images
    from reid_fast.evaluation.sheet import check_sheet, draw_tiles, match_tiles
    from reid_fast.formats.record import DATABASE, is_record
    from reid_fast.onboard.record.reader import Record

    paths = [path for query in queries for path in require_images(query)]
    is_gallery_file = gallery.is_file() and gallery.suffix.lower() not in IMAGE_SUFFIXES
    if sheet:
        if is_gallery_file:
            raise ReidError("A sheet shows a folder's pictures, and this is a gallery file. Leave --sheet out.")
        searched = [gallery / DATABASE] if is_record(gallery) else require_images(gallery)
        check_outputs([sheet], [model, detector, *paths, *searched], overwrite)
    embedder = reid_fast.load(model, backend.value)
    modalities = [embedder.modality_of([path], modality_of(modality, black_hot), "--modality") for path in paths]
    options = PhotoOptions(detector, box or (), pick or (), backend.value, tiles, person_class, detector_family)
    color, searched_modality = color_of(black_hot), modality_of(gallery_modality)
    photo_options = options if options.finds_people else None

    if is_gallery_file:
        embedded = _embed(embedder, paths, modalities, color, photo_options)
        with reid_fast.Gallery(gallery, embedder, create=False) as people:
            _print_people(paths, _search_people(people, embedded, top), as_json)
    elif is_record(gallery):
        cameras = (searched_modality,) if searched_modality else MODALITIES
        if sheet:
            check_sheet(sheet, len(paths) * len(cameras), top)
        with Record(gallery) as record:
            record.require_weights_of(embedder)
            embedded = _embed(embedder, paths, modalities, color, options)
            found = _search_tracks(record, embedded, cameras, top)
            if sheet:
                draw_tiles(_track_tiles(record, embedded, found), sheet, overwrite, private=True)
        _print_tracks(paths, found, as_json)
    else:
        samples = gallery_samples(embedder, gallery, searched_modality)
        if sheet:
            check_sheet(sheet, len(paths), min(top, len(samples)))
        embedded = _embed(embedder, paths, modalities, color, photo_options)
        results = rank_images(embedder, paths, embedded.vectors, samples, top)
        if sheet:
            rows = [[embedded.tile(row), *match_tiles(result)] for row, result in enumerate(results)]
            draw_tiles(rows, sheet, overwrite)
        _print_images(results, as_json)


def _embed(
    model: "Embedder", paths: list[Path], modalities: "list[Modality]", color: "Color", options: PhotoOptions | None
) -> _Queries:
    """With `options`, the person is found in each picture, as for `gallery add`. Without, each is taken for a crop."""
    from reid_fast.data.dataset import Sample
    from reid_fast.evaluation.protocols import embed_samples

    if options is None:
        samples = [Sample(path, "", modality=own, camera=0) for path, own in zip(paths, modalities, strict=True)]
        return _Queries(paths, modalities, list(paths), embed_samples(model, samples, color))
    crops = crops_of(paths, modalities, color, options)
    return _Queries(paths, modalities, crops, model.embed(crops, modalities, color))


def _print_images(results: "list[QueryResult]", as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2, default=str))
        return
    for result in results:
        print(result.query)
        for rank, match in enumerate(result.matches, 1):
            print(f"{rank:4}  {match.score:6.3f}  {match.path}")


def _search_people(gallery: "Gallery", queries: _Queries, top: int) -> list[list[Any]]:
    """Each query's matches. The queries of one modality are searched for together."""
    matches_by_row: dict[int, list[Any]] = {}
    for modality in set(queries.modalities):
        rows = [row for row, own in enumerate(queries.modalities) if own == modality]
        matches_by_row.update(zip(rows, gallery.search(queries.vectors[rows], modality, top), strict=True))
    return [matches_by_row[row] for row in range(len(queries.paths))]


def _print_json(paths: list[Path], found: list[list[Any]]) -> None:
    results = zip(paths, found, strict=True)
    rows = [{"query": str(path), "matches": [match._asdict() for match in matches]} for path, matches in results]
    print(json.dumps(rows, indent=2))


def _print_people(paths: list[Path], found: list[list[Any]], as_json: bool) -> None:
    if as_json:
        _print_json(paths, found)
        return
    for path, matches in zip(paths, found, strict=True):
        print(path)
        for rank, match in enumerate(matches, 1):
            remark = f"  ({match.reason})" if match.reason not in (None, "below threshold") else ""
            print(f"{rank:4}  {match.score:6.3f}  {'accepted' if match.accepted else '-':<8}  {match.name}{remark}")


def _search_tracks(
    record: "Record", queries: _Queries, cameras: "Sequence[Modality]", top: int
) -> "list[list[TrackMatch]]":
    """Each query's matches, with those in its own modality first, as they are the stronger evidence."""
    from reid_fast.onboard.record.search import search_record

    found = search_record(record, queries.vectors, cameras, top)
    return [
        sorted(matches, key=lambda match: match.modality != own)
        for matches, own in zip(found, queries.modalities, strict=True)
    ]


def _track_tiles(record: "Record", queries: _Queries, found: "list[list[TrackMatch]]") -> "list[list[Tile]]":
    """A row for each query and camera. A track is shown by its crop that is closest in time to the match."""
    from reid_fast.evaluation.sheet import Tile
    from reid_fast.onboard.record.crops import from_jpeg
    from reid_fast.onboard.record.wording import video_time

    def tile(rank: int, match: "TrackMatch") -> Tile:
        crops = [crop for crop in record.crops(match.track) if crop.modality == match.modality]
        jpeg = min(crops, key=lambda crop: abs(crop.time - match.time)).jpeg
        captions = f"track {match.track}", video_time(match.time)
        return Tile(from_jpeg(jpeg) if jpeg else None, f"#{rank}  {match.score:.2f}", captions)

    rows = []
    for row, matches in enumerate(found):
        for in_one_camera in _by_camera(matches).values() or [[]]:
            rows.append([queries.tile(row), *itertools.starmap(tile, enumerate(in_one_camera, 1))])
    return rows


def _by_camera(matches: "list[TrackMatch]") -> "dict[Modality, list[TrackMatch]]":
    return {camera: list(own) for camera, own in itertools.groupby(matches, key=lambda match: match.modality)}


def _print_tracks(paths: list[Path], found: "list[list[TrackMatch]]", as_json: bool) -> None:
    from reid_fast.formats.record import Fix
    from reid_fast.onboard.record.wording import clock_time, position, video_time

    if as_json:
        _print_json(paths, found)
        return
    for path, matches in zip(paths, found, strict=True):
        if not matches:
            print(f"{path}: the record has no tracks to compare it with.")
        for camera, in_one_camera in _by_camera(matches).items():
            print(f"{path}, in the {camera} camera")
            for rank, match in enumerate(in_one_camera, 1):
                fix = Fix(match.clock, match.drone_latitude, match.drone_longitude)
                place, name = position(fix), match.name
                details = (
                    video_time(match.time),
                    clock_time(fix),
                    place and f"drone at {place}",
                    name and f"named {name}",
                )
                print(f"{rank:4}  {match.score:6.3f}  track {match.track:<5} " + "  ".join(filter(None, details)))
