"""Writing a record while people are tracked."""

import fcntl
import logging
import math
import os
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import already_exists
from reid_fast.core.privacy import make_private
from reid_fast.core.types import Modality
from reid_fast.embedder import Embedder
from reid_fast.formats.database import Database, storable, storable_name
from reid_fast.formats.record import DATABASE, RECORD, Fix, check_record_folder, is_record, record_files
from reid_fast.onboard.record.legs import OpenLeg
from reid_fast.onboard.record.telemetry import telemetry_beside
from reid_fast.onboard.tracking.results import Track, View

logger = logging.getLogger(__name__)

_LEG_SECONDS = 1.0
_MAX_WAITING = 5  # legs. Beyond them the frame loop waits for the disk, which bounds the memory and what a kill costs


class Recorder:
    """Keeps one video's tracks in a folder, for `review`, `search` and `gallery add`. Use it from one thread.

    Each second of video is committed by itself, in a thread of the recorder's own. Nothing on the disk changes before
    the first `update`.

    Args:
        folder: A new or empty one. It is made private to this user.
        model: The tracker's, from `reid_fast.load`. The record is tied to its weights.
        video: The file whose times `update` is given, if there is one. DJI's .SRT is read if it lies beside that.
        overwrite: Whether an earlier record in the folder may be replaced.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Embedder,
        video: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(model, Embedder):
            raise ReidError(
                "A record is tied to a model from reid_fast.load(). Make a bundle of your model with: "
                "reid-fast build MODEL.onnx"
            )
        self.folder, self._overwrite = Path(folder), overwrite
        check_record_folder(self.folder, overwrite)
        file = Path(video) if video is not None and Path(video).is_file() else None
        self._about = storable_name(model.folder), model.checksum, model.dimension, file and storable(file.name)
        self._telemetry = telemetry_beside(file) if file else None
        self._database: Database | None = None
        self._resources = ExitStack()
        self._writer = ThreadPoolExecutor(1, "reid-fast recorder")
        self._waiting: deque[Future[None]] = deque()
        self._leg: OpenLeg | None = None
        self._time = self._last_leg_end = -math.inf
        self._lost_legs = 0
        self._closed = False

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def update(
        self, time: float, tracks: list[Track], views: Mapping[Modality, View], unix_time: float | None = None
    ) -> None:
        """Take in one frame. Call it for frames without tracks too. A failed write is logged, and raised by `close`.

        Args:
            time: As the tracker was given it, in seconds.
            tracks: What the tracker returned.
            views: The tracker's `views`.
            unix_time: When the frame was taken, which gives a live source its clock times.
        """
        if self._closed:
            raise ReidError(f"The record {self.folder} has been closed. Make a new Recorder for each video.")
        if not (math.isfinite(time) and time >= self._time):
            raise ReidError(f"The time went from {self._time} to {time}. Make a new Recorder for each video.")
        self._database = self._database or self._create()
        self._time = time = float(time)
        fix = self._fix_at(time, unix_time)
        self._leg = self._leg or OpenLeg(time, fix)
        self._leg.add(time, fix, tracks, views)
        if time - self._last_leg_end >= _LEG_SECONDS:
            self._send_leg()

    def close(self) -> None:
        """Write what is left.

        Raises:
            ReidError: Part of the flight could not be written. The record holds the rest.
        """
        if self._closed:
            return
        self._closed = True
        with self._resources, self._writer:
            self._send_leg()
            self._wait_until(0)
            if self._lost_legs:
                raise ReidError(
                    f"{self.folder} lacks about {self._lost_legs} s of the video, which could not be written. "
                    "It holds the rest. Check the free space."
                )
            if self._database:
                with self._database.transaction(write=True) as db:
                    db.execute("UPDATE about SET complete = 1")

    def _fix_at(self, time: float, unix_time: float | None) -> Fix:
        if self._telemetry:
            return self._telemetry.at(time)
        if unix_time is not None:
            return Fix(datetime.fromtimestamp(unix_time, timezone.utc).isoformat(timespec="milliseconds"))
        return Fix()

    def _create(self) -> Database:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock_folder()
        if self._overwrite and is_record(self.folder):
            for file in record_files(self.folder):
                file.unlink(missing_ok=True)
        try:
            (self.folder / DATABASE).touch(0o600, exist_ok=False)
        except FileExistsError as error:  # it has appeared since the folder was checked
            raise already_exists(self.folder) from error
        make_private(self.folder)
        database = Database(self.folder / DATABASE, RECORD, create=True)
        self._resources.callback(database.close)
        with database.transaction(write=True) as db:
            db.execute("INSERT INTO about VALUES (?, ?, ?, ?, 0)", self._about)
        return database

    def _lock_folder(self) -> None:
        descriptor = os.open(self.folder, os.O_RDONLY)
        self._resources.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ReidError(f"Another run is recording into {self.folder}. Choose another name.") from error

    def _send_leg(self) -> None:
        if self._leg and self._database:
            self._waiting.append(self._writer.submit(self._write, self._database, self._leg))
            self._last_leg_end, self._leg = self._leg.end, None
            self._wait_until(_MAX_WAITING - 1)

    def _wait_until(self, waiting: int) -> None:
        while len(self._waiting) > waiting:
            self._waiting.popleft().result()

    def _write(self, database: Database, leg: OpenLeg) -> None:
        """In the writer's thread. A full disk must not end a search that is in the air, so each leg is tried anew."""
        try:
            with database.transaction(write=True) as db:
                leg.write(db)
        except ReidError as error:
            if not self._lost_legs:
                logger.warning(f"From {leg.start:.1f} s, the record has a gap. Tracking goes on. {error}")
            self._lost_legs += 1
