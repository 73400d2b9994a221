"""Gathering about a second of a flight in memory, and adding it to the record's database."""

import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from reid_fast.core.types import Color, Modality, Pixels, Vectors
from reid_fast.formats.record import VECTOR_TYPE, Fix
from reid_fast.onboard.record.crops import CROPS_KEPT, least_useful, pixels_of, quality_of, to_jpeg
from reid_fast.onboard.tracking.results import Box, Sighting, Track, View

_LONGEST_MERGED = 6.0  # seconds: a little more than a tracker takes to recognise a return
_KEPT_CROPS = "SELECT id, time, quality FROM crops WHERE track = ? AND modality = ? AND name IS ?"


class _InOneCamera:
    """What one camera saw during an interval: the last box, the mean vector, and the best crop."""

    box: Box  # as shares of the picture's width and height
    best_vector: Vectors
    best_pixels: Pixels | None
    best_color: Color
    best_time: float

    def __init__(self) -> None:
        self.vector_sum: Vectors | None = None  # each weighted by its crop's quality
        self.best_quality = 0.0

    def add(self, time: float, sighting: Sighting, view: View) -> None:
        (x1, y1, x2, y2), (height, width) = sighting.box, view.pixels.shape[:2]
        self.box = x1 / width, y1 / height, x2 / width, y2 / height
        if sighting.vector is None:
            return
        quality = quality_of(sighting, view)
        weighted = quality * sighting.vector
        self.vector_sum = weighted if self.vector_sum is None else self.vector_sum + weighted
        if quality > self.best_quality:
            pixels = pixels_of(sighting, view)
            self.best_pixels = None if pixels is None else pixels.copy()  # the caller may use its frame again
            self.best_quality, self.best_time = quality, time
            self.best_vector, self.best_color = sighting.vector.copy(), view.color


@dataclass
class _OpenInterval:
    start: float
    end: float
    fix: Fix
    best: Track  # in the frame with the highest score
    cameras: dict[Modality, _InOneCamera] = field(default_factory=dict)


class OpenLeg:
    """A leg that frames are still being added to.

    Args:
        start: The time of its first frame.
        fix: The clock and the drone's position then.
    """

    def __init__(self, start: float, fix: Fix) -> None:
        self.start = self.end = start
        self._fix = fix
        self._intervals: dict[tuple[int, str | None, str | None], _OpenInterval] = {}  # by id, name and basis
        self._merges: list[tuple[int, int]] = []  # an id that ended, and the one under which its person went on

    def add(self, time: float, fix: Fix, tracks: list[Track], views: Mapping[Modality, View]) -> None:
        """Take in one frame. A track that is only predicted was not seen, and is left out."""
        self.end = time
        self._merges += [merge for view in views.values() for merge in view.merged.items()]
        for track in tracks:
            for modality, view in views.items():
                if sighting := view.sightings.get(track.id):
                    cameras = self._extend(track, time, fix).cameras
                    cameras.setdefault(modality, _InOneCamera()).add(time, sighting, view)

    def _extend(self, track: Track, time: float, fix: Fix) -> _OpenInterval:
        key = track.id, track.name, track.basis
        interval = self._intervals.setdefault(key, _OpenInterval(time, time, fix, track))
        interval.end = time
        if track.score is not None and (interval.best.score is None or track.score > interval.best.score):
            interval.best = track
        return interval

    def write(self, db: sqlite3.Connection) -> None:
        """Add the leg's rows, within the caller's transaction."""
        db.execute("INSERT INTO flight VALUES (?, ?, ?, ?, ?)", (self.start, self.end, *self._fix))
        for interval in self._intervals.values():
            track = interval.best
            naming = track.name, track.basis, track.nearest, track.score, track.reason
            row = db.execute(
                "INSERT INTO intervals VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (track.id, interval.start, interval.end, *naming, *interval.fix),
            ).lastrowid
            for modality, seen in interval.cameras.items():
                db.execute("INSERT INTO boxes VALUES (?, ?, ?, ?, ?, ?)", (row, modality, *seen.box))
                if seen.vector_sum is not None:
                    db.execute("INSERT INTO vectors VALUES (?, ?, ?)", (row, modality, _unit_blob(seen.vector_sum)))
                    _offer_crop(db, track, modality, seen)
        for former, track_id in self._merges:
            _merge(db, former, track_id)


def _merge(db: sqlite3.Connection, former: int, track: int) -> None:
    """Make a short track part of the one that it turned out to be. A long one stays apart, in case that is wrong."""
    (seconds,) = db.execute("SELECT max(end) - min(start) FROM intervals WHERE track = ?", (former,)).fetchone()
    if seconds is None or seconds > _LONGEST_MERGED:
        return
    for table in ("intervals", "crops", "former_ids"):
        db.execute(f"UPDATE {table} SET track = ? WHERE track = ?", (track, former))
    db.execute("INSERT OR REPLACE INTO former_ids VALUES (?, ?)", (former, track))
    for modality, name in db.execute("SELECT DISTINCT modality, name FROM crops WHERE track = ?", (track,)).fetchall():
        while len(kept := db.execute(_KEPT_CROPS, (track, modality, name)).fetchall()) > CROPS_KEPT:
            rows, times, qualities = zip(*kept, strict=True)
            db.execute("DELETE FROM crops WHERE id = ?", (rows[least_useful(times, qualities)],))


def _offer_crop(db: sqlite3.Connection, track: Track, modality: Modality, seen: _InOneCamera) -> None:
    """Store the interval's best crop if it earns a place. Its rivals are in the database, so memory does not grow."""
    key = track.id, modality, track.name
    kept = db.execute(_KEPT_CROPS, key)
    rows, times, qualities = zip(*kept, (None, seen.best_time, seen.best_quality), strict=True)
    if len(rows) > CROPS_KEPT:
        dropped = rows[least_useful(times, qualities)]
        if dropped is None:
            return
        db.execute("DELETE FROM crops WHERE id = ?", (dropped,))
    jpeg = None if seen.best_pixels is None else to_jpeg(seen.best_pixels, modality, seen.best_color)
    db.execute(
        "INSERT INTO crops VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
        (*key, seen.best_time, seen.best_quality, _unit_blob(seen.best_vector), jpeg),
    )


def _unit_blob(vector: Vectors) -> bytes:
    return (vector / (np.linalg.norm(vector) or 1)).astype(VECTOR_TYPE).tobytes()
