"""A gallery's SQLite file: creating it, transactions, and what its failures mean."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reid_fast.core.errors import ReidError

FORMAT = 1
_APPLICATION = int.from_bytes(b"reid", "big")
_TIMEOUT = 120  # seconds to wait for another process's transaction

# `edition` rises whenever stored vectors are changed or deleted, which tells a reader to read them all again.
_TABLES = (
    "CREATE TABLE about (model TEXT, checksum TEXT, dimension INTEGER, edition INTEGER, calibration BLOB)",
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, modality TEXT, vector BLOB)",
    "CREATE TABLE crops (id INTEGER PRIMARY KEY REFERENCES vectors ON DELETE CASCADE, png BLOB)",
)
# A rollback journal, not WAL: between transactions the gallery is one file, and no log holds removed rows.
_SETTINGS = (
    "page_size = 16384",
    "synchronous = EXTRA",
    "secure_delete = ON",
    "foreign_keys = ON",
    "temp_store = MEMORY",
)


class Store:
    """The connection to one file. Its caller keeps threads from using it at the same time."""

    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        if not path.is_file():
            raise ReidError(f"There is no gallery {path}. Start one with: reid-fast gallery add")
        with self._translated_errors():
            self._db = sqlite3.connect(path.resolve(), _TIMEOUT, isolation_level=None, check_same_thread=False)
            for setting in _SETTINGS:
                self._db.execute(f"PRAGMA {setting}")
        if create and path.stat().st_size == 0:
            self._create()
        with self.transaction():
            application, version = self._pragma("application_id"), self._pragma("user_version")
        if application != _APPLICATION:
            raise ReidError(f"{path} is not a gallery. Name another file.")
        if version > FORMAT:
            raise ReidError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade reid-fast.")

    def _create(self) -> None:
        self.path.chmod(0o600)  # it may be an empty file that someone else made
        with self.transaction(write=True) as db:
            if not self._pragma("application_id"):  # another process may have come first
                for statement in (
                    *_TABLES,
                    f"PRAGMA application_id = {_APPLICATION}",
                    f"PRAGMA user_version = {FORMAT}",
                ):
                    db.execute(statement)
                db.execute("INSERT INTO about (edition) VALUES (0)")

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def version(self, wait: bool = True) -> tuple[int, int] | None:
        """Differs after any commit, ours or another connection's. Without `wait`, None while a writer has the file."""
        with self._translated_errors():
            self._db.execute(f"PRAGMA busy_timeout = {1000 * _TIMEOUT * wait}")
            try:
                return self._pragma("data_version"), self._db.total_changes
            except sqlite3.OperationalError:
                if wait:
                    raise
                return None
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {1000 * _TIMEOUT}")

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """All of it reaches the disk before the block ends, or none of it does."""
        with self._translated_errors():
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield self._db
                self._db.commit()
            finally:
                self._db.rollback()

    def scrub(self) -> None:
        """Rewrite the file: secure_delete zeroes a deleted row, but not copies left where pages were rebalanced."""
        try:
            self._db.execute("VACUUM")
        except sqlite3.Error as error:
            raise ReidError(
                f"The rows are deleted, but {self.path} could not be rewritten ({error}), so traces may remain. "
                "Free as much space as the file takes, and run the same removal again."
            ) from error

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError as error:
            raise ReidError(f"{self.path} cannot be used ({error}). Open the gallery again.") from error
        except sqlite3.OperationalError as error:
            raise ReidError(
                f"{self.path} could not be used ({error}), and is as it was. "
                "Check the free space, the permissions, and that no other program keeps it locked."
            ) from error
        except sqlite3.DatabaseError as error:
            raise ReidError(f"{self.path} is damaged or not a gallery ({error}). Name another file.") from error

    def close(self) -> None:
        self._db.close()
