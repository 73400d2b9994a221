"""`reid-fast review`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.cli.options import Overwrite


def review(
    record: Annotated[Path, Argument(help="The folder that track --record wrote.")],
    out: Annotated[Path | None, Option(help="The page's file. Default: review.html in the record.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a page of who was seen in a flight, when and where, and its positions as GeoJSON. Prints their paths."""
    from reid_fast.core.overwrite import is_stream
    from reid_fast.onboard.record.review import write_review

    for path in write_review(record, out, overwrite):
        if not is_stream(path):
            print(path)
