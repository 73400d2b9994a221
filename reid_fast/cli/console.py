"""Showing the library's log and progress on standard error."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, TextIO

from reid_fast.core.progress import Report, log_lines, set_display
from reid_fast.core.urls import without_urls


class _Handler(logging.Handler):
    """Looks `sys.stderr` up for each message, as a progress bar replaces it to keep messages above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _GuardedStream:
    """Standard error, made safe: it shows no password from the command line, and its failure does not stop the job."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # Typer tries bytes, to learn what kind of stream this is
            raise TypeError("Standard error takes text.")
        with suppress(OSError):
            self._stream.write(without_urls(text, sys.argv[1:]))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class StandardOutput(io.TextIOBase):
    """Looks `sys.stdout` up for each write, as a progress bar may replace it to keep results above the bar."""

    def write(self, text: str) -> int:
        return sys.stdout.write(text)

    def flush(self) -> None:
        sys.stdout.flush()

    def close(self) -> None:
        """It owns no stream. The inherited method would flush one whose reader may have gone."""


def discard_unsent(stream: TextIO) -> None:
    """If a stream's reader has gone, let its unsent text go nowhere. Otherwise Python fails on it at exit."""
    try:
        stream.flush()
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def _bar(title: str, total: int) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[status]}")
    console = Console(stderr=True, soft_wrap=True)
    # Results that go to the bar's own terminal have to be printed above it.
    shares_terminal = sys.stdout.isatty() and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    with Progress(*columns, console=console, transient=True, redirect_stdout=shares_terminal) as bar:
        console.show_cursor()  # a killed command could not bring it back
        task = bar.add_task(title, total=total, status="")
        yield lambda done, status: bar.update(task, completed=done, status=status)


@contextmanager
def showing_messages() -> Iterator[None]:
    """For the length of a command. Progress is a bar in a terminal, and an occasional line in a log."""
    logger, handler = logging.getLogger("reid_fast"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # some dependencies give the root logger a handler, which would repeat each message
    set_display(_bar if sys.stderr.isatty() else log_lines)
    try:
        with redirect_stderr(_GuardedStream(sys.stderr)):
            yield
    finally:
        discard_unsent(sys.stderr)
        set_display(log_lines)
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
