"""The rule for every command's outputs: an existing file is replaced only with --overwrite, and an input never."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from reid_fast.core.errors import ReidError

_FileId = tuple[int, int]  # device and inode, which all links to a file share
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], overwrite: bool) -> None:
    """Refuse outputs that would destroy something. Call it before any slow work.

    Args:
        outputs: The files or folders that the command will write. None stands for an option that was not given.
        inputs: What the command reads. A folder stands for every file in it.
        overwrite: Whether the user allowed existing files to be replaced.
    """
    written = [path for path in outputs if path and not is_stream(path)]
    read = [path for path in inputs if path]
    for index, output in enumerate(written):
        if _first_overlap(output, written[:index]):
            raise ReidError(f"{output} is named for two outputs. Give each a name of its own.")
        if harmed := _first_overlap(output, read):
            raise ReidError(
                f"Writing {output} would change {harmed}, which is an input of this command. Choose another name."
            )
        if is_taken(output) and not overwrite:
            raise already_exists(output)


def check_writable(file: Path) -> None:
    """Refuse an output file that could not be opened. Its folder has to exist."""
    folder = file.resolve().parent
    if file.is_dir() or not (file.exists() or folder.is_dir()):
        raise ReidError(f"{file} cannot be written. Name a file in a folder that exists.")
    if not is_stream(file) and not os.access(file if file.exists() else folder, os.W_OK):
        raise ReidError(f"{file} cannot be written, as it or its folder is read-only. Choose another name.")


def open_output(file: Path, overwrite: bool) -> BinaryIO:
    """Open a file to write as results come. Without `overwrite`, creating it fails if the name has been taken."""
    if (descriptor := _descriptor(file)) is not None:  # opening it anew would empty a file that it is redirected to
        return os.fdopen(os.dup(descriptor), "wb")
    try:
        return file.open("wb") if overwrite or is_stream(file) else file.resolve().open("xb")
    except FileExistsError as error:
        raise already_exists(file) from error


def already_exists(path: Path) -> ReidError:
    return ReidError(f"{path} exists already. Add --overwrite to replace it, or choose another name.")


def is_taken(path: Path) -> bool:
    """Whether there is something to lose at `path`. An empty folder is free."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def is_stream(path: Path) -> bool:
    """Whether `path` passes on what is written, as /dev/null, /dev/stdout and a named pipe do."""
    return path.is_char_device() or path.is_fifo() or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    numbered = re.fullmatch("/(?:dev|proc/self)/fd/([0-9]+)", str(path))
    return int(numbered[1]) if numbered else _STANDARD_STREAMS.get(str(path))


def _first_overlap(output: Path, others: list[Path]) -> Path | None:
    """The first of `others` that shares a file with `output`, under whatever name."""
    if not output.exists():  # such as a database's journal, which comes and goes
        place = os.path.realpath(output)
        return next((path for path in others if not path.exists() and os.path.realpath(path) == place), None)
    replaced = set(_file_ids(output, set()))
    return next((path for path in others if not replaced.isdisjoint(_file_ids(path, set()))), None)


def _file_ids(path: Path, visited: set[_FileId]) -> Iterator[_FileId]:
    """Of a file, or of the files at any depth in a folder. Links are followed."""
    try:
        status = path.stat()
        children = list(path.iterdir()) if path.is_dir() else None
    except OSError:  # what cannot be reached cannot be read as an input either
        return
    file_id = status.st_dev, status.st_ino
    if children is None:
        yield file_id
    elif file_id not in visited:
        visited.add(file_id)
        for child in children:
            yield from _file_ids(child, visited)
