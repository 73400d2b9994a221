"""Reading a record, which may still be being written."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors
from reid_fast.embedder import Embedder
from reid_fast.formats.database import Database
from reid_fast.formats.record import DATABASE, RECORD, VECTOR_TYPE, About, Crop, Fix, Interval, Leg
from reid_fast.runtime.adapted import why_incomparable

logger = logging.getLogger(__name__)

_ROWS_PER_READ = 4096


class Record:
    """One record's rows. Each call reads in a short transaction of its own, so that a recorder is not held up.

    Attributes:
        about: What made it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / DATABASE).is_file():
            raise ReidError(f"{folder} is not a record. Give the folder that `reid-fast track --record` wrote.")
        about = None
        if (folder / DATABASE).stat().st_size:
            self._database = Database(folder / DATABASE, RECORD, create=False)
            with self._database.transaction() as db:
                if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    raise ReidError(f"{folder} is damaged. Copy it again, or track the video again.")
                about = db.execute("SELECT * FROM about").fetchone()
        if about is None:
            raise ReidError(f"{folder} is empty, as its run ended before the first frame was kept. Track it again.")
        self.about = About(*about)
        if not self.about.complete:
            logger.warning(f"{folder} is incomplete: its run is still going, was killed, or could not write it all.")

    def __enter__(self) -> "Record":
        return self

    def __exit__(self, *exception: object) -> None:
        self._database.close()

    def require_weights_of(self, model: Embedder) -> None:
        """Refuse a model whose vectors cannot be compared with the record's."""
        if model.checksum != self.about.checksum:
            raise ReidError(
                f"{self.folder} holds {why_incomparable(self.about.model, self.about.checksum, model)}. "
                "Use the first model, or track the video again with this one."
            )

    def legs(self) -> list[Leg]:
        """The whole flight, in order."""
        with self._database.transaction() as db:
            return [Leg(start, end, Fix(*fix)) for start, end, *fix in db.execute("SELECT * FROM flight")]

    def intervals(self) -> dict[int, Interval]:
        """By their numbers, which rise with time."""
        with self._database.transaction() as db:
            rows, boxes = (db.execute(f"SELECT * FROM {table}").fetchall() for table in ("intervals", "boxes"))
        intervals = {row[0]: Interval._make((*row[1:9], Fix(*row[9:]), {})) for row in rows}
        for number, modality, x1, y1, x2, y2 in boxes:
            intervals[number].boxes[modality] = x1, y1, x2, y2
        return intervals

    def crops(self, track: int) -> list[Crop]:
        """Those of one track in order of time, by any id that it had. An id that the record lacks has none."""
        query = """SELECT track, modality, name, time, quality, vector, jpeg FROM crops
                   WHERE track IN (:id, (SELECT track FROM former_ids WHERE id = :id)) ORDER BY time"""
        with self._database.transaction() as db:
            return list(itertools.starmap(Crop, db.execute(query, {"id": str(track)})))  # as text, no id is too large

    def vectors(self, modality: Modality) -> Iterator[tuple[tuple[int, ...], Vectors]]:
        """The mean vectors of one camera, a block at a time, with the numbers of their intervals."""
        query = "SELECT rowid, interval, vector FROM vectors WHERE rowid > ? AND modality = ? ORDER BY rowid LIMIT ?"
        last_row = 0
        while True:
            with self._database.transaction() as db:
                block = db.execute(query, (last_row, modality, _ROWS_PER_READ)).fetchall()
            if not block:
                return
            rows, intervals, blobs = zip(*block, strict=True)
            last_row = rows[-1]
            yield intervals, self.as_vectors(b"".join(blobs))

    def as_vectors(self, blobs: bytes) -> Vectors:
        """Stored vectors, one after the other, as rows."""
        return np.frombuffer(blobs, VECTOR_TYPE).reshape(-1, self.about.dimension).astype(np.float32)
