"""The people whom a model should recognise."""

import difflib
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Color, Modality, Pixels, Vectors
from reid_fast.core.vectors import unit
from reid_fast.data.preprocess import ImageSource, as_pixels, to_intensity
from reid_fast.embedder import Embedder
from reid_fast.formats.calibration import Calibration, Threshold
from reid_fast.formats.database import Database, storable_name
from reid_fast.formats.gallery import GALLERY
from reid_fast.onboard.gallery.names import canonical_name, valid_name
from reid_fast.onboard.gallery.snapshot import Match, Snapshot, VectorIndex
from reid_fast.runtime.adapted import why_incomparable

_ROWS_PER_READ, _CROPS_PER_READ = 4096, 64


class Entry(NamedTuple):
    """An enrolled person, with their numbers of vectors in each modality and of stored crops."""

    name: str
    visible: int
    infrared: int
    crops: int


class Gallery:
    """One SQLite file, which any number of threads and processes may share.

    Args:
        path: The file.
        model: The model that makes the vectors. Without one, people can only be listed and removed.
        create: Whether a missing file is created, which takes a model.
    """

    def __init__(self, path: str | os.PathLike[str], model: Embedder | None = None, create: bool = True) -> None:
        self.path, self._model = Path(path), model
        self._database = Database(self.path, GALLERY, create and model is not None)
        self._lock = threading.RLock()
        self._index = VectorIndex()
        self._snapshot: Snapshot | None = None
        self._edition, self._last_row = -1, 0  # how far the index has read the file
        self._version: object = None  # of the file, when the snapshot was taken
        if model:
            with self._transaction() as db:
                self._check_model(db)

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. Everything added is already on the disk."""
        with self._lock:
            self._database.close()

    @property
    def model(self) -> Embedder:
        """The model that the gallery was opened with, or migrated to."""
        if self._model is None:
            raise ReidError(f"{self.path} was opened without a model. Give the one that made its vectors.")
        return self._model

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database.transaction(write) as db:
            yield db

    def _check_model(self, db: sqlite3.Connection, claim: bool = False) -> None:
        """Refuse other weights than the file's. With `claim`, a file that has none yet is tied to the model's."""
        name, checksum = db.execute("SELECT model, checksum FROM about").fetchone()
        if checksum is None and claim:
            _tie_to_weights(db, self.model)
        elif checksum not in (None, self.model.checksum):
            raise ReidError(
                f"{self.path} holds {why_incomparable(name, checksum, self.model)}. Use the first model, "
                "start another gallery, or carry this one over with: reid-fast gallery migrate"
            )

    def add(
        self,
        name: str,
        vectors: ArrayLike,
        modality: Modality | None = None,
        crops: Sequence[ImageSource] | None = None,
        color: Color = "rgb",
    ) -> None:
        """Enrol a person, or add to their vectors. It is on the disk when this returns.

        Args:
            name: 1 to 200 characters. Names that look the same are one person; letter case counts.
            vectors: (N, D) rows from the model, or a single row. None may be zero or non-finite.
            modality: Of the pictures that were embedded. A model of one modality needs none.
            crops: Those pictures, as paths or arrays, one for each row. They are stored so that `migrate` can embed
                them again. Without them, the gallery holds no picture.
            color: The channel order of `crops` that are arrays, or "black-hot" for such infrared pictures.
        """
        name = valid_name(name)
        rows, modality = self._rows(vectors), self._modality(modality)
        if not len(rows):
            raise ReidError(f"{name!r} came with no vectors. Pass at least one.")
        zeros = np.flatnonzero(~rows.any(axis=1))
        if zeros.size:
            raise ReidError(f"Row {zeros[0]} of {name!r} is all zeros, as for a box outside the frame. Leave it out.")
        if crops is not None and len(crops) != len(rows):
            raise ReidError(f"{len(rows)} vectors came with {len(crops)} crops. Give one crop for each.")
        pictures = [_to_png(crop, modality, color) for crop in crops] if crops is not None else []
        with self._transaction(write=True) as db:
            self._check_model(db, claim=True)
            values = ((name, modality, _to_blob(row)) for row in _unit(rows))
            db.executemany("INSERT INTO vectors (name, modality, vector) VALUES (?, ?, ?)", values)
            (last,) = db.execute("SELECT last_insert_rowid()").fetchone()
            db.executemany("INSERT INTO crops VALUES (?, ?)", enumerate(pictures, last - len(pictures) + 1))

    def remove(self, name: str) -> None:
        """Erase a person's name, vectors and crops from the file.

        Args:
            name: The person. Every stored spelling that looks the same is erased.
        """
        name = canonical_name(str(name))
        with self._lock:
            with self._transaction(write=True) as db:
                stored = db.execute("SELECT DISTINCT name FROM vectors").fetchall()
                spellings = [row for row in stored if canonical_name(row[0]) == name]
                if spellings:
                    db.executemany("DELETE FROM vectors WHERE name = ?", spellings)
                    db.execute("UPDATE about SET edition = edition + 1")
            self._forget_vectors()
            self._database.scrub()
        if not spellings:
            close = difflib.get_close_matches(name, self.names(), n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "See who is with: reid-fast gallery list"
            raise ReidError(f"{name!r} is not in {self.path}. {hint}")

    def entries(self) -> list[Entry]:
        """Everyone enrolled, in order of name, with how much is stored of them."""
        query = """SELECT name, sum(modality = 'visible'), sum(modality = 'infrared'), count(crops.id)
                   FROM vectors LEFT JOIN crops USING (id) GROUP BY name"""
        totals: dict[str, list[int]] = {}
        with self._transaction() as db:
            for spelling, *counts in db.execute(query):
                name = canonical_name(spelling)
                totals[name] = [a + b for a, b in zip(totals.get(name, (0, 0, 0)), counts, strict=True)]
        return [Entry(name, *totals[name]) for name in sorted(totals)]

    def names(self) -> list[str]:
        """Everyone enrolled, in order."""
        return [entry.name for entry in self.entries()]

    def search(self, vectors: ArrayLike, modality: Modality | None = None, k: int = 5) -> list[list[Match]]:
        """For each query, the closest people: accepted matches first, and then by score.

        Args:
            vectors: The queries, as (N, D) rows from the model or a single row. A row of zeros matches nobody.
            modality: Of the queries. A model of one modality needs none.
            k: The most people to give for each query.
        """
        if k < 1:
            raise ReidError(f"k is {k}. Ask for at least one match.")
        rows, modality = self._rows(vectors), self._modality(modality)
        nonzero = np.asarray(rows.any(axis=1))
        found = iter(self.snapshot().search(_unit(rows[nonzero]), modality, k))
        return [next(found) if searched else [] for searched in nonzero]

    def thresholds(self, modality: Modality) -> dict[Modality, Threshold]:
        """The thresholds for the people enrolled now, by the modality enrolled. Raises if there is none.

        Args:
            modality: Of the queries.
        """
        snapshot = self.snapshot()
        if snapshot.calibration is None:
            raise ReidError(f"{self.path} has no threshold. Set one with: reid-fast gallery calibrate")
        return snapshot.calibration.thresholds(modality, snapshot.counts)

    @property
    def calibration(self) -> Calibration | None:
        """The gallery's own, or else the one that came with the model."""
        return self.snapshot().calibration

    @property
    def own_calibration(self) -> Calibration | None:
        """The one that was set for this gallery, if any."""
        with self._transaction() as db:
            return _stored_calibration(db)

    def set_calibration(self, calibration: Calibration) -> None:
        """Store a calibration, in place of the gallery's or the model's.

        Args:
            calibration: It is refused if it gives no threshold at all for the people enrolled now.
        """
        counts = self.snapshot().counts
        reasons = [r for query in calibration.min_height for r in calibration.unsupported(query, counts).values()]
        if reasons and len(reasons) == len(calibration.min_height) * len(counts):
            raise ReidError(reasons[0])
        with self._transaction(write=True) as db:
            self._check_model(db, claim=True)
            _store_calibration(db, calibration)

    def migrate(self, model: Embedder) -> None:
        """Embed every stored crop again and tie the gallery to other weights, or to an adapted model: all or nothing.

        A false-match rate that was set stays. If it was measured on the old model's validation people, the new model's
        take their place. Otherwise nothing is accepted until the gallery is calibrated again.

        Args:
            model: The model to move to. Every vector must have been added with its crop.
        """
        with self._transaction(write=True) as db:
            if db.execute("SELECT checksum FROM about").fetchone() != (model.checksum,):
                self._embed_crops(db, model)
                _tie_to_weights(db, model)
                if own := _stored_calibration(db):
                    _store_calibration(db, _carried_over(own, model))
        with self._lock:
            self._model, self._snapshot = model, None

    def _embed_crops(self, db: sqlite3.Connection, model: Embedder) -> None:
        query = "SELECT DISTINCT name FROM vectors WHERE id NOT IN (SELECT id FROM crops)"
        if without_crops := sorted({canonical_name(name) for (name,) in db.execute(query)}):
            raise ReidError(
                f"{len(without_crops)} of the people in {self.path} have vectors without crops, such as "
                f"{without_crops[0]!r}. Remove them, migrate, and enrol them again with --keep-crops."
            )
        query = "SELECT id, modality, png FROM crops JOIN vectors USING (id) WHERE id > ? ORDER BY id LIMIT ?"
        last_id = 0
        while rows := db.execute(query, (last_id, _CROPS_PER_READ)).fetchall():
            ids, modalities, pictures = zip(*rows, strict=True)
            vectors = model.embed([_from_png(png) for png in pictures], modalities)
            db.executemany("UPDATE vectors SET vector = ? WHERE id = ?", zip(map(_to_blob, vectors), ids, strict=True))
            last_id = ids[-1]

    def snapshot(self, fallback: Snapshot | None = None) -> Snapshot:
        """The gallery in memory: the same object until the file changes.

        Args:
            fallback: An earlier snapshot, to return instead of waiting while someone writes to the file.
        """
        if not self._lock.acquire(blocking=fallback is None):
            return cast(Snapshot, fallback)
        try:
            version = self._database.version(wait=fallback is None)
            if version is None and fallback:
                return fallback
            if self._snapshot is None or version != self._version:
                self._snapshot = self._read()
            return self._snapshot
        finally:
            self._lock.release()

    def _forget_vectors(self) -> None:
        self._index, self._snapshot, self._last_row = VectorIndex(), None, 0

    def _read(self) -> Snapshot:
        """Read the rows that are new since the last time, or all of them if older ones have changed."""
        with self._transaction() as db:
            self._check_model(db)
            (edition,) = db.execute("SELECT edition FROM about").fetchone()
            if edition != self._edition:
                self._forget_vectors()
                self._edition = edition
            query = "SELECT id, modality, name, vector FROM vectors WHERE id > ? ORDER BY id"
            new_rows = db.execute(query, (self._last_row,))
            while rows := new_rows.fetchmany(_ROWS_PER_READ):
                self._index_rows(rows)
            calibration = _stored_calibration(db)
            self._version = self._database.version()
        if calibration and calibration.from_validation and self.model.is_adapted:
            calibration = _carried_over(calibration, self.model)  # the cameras share the rate, but not the thresholds
        return Snapshot(self._index, calibration or self.model.calibration(), self.model.checksum)

    def _index_rows(self, rows: list[tuple[int, Modality, str, bytes]]) -> None:
        canonical = {name: canonical_name(name) for name in {row[2] for row in rows}}
        for modality in MODALITIES:
            if chosen := [(canonical[name], blob) for _, enrolled, name, blob in rows if enrolled == modality]:
                names, blobs = zip(*chosen, strict=True)
                self._index.extend(names, np.frombuffer(b"".join(blobs), "<f4").reshape(len(names), -1), modality)
        self._last_row = rows[-1][0]

    def _modality(self, modality: Modality | None) -> Modality:
        if modality is None and len(self.model.modalities) > 1:
            raise ReidError("This model was trained on both modalities. Set modality to that of the vectors.")
        return self.model.modality_of([], modality)

    def _rows(self, vectors: ArrayLike) -> Vectors:
        rows, width = np.asarray(vectors, np.float32), self.model.dimension
        if rows.shape != (0,) and (rows.ndim not in (1, 2) or rows.shape[-1] != width):
            raise ReidError(f"The vectors have shape {rows.shape}. Pass the (N, {width}) rows that the model gave.")
        if not np.isfinite(rows).all():
            raise ReidError("The vectors hold NaN or infinity. Pass them as the model gave them.")
        return rows.reshape(-1, width)


def _tie_to_weights(db: sqlite3.Connection, model: Embedder) -> None:
    update = "UPDATE about SET model = ?, checksum = ?, dimension = ?, edition = edition + 1"
    db.execute(update, (storable_name(model.folder), model.checksum, model.dimension))


def _stored_calibration(db: sqlite3.Connection) -> Calibration | None:
    (stored,) = db.execute("SELECT calibration FROM about").fetchone()
    return msgspec.json.decode(stored, type=Calibration) if stored else None


def _store_calibration(db: sqlite3.Connection, calibration: Calibration) -> None:
    db.execute("UPDATE about SET calibration = ?", (msgspec.json.encode(calibration),))


def _carried_over(own: Calibration, model: Embedder) -> Calibration:
    """What holds of a gallery's calibration under new weights. One model's scores say nothing about another's."""
    measured = model.calibration() if own.from_validation else None
    if measured is None:
        return Calibration(own.rate, people=0, pairs=[], min_height={}, from_validation=own.from_validation)
    return replace(measured, rate=own.rate, from_validation=True)


def _unit(rows: Vectors) -> Vectors:
    """A caller's rows may have any scale, so they are first brought to where squares neither overflow nor vanish."""
    return unit(rows / np.abs(rows).max(axis=1, keepdims=True))


def _to_blob(vector: Vectors) -> bytes:
    return vector.astype("<f4").tobytes()


def _to_png(crop: ImageSource, modality: Modality, color: Color) -> bytes:
    """The pixels alone, losslessly: no place or time from a photo's tags goes into the gallery."""
    pixels, color = as_pixels(crop, color)
    pixels = to_intensity(pixels, color) if modality == "infrared" else pixels
    pixels = ~pixels if color == "black-hot" else pixels
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 and color != "bgr" else pixels)[1].tobytes()


def _from_png(png: bytes) -> Pixels:
    pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ReidError("A crop in the gallery is damaged. Restore the file from a copy, or enrol afresh.")
    return pixels[..., ::-1] if pixels.ndim == 3 else pixels
