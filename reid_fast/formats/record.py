"""A record: the folder in which a flight's tracks are kept, and the rows of its database."""

import os
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import already_exists, is_taken
from reid_fast.core.types import Modality
from reid_fast.formats.database import Schema

DATABASE, JOURNAL, PAGE, GEOJSON = "record.sqlite", "record.sqlite-journal", "review.html", "review.geojson"
VECTOR_TYPE = "<f2"  # half precision changes a cosine in its fourth decimal
_APPLICATION_BYTES = slice(68, 72)  # of an SQLite file's header

RECORD = Schema(
    noun="record",
    application=b"reir",
    format=1,
    statements=(
        "CREATE TABLE about (model TEXT, checksum TEXT, dimension INTEGER, video TEXT, complete INTEGER)",
        "CREATE TABLE flight (start REAL, end REAL, clock TEXT, latitude REAL, longitude REAL)",
        """CREATE TABLE intervals (id INTEGER PRIMARY KEY, track INTEGER, start REAL, end REAL, name TEXT, basis TEXT,
        nearest TEXT, score REAL, reason TEXT, clock TEXT, latitude REAL, longitude REAL)""",
        "CREATE TABLE boxes (interval INTEGER, modality TEXT, x1 REAL, y1 REAL, x2 REAL, y2 REAL)",
        "CREATE TABLE vectors (interval INTEGER, modality TEXT, vector BLOB)",
        """CREATE TABLE crops (id INTEGER PRIMARY KEY, track INTEGER, modality TEXT, name TEXT, time REAL, quality REAL,
        vector BLOB, jpeg BLOB)""",
        "CREATE TABLE former_ids (id INTEGER PRIMARY KEY, track INTEGER)",  # of tracks merged into another
        "CREATE INDEX intervals_by_track ON intervals (track)",
        "CREATE INDEX crops_by_track ON crops (track)",
    ),
    command="reid-fast track --record",
)


class About(NamedTuple):
    """What made the record."""

    model: str  # the name of its folder
    checksum: str  # of its weights
    dimension: int
    video: str | None  # the name of the file, if the source was one
    complete: bool  # False while it is being written, after a kill, and if a write failed


class Fix(NamedTuple):
    """When something was seen, and where the drone was then. Each is None where it is not known."""

    clock: str | None = None  # ISO 8601. A drone's own clock has no time zone
    latitude: float | None = None  # in degrees
    longitude: float | None = None


class Leg(NamedTuple):
    """About a second of the flight, whether or not anyone was in view. Times are the video's, in seconds."""

    start: float
    end: float
    fix: Fix  # at `start`


class Interval(NamedTuple):
    """One track's sightings within a leg, under one name or none."""

    track: int
    start: float
    end: float
    name: str | None
    basis: str | None
    nearest: str | None  # this and the next two are from the frame with the highest score
    score: float | None
    reason: str | None
    fix: Fix  # at `start`
    # The last box in each camera that saw the person, as shares of the picture's width and height.
    boxes: dict[Modality, tuple[float, float, float, float]]


class Crop(NamedTuple):
    """One of the best pictures of a track."""

    track: int
    modality: Modality
    name: str | None  # that the track had at the time
    time: float
    quality: float  # which has meaning only beside that of the track's other crops
    vector: bytes
    jpeg: bytes | None  # None if the frame was on the GPU


def is_record(folder: Path) -> bool:
    """Whether the folder holds a record. One whose writer was killed at the very start has an empty database."""
    if not (folder / DATABASE).is_file():
        return False
    with (folder / DATABASE).open("rb") as file:
        header = file.read(_APPLICATION_BYTES.stop)
    return not header or header[_APPLICATION_BYTES] == RECORD.application


def record_files(folder: Path) -> list[Path]:
    """Every file that a record may have, which are those that a new one in its place deletes."""
    return [folder / name for name in (GEOJSON, PAGE, JOURNAL, DATABASE)]


def check_record_folder(folder: Path, overwrite: bool) -> None:
    """Refuse a place where a new record would destroy something or lie among other files. Call it before slow work.

    Args:
        folder: Where the record is to be. It may be missing or empty.
        overwrite: Whether an earlier record there may be replaced.
    """
    if is_taken(folder) and not is_record(folder):
        raise ReidError(
            f"{folder} exists and is not a record, so it is left alone, even with --overwrite. "
            "Name a new or empty folder."
        )
    if is_taken(folder) and not overwrite:
        raise already_exists(folder)
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ReidError(f"{folder} cannot be written, as {nearest} is a file or is read-only. Choose another name.")
