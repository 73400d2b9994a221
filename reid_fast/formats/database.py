"""The SQLite file of a gallery or a record: creating it, transactions, and what its failures mean."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.privacy import make_private

_TIMEOUT = 120  # seconds to wait for another process's transaction

# A rollback journal, not WAL: between transactions the database is one file, and no log holds removed rows.
_SETTINGS = (
    "page_size = 16384",
    "synchronous = EXTRA",
    "secure_delete = ON",
    "foreign_keys = ON",
    "temp_store = MEMORY",
)


class Schema(NamedTuple):
    """One kind of file."""

    noun: str  # what messages call it
    application: bytes  # the four bytes in the file's header that mark it as this kind
    format: int  # the version that is written, and the newest that is read
    statements: tuple[str, ...]  # they set up a new file
    command: str  # the one that makes such a file


class Database:
    """The connection to one file. Its caller keeps threads from using it at the same time.

    Args:
        path: The file.
        schema: The kind that it has to be.
        create: Whether a missing or empty file is set up, for its owner alone.
    """

    def __init__(self, path: Path, schema: Schema, create: bool) -> None:
        self.path, self._schema = path, schema
        self._application = int.from_bytes(schema.application, "big")
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        if not path.is_file():
            raise ReidError(f"There is no {schema.noun} {path}. Start one with: {schema.command}")
        with self._translated_errors():
            self._db = sqlite3.connect(path.resolve(), _TIMEOUT, isolation_level=None, check_same_thread=False)
            for setting in _SETTINGS:
                self._db.execute(f"PRAGMA {setting}")
        if create and path.stat().st_size == 0:
            self._create()
        with self.transaction():
            application, version = self._pragma("application_id"), self._pragma("user_version")
        if application != self._application:
            raise ReidError(f"{path} is not a {schema.noun}. Name another file.")
        if version > schema.format:
            raise ReidError(
                f"{path} has format {version}, and this version reads up to {schema.format}. Upgrade reid-fast."
            )

    def _create(self) -> None:
        make_private(self.path)  # it may be an empty file that someone else made
        with self.transaction(write=True) as db:
            if not self._pragma("application_id"):  # another process may have come first
                for statement in (
                    *self._schema.statements,
                    f"PRAGMA application_id = {self._application}",
                    f"PRAGMA user_version = {self._schema.format}",
                ):
                    db.execute(statement)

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
        noun = self._schema.noun
        try:
            yield
        except sqlite3.ProgrammingError as error:
            raise ReidError(f"{self.path} cannot be used ({error}). Open the {noun} again.") from error
        except sqlite3.OperationalError as error:
            raise ReidError(
                f"{self.path} could not be used ({error}), and is as it was. "
                "Check the free space, the permissions, and that no other program keeps it locked."
            ) from error
        except sqlite3.DatabaseError as error:
            raise ReidError(f"{self.path} is damaged or not a {noun} ({error}). Name another file.") from error

    def close(self) -> None:
        self._db.close()


def storable(name: str) -> str:
    """A file's name as text that SQLite takes, even if it is not UTF-8."""
    return name.encode(errors="replace").decode()


def storable_name(folder: Path) -> str:
    """What a model is called, by its folder."""
    return storable(folder.resolve().name)
