"""Text tables as people and spreadsheets save them: any line ends, and any of the usual separators."""

import csv
from collections.abc import Callable
from pathlib import Path

from reid_fast.core.errors import ReidError

SPACES = " "  # stands for any run of white space
# The comma comes late because, beside one of the separators before it, it is a decimal comma.
_SEPARATORS = (";", "\t", "|", ",", SPACES)


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, without a byte-order mark and with every line end as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ReidError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def find_separator(line: str, fits: Callable[[list[str]], bool]) -> str | None:
    """The separator that splits a line into the cells that the caller expects, or None if none does.

    Args:
        line: One line of a table, such as its header or its first row.
        fits: Whether a list of cells is such a line. It is asked for semicolons, tabs, bars, commas and spaces in turn.
    """
    return next((separator for separator in _SEPARATORS if fits(split_row(line, separator))), None)


def split_row(line: str, separator: str) -> list[str]:
    """The cells of one line, without their quotes and the spaces around them.

    Args:
        line: The line. What lies beyond the length that `csv` allows a cell (128 KiB) is not read.
        separator: One that `find_separator` gave.
    """
    line = line[: csv.field_size_limit()].replace("\0", "")
    if separator == SPACES:
        line = SPACES.join(line.split())
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
