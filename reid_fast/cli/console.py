"""Showing the library's log and progress on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from reid_fast.core.progress import Report, log_lines, set_display


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each message, as a progress bar replaces it to keep messages above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # whoever read it has gone, which must not stop the job
            self.handleError(record)


@contextmanager
def _bar(title: str, total: int) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, status="")
        yield lambda done, status: bar.update(task, completed=done, status=status)


@contextmanager
def showing_messages() -> Iterator[None]:
    """For the length of a command. Progress is a bar in a terminal, and an occasional line in a log."""
    logger, handler = logging.getLogger("reid_fast"), _StandardError()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # some dependencies give the root logger a handler, which would repeat each message
    set_display(_bar if sys.stderr.isatty() else log_lines)
    try:
        yield
    finally:
        set_display(log_lines)
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
