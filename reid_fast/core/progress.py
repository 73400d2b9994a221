"""Progress of long jobs. It is logged now and then, unless the command line installs its bar."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

logger = logging.getLogger(__name__)

Report = Callable[[int, str], None]  # takes the count done so far, and a short status
Display = Callable[[str, int], AbstractContextManager[Report]]  # takes a job's title and its total count

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def log_lines(title: str, total: int) -> Iterator[Report]:
    last_line = time.monotonic()

    def report(done: int, status: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info(f"{title} {done}/{total} {status}".rstrip())

    yield report


_display: Display = log_lines


def set_display(display: Display) -> None:
    global _display
    _display = display


def progress(title: str, total: int) -> AbstractContextManager[Report]:
    """For the length of a job, a function to report how far it has come."""
    return _display(title, total)
