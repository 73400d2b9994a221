"""Writing a record's review: the page, and its positions as GeoJSON."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.overwrite import check_outputs, is_stream
from reid_fast.formats.record import DATABASE, GEOJSON, JOURNAL, PAGE, Interval
from reid_fast.onboard.record.history import histories_of, rank
from reid_fast.onboard.record.page import Page
from reid_fast.onboard.record.reader import Record

MAX_TRACKS = 20_000  # beyond which a browser would need gigabytes


def write_review(folder: Path, out: Path | None = None, overwrite: bool = False) -> list[Path]:
    """Write the page and, if the record has positions, a .geojson beside it. Both are private. Returns their paths.

    Args:
        folder: The record.
        out: The page's file. The default is review.html in the record.
        overwrite: Whether existing files may be replaced.
    """
    page = out or folder / PAGE
    if page.is_dir():
        raise ReidError(f"{page} is a folder. Name a file for the page, such as {page / PAGE}.")
    with Record(folder) as record:
        intervals = list(record.intervals().values())
        located = [interval for interval in intervals if interval.fix.latitude is not None]
        geojson = page.with_suffix(Path(GEOJSON).suffix) if located and not is_stream(page) else None
        check_outputs([page, geojson], [folder / DATABASE, folder / JOURNAL], overwrite)
        histories = histories_of(intervals)
        if len(histories) > MAX_TRACKS:
            raise ReidError(
                f"{folder} has {len(histories):,} tracks, and a page holds {MAX_TRACKS:,}. "
                "Search it with a photo, or record the video in parts with --start and --end."
            )
        _write_private(page, Page(record, record.legs(), rank(histories)).parts(), overwrite)
    if geojson is None:
        return [page]
    _write_private(geojson, _geojson(located), overwrite)
    return [page, geojson]


def _write_private(path: Path, parts: Iterable[str], overwrite: bool) -> None:
    with staged(path, overwrite) as draft:
        draft.touch(0o600)
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(parts)


def _geojson(intervals: list[Interval]) -> Iterator[str]:
    """A point for each interval, one to a line."""
    yield '{"type": "FeatureCollection", "features": ['
    for place, interval in enumerate(intervals):
        properties = {
            "position_of": "drone",
            "track": interval.track,
            "name": interval.name,
            "basis": interval.basis,
            "nearest": interval.nearest,
            "score": interval.score and round(interval.score, 4),
            "cameras": ", ".join(interval.boxes),
            "start": round(interval.start, 3),
            "end": round(interval.end, 3),
            "clock": interval.fix.clock,
        }
        point = {"type": "Point", "coordinates": [interval.fix.longitude, interval.fix.latitude]}
        yield (
            ("," if place else "") + "\n" + json.dumps({"type": "Feature", "geometry": point, "properties": properties})
        )
    yield "\n]}\n"
