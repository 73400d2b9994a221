"""The people whom a model should recognise."""

import difflib
import os
import sqlite3
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Color, Modality, Pixels, Vectors
from reid_fast.data.preprocess import Source, as_pixels
from reid_fast.embedder import Embedder
from reid_fast.formats.calibration import Calibration, Threshold
from reid_fast.onboard.gallery.index import Index
from reid_fast.onboard.gallery.snapshot import Match, Snapshot
from reid_fast.onboard.gallery.store import Store

MAX_NAME = 200
_ROWS_PER_READ, _CROPS_PER_READ = 4096, 64


class Entry(NamedTuple):
    name: str
    visible: int  # vectors
    infrared: int
    crops: int


class Gallery:
    """One SQLite file, which any number of threads and processes may share.

    With a model, a missing file is created unless `create` is false. Without one, it can be listed and erased.
    """

    def __init__(self, path: str | os.PathLike[str], model: Embedder | None = None, create: bool = True) -> None:
        self.path, self._model = Path(path), model
        self._store, self._lock = Store(self.path, create and model is not None), threading.RLock()
        self._indexes: dict[Modality, Index] = {}
        self._snapshot: Snapshot | None = None
        self._edition, self._last_row = -1, 0
        self._version: object = None
        if model:
            with self._transaction() as db:
                self._check_model(db)

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._store.close()

    @property
    def model(self) -> Embedder:
        if self._model is None:
            raise ReidError(f"{self.path} was opened without a model. Give the one that made its vectors.")
        return self._model

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._store.transaction(write) as db:
            yield db

    def _check_model(self, db: sqlite3.Connection, claim: bool = False) -> None:
        """The first write ties the file to a model's weights."""
        name, checksum = db.execute("SELECT model, checksum FROM about").fetchone()
        if checksum is None and claim:
            _tie(db, self.model)
        elif checksum not in (None, self.model.checksum):
            raise ReidError(
                f"{self.path} holds vectors of {name} (weights {checksum[:12]}), which cannot be compared with those "
                f"of {_name_of(self.model)} (weights {self.model.checksum[:12]}). Use the first model, start another "
                "gallery, or carry this one over with: reid-fast gallery migrate"
            )

    def add(
        self,
        name: str,
        vectors: ArrayLike,
        modality: Modality | None = None,
        crops: Sequence[Source] | None = None,
        color: Color = "rgb",
    ) -> None:
        """Enrol a person, or add to their vectors. It is on the disk when this returns.

        `crops` are the pictures that the vectors came from. They are stored only if given, for `migrate`.
        """
        name, rows, modality = _clean(name), self._rows(vectors), self._modality(modality)
        if not len(rows):
            raise ReidError(f"{name!r} came with no vectors. Pass at least one.")
        if (bad := np.flatnonzero(~rows.any(axis=1))).size:
            raise ReidError(f"Row {bad[0]} of {name!r} is all zeros, as for a box outside the frame. Leave it out.")
        if crops is not None and len(crops) != len(rows):
            raise ReidError(f"{len(rows)} vectors came with {len(crops)} crops. Give one crop for each.")
        pictures = [_to_png(crop, color) for crop in crops] if crops is not None else []
        with self._transaction(write=True) as db:
            self._check_model(db, claim=True)
            values = ((name, modality, _to_blob(row)) for row in _unit(rows))
            db.executemany("INSERT INTO vectors (name, modality, vector) VALUES (?, ?, ?)", values)
            (last,) = db.execute("SELECT last_insert_rowid()").fetchone()
            db.executemany("INSERT INTO crops VALUES (?, ?)", enumerate(pictures, last - len(pictures) + 1))

    def remove(self, name: str) -> None:
        """Erase a person's name, vectors and crops from the file."""
        name = _clean(name)
        with self._lock:
            with self._transaction(write=True) as db:
                if found := db.execute("DELETE FROM vectors WHERE name = ?", (name,)).rowcount:
                    db.execute("UPDATE about SET edition = edition + 1")
            self._indexes, self._snapshot, self._edition = {}, None, -1
            self._store.scrub()
        if not found:
            close = difflib.get_close_matches(name, self.names(), n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "See who is with: reid-fast gallery list"
            raise ReidError(f"{name!r} is not in {self.path}. {hint}")

    def entries(self) -> list[Entry]:
        query = """SELECT name, sum(modality = 'visible'), sum(modality = 'infrared'), count(crops.id)
                   FROM vectors LEFT JOIN crops USING (id) GROUP BY name ORDER BY name"""
        with self._transaction() as db:
            return [Entry(*row) for row in db.execute(query)]

    def names(self) -> list[str]:
        return [entry.name for entry in self.entries()]

    def search(self, vectors: ArrayLike, modality: Modality | None = None, k: int = 5) -> list[list[Match]]:
        """For each row, the `k` closest people, best first. A row of zeros matches nobody."""
        if k < 1:
            raise ReidError(f"k is {k}. Ask for at least one match.")
        rows, modality = self._rows(vectors), self._modality(modality)
        real = np.asarray(rows.any(axis=1))
        found = iter(self.snapshot().search(_unit(rows[real]), modality, k))
        return [next(found) if is_real else [] for is_real in real]

    def thresholds(self, modality: Modality) -> dict[Modality, Threshold]:
        """For queries in `modality` and the people enrolled now, by the modality that they are enrolled in."""
        snapshot = self.snapshot()
        if snapshot.calibration is None:
            raise ReidError(f"{self.path} has no threshold. Set one with: reid-fast gallery calibrate")
        return snapshot.thresholds(modality, snapshot.calibration)

    @property
    def calibration(self) -> Calibration | None:
        """The gallery's own, or else the one that came with the model."""
        return self.snapshot().calibration

    def set_calibration(self, calibration: Calibration) -> None:
        """Refuses one whose data cannot support its rate for the people enrolled now."""
        for modality in calibration.min_height:
            self.snapshot().thresholds(modality, calibration)
        with self._transaction(write=True) as db:
            self._check_model(db, claim=True)
            db.execute("UPDATE about SET calibration = ?", (msgspec.json.encode(calibration),))

    def migrate(self, model: Embedder) -> None:
        """Embed every stored crop with `model`, and tie the gallery to it. The calibration does not carry over."""
        with self._transaction(write=True) as db:
            if db.execute("SELECT checksum FROM about").fetchone() == (model.checksum,):
                self._model = model
                return
            query = "SELECT DISTINCT name FROM vectors WHERE id NOT IN (SELECT id FROM crops) ORDER BY name"
            if bare := [name for (name,) in db.execute(query)]:
                raise ReidError(
                    f"{len(bare)} of the people in {self.path} have vectors without crops, such as {bare[0]!r}. "
                    "Remove them, migrate, and enrol them again with --keep-crops."
                )
            last, query = (
                0,
                "SELECT id, modality, png FROM crops JOIN vectors USING (id) WHERE id > ? ORDER BY id LIMIT ?",
            )
            while rows := db.execute(query, (last, _CROPS_PER_READ)).fetchall():
                ids, modalities, pictures = zip(*rows, strict=True)
                vectors, last = model.embed([_from_png(png) for png in pictures], modalities), ids[-1]
                db.executemany(
                    "UPDATE vectors SET vector = ? WHERE id = ?", zip(map(_to_blob, vectors), ids, strict=True)
                )
            _tie(db, model)
        self._model = model

    def snapshot(self, fallback: Snapshot | None = None) -> Snapshot:
        """The same object until something changes. A `fallback` is returned instead of waiting for a writer."""
        if fallback and not self._lock.acquire(blocking=False):
            return fallback
        try:
            with self._lock:
                version = self._store.version(wait=fallback is None)
                if version is None and fallback:
                    return fallback
                if self._snapshot is None or version != self._version:
                    self._snapshot = self._read()
                return self._snapshot
        finally:
            if fallback:
                self._lock.release()

    def _read(self) -> Snapshot:
        """Only the new rows, unless older ones have changed."""
        with self._transaction() as db:
            self._check_model(db)
            edition, stored = db.execute("SELECT edition, calibration FROM about").fetchone()
            if edition != self._edition:
                self._indexes, self._snapshot = {m: Index(self.model.dimension) for m in MODALITIES}, None
                self._edition, self._last_row = edition, 0
            since = (self._last_row,)
            for modality, count in db.execute("SELECT modality, count(*) FROM vectors WHERE id > ? GROUP BY 1", since):
                self._indexes[modality].reserve(count)
            new = db.execute("SELECT id, modality, name, vector FROM vectors WHERE id > ? ORDER BY id", since)
            while rows := new.fetchmany(_ROWS_PER_READ):
                for modality, run in groupby(rows, itemgetter(1)):
                    ids, _, names, blobs = zip(*run, strict=True)
                    self._indexes[modality].extend(names, np.frombuffer(b"".join(blobs), "<f4").reshape(len(ids), -1))
                    self._last_row = ids[-1]
            self._version = self._store.version()
        calibration = msgspec.json.decode(stored, type=Calibration) if stored else self.model.calibration()
        return Snapshot(self._indexes, calibration, self.model.checksum)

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


def _name_of(model: Embedder) -> str:
    return model.folder.resolve().name.encode(errors="replace").decode()


def _tie(db: sqlite3.Connection, model: Embedder) -> None:
    update = "UPDATE about SET model = ?, checksum = ?, dimension = ?, edition = edition + 1, calibration = NULL"
    db.execute(update, (_name_of(model), model.checksum, model.dimension))


def _clean(name: str) -> str:
    """Names that look the same are the same."""
    clean = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    if not 0 < len(clean) <= MAX_NAME or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in clean):
        raise ReidError(f"{name!r:.60} cannot be a name. Give 1 to {MAX_NAME} characters of text on one line.")
    return clean


def _unit(rows: Vectors) -> Vectors:
    rows = rows / np.abs(rows).max(axis=1, keepdims=True)  # so that the squares neither overflow nor vanish
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _to_blob(vector: Vectors) -> bytes:
    return vector.astype("<f4").tobytes()


def _to_png(crop: Source, color: Color) -> bytes:
    """The pixels alone, losslessly: no place or time from a photo's tags goes into the gallery."""
    pixels, color = as_pixels(crop, color)
    pixels = ~pixels if color == "black-hot" else pixels
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 and color != "bgr" else pixels)[1].tobytes()


def _from_png(png: bytes) -> Pixels:
    pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ReidError("A crop in the gallery is damaged. Restore the file from a copy, or enrol afresh.")
    return pixels[..., ::-1] if pixels.ndim == 3 else pixels
