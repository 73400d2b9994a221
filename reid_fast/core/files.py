"""Writing files and folders so that a failure leaves what was there before."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from reid_fast.core.errors import ReidError

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def cache_folder() -> Path:
    """Where things that can be made again are kept: derived data sets and TensorRT engines."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reid-fast"


def cached_folder(name: str, write: Callable[[Path], object]) -> Path:
    """A folder in the cache. Of several processes that miss it, one calls `write` and the others wait."""
    folder = cache_folder() / name
    if not folder.is_dir():
        with locked(folder.with_name(f".{name}.lock"), wait=True):
            if not folder.is_dir():
                write(folder)
    return folder


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that ends with the process. Without `wait`, raise BlockingIOError if another holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, and move it to `target` if all goes well."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        yield draft
        for path in (*draft.rglob("*"), draft):
            _sync(path)
        if draft.is_dir() and target.is_dir():
            _replace_folder(draft, target)
        else:
            draft.replace(target)
        _sync(target.parent)


def _replace_folder(draft: Path, target: Path) -> None:
    """No rename replaces a full folder, so the old one steps aside until the new one is in place."""
    aside = target.replace(draft.parent.with_name(draft.parent.name + ".previous"))
    try:
        draft.replace(target)
    except BaseException:
        aside.replace(target)
        raise
    shutil.rmtree(aside)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_record(path: Path, record: msgspec.Struct) -> None:
    with staged(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_record(path: Path, kind: type[T], newest_format: int, remedy: str) -> T:
    """Read a JSON record, refusing one whose format is newer than this version knows."""
    text = path.read_bytes()
    try:
        found = msgspec.json.decode(text, type=_Versioned).format
        if found > newest_format:
            raise ReidError(
                f"{path} has format {found}, and this version reads up to {newest_format}. Upgrade reid-fast."
            )
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReidError(f"{path} is damaged ({error}). {remedy}") from error
