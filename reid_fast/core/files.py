"""Writing files and folders so that a failure leaves what was there before."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import already_exists, is_stream, is_taken, open_output

logger = logging.getLogger(__name__)

T = TypeVar("T")

_STAGING_SUFFIX = ".reid-staging"
_LOCK, _DRAFT, _PREVIOUS = "lock", "draft", "previous"  # what a staging folder holds
_MAX_NAME_CHARACTERS = 50  # of the target's name in its staging folder's, which has to fit in 255 bytes


class _Versioned(msgspec.Struct):
    format: int


def cache_folder() -> Path:
    """Where things that can be made again are kept, such as derived data sets and engines."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reid-fast"


def cached_folder(name: str, write: Callable[[Path], object]) -> Path:
    """A folder in the cache. Of several processes that miss it, one calls `write` and the others wait.

    Args:
        name: The folder's name, which has to change whenever its contents would.
        write: Makes the folder at the path that it is given, whole or not at all, as `staged` does.
    """
    folder = cache_folder() / name
    if not folder.is_dir():
        with locked(folder.with_name(f".{name}.lock"), wait=True):
            if not folder.is_dir():
                write(folder)
    return folder


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that ends with the process.

    Args:
        path: The lock's file, which is created if need be.
        wait: Whether to wait for another holder. Without it, that raises BlockingIOError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextmanager
def staged(target: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, and move it to `target` if all goes well.

    The draft lies in a hidden staging folder beside the target. If the writer is killed, the next staged write in
    the same folder clears that away.

    Args:
        target: Where the result belongs. A device or a pipe is written to, not replaced.
        overwrite: Whether to replace what is there. Without it, even a target that appears meanwhile is kept.
    """
    if is_stream(target):
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch) / target.name
            yield draft
            with draft.open("rb") as finished, open_output(target, overwrite) as stream:
                shutil.copyfileobj(finished, stream)
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(target.parent)
    if not overwrite and is_taken(target):  # such as by a folder that has just been put back
        raise already_exists(target)
    with _staging_folder(target) as staging:
        draft = staging / _DRAFT / target.name
        yield draft
        for path in (*draft.rglob("*"), draft):
            _sync(path)
        if not overwrite:
            _move_without_replacing(draft, target)
        elif draft.is_dir() and target.is_dir():
            _replace_folder(draft, target, staging)
        else:
            draft.replace(target)
        _sync(target.parent)


def _move_without_replacing(draft: Path, target: Path) -> None:
    """The file system decides in one step whether the name is free. Memory cards have no hard links to do it with."""
    try:
        if draft.is_file():
            target.touch(exist_ok=False)
        draft.replace(target)  # a folder can only take the place of an empty one
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise already_exists(target) from error
        raise


def _replace_folder(draft: Path, target: Path, staging: Path) -> None:
    """No rename replaces a full folder, so the old one waits in the staging folder until the new one is in place."""
    (staging / _PREVIOUS).mkdir()
    target.replace(staging / _PREVIOUS / target.name)
    draft.replace(target)


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """A new hidden folder beside `target`. Its lock tells other processes that its writer is alive."""
    prefix = f".{target.name[:_MAX_NAME_CHARACTERS]}."
    with ExitStack() as stack:
        while True:
            staging = Path(tempfile.mkdtemp(_STAGING_SUFFIX, prefix, target.parent))
            # Until it is locked, another process may take the folder for abandoned and remove it.
            with suppress(BlockingIOError, FileNotFoundError):
                stack.enter_context(_clearing(staging))
                break
        (staging / _DRAFT).mkdir()
        yield staging


def _clear_abandoned(folder: Path) -> None:
    for staging in folder.glob(f".*{_STAGING_SUFFIX}"):
        if not staging.is_symlink():
            with suppress(OSError), _clearing(staging):  # fails if its writer is alive, or is another user
                logger.debug(f"Clearing {staging}, which a killed process left.")


@contextmanager
def _clearing(staging: Path) -> Iterator[None]:
    """Lock a staging folder, and remove it afterwards. A folder that stepped aside in vain is first put back."""
    try:
        with (staging / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (staging / _LOCK).stat()  # raises if the lock's last holder removed the folder
            try:
                yield
            finally:
                _restore_previous(staging)
                shutil.rmtree(staging, ignore_errors=True)
    finally:
        with suppress(OSError):  # NFS keeps the folder for as long as the lock file is open
            staging.rmdir()


def _restore_previous(staging: Path) -> None:
    if (staging / _PREVIOUS).is_dir():
        for previous in (staging / _PREVIOUS).iterdir():
            target = staging.parent / previous.name
            if not target.exists():
                previous.replace(target)
        (staging / _PREVIOUS).replace(staging / "discarded")  # so that a half-deleted folder is never put back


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


def write_metadata(path: Path, metadata: msgspec.Struct) -> None:
    """It uses the standard library's JSON, which unlike msgspec's keeps file names that are not UTF-8."""
    with staged(path) as draft:
        draft.write_text(json.dumps(msgspec.to_builtins(metadata), indent=2) + "\n")


def read_metadata(path: Path, kind: type[T], newest_format: int, remedy: str) -> T:
    """Read a JSON file of metadata, refusing one whose format is newer than this version knows.

    Args:
        path: The file.
        kind: The type to decode it as.
        newest_format: The highest `format` that this version reads.
        remedy: What to tell the user to do if the file is damaged.
    """
    text = path.read_bytes()
    try:
        fields = json.loads(text)
        found = msgspec.convert(fields, _Versioned).format
        if found > newest_format:
            raise ReidError(
                f"{path} has format {found}, and this version reads up to {newest_format}. Upgrade reid-fast."
            )
        return msgspec.convert(fields, kind, str_keys=True)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ReidError(f"{path} is damaged ({error}). {remedy}") from error
