"""Drawing a search's results as a contact sheet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.data.preprocess import ImageSource, preprocess
from reid_fast.evaluation.search import QueryResult

MAX_TILES = 2000
_WIDTH, _HEIGHT, _GAP, _LINE = 96, 192, 8, 16
_PAPER, _INK, _FAINT, _RIGHT, _WRONG = "#ffffff", "#1b1f24", "#66707a", "#1a7f37", "#cf222e"


class Tile(NamedTuple):
    """One picture on a sheet, and what is written under it."""

    picture: ImageSource | None
    title: str
    captions: tuple[str, str]
    color: str = _INK  # of the title. Any other also frames the picture


def check_sheet(path: Path, queries: int, matches: int) -> None:
    """Refuse a sheet that could not be written, with so many matches for each query, before time is spent on it."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise ReidError(f"A sheet cannot be saved as {path.name}. End the name with .png or .jpg.")
    if queries * (matches + 1) > MAX_TILES:
        raise ReidError(f"A sheet holds up to {MAX_TILES:,} pictures. Give fewer queries, or a lower --top.")


def draw_sheet(
    results: Sequence[QueryResult], path: Path, identities: dict[Path, str] | None = None, overwrite: bool = False
) -> None:
    """Draw a row for each query, with its matches from best to worst.

    Args:
        results: What `search` gave.
        path: The PNG or JPEG file to write.
        identities: Who is in each image. With it, each match is framed and marked as right or wrong.
        overwrite: Whether an existing file may be replaced.
    """
    rows = [[file_tile(result.query, "query"), *match_tiles(result, identities)] for result in results]
    draw_tiles(rows, path, overwrite)


def file_tile(path: Path, title: str) -> Tile:
    return Tile(path, title, (path.parent.name, path.stem))


def match_tiles(result: QueryResult, identities: dict[Path, str] | None = None) -> Iterator[Tile]:
    """A tile for each match. `identities` is as for `draw_sheet`."""
    for rank, match in enumerate(result.matches, 1):
        tile = file_tile(match.path, f"#{rank}  {match.score:.2f}")
        if identities:
            right = identities[match.path] == identities[result.query]
            title = f"{tile.title}  {'right' if right else 'wrong'}"
            tile = tile._replace(title=title, color=_RIGHT if right else _WRONG)
        yield tile


def draw_tiles(rows: Sequence[Sequence[Tile]], path: Path, overwrite: bool, private: bool = False) -> None:
    """Draw a sheet.

    Args:
        rows: Each is a query, and then its matches.
        path: The PNG or JPEG file to write.
        overwrite: Whether an existing file may be replaced.
        private: Whether only this user may read the file.
    """
    row_height = _HEIGHT + 3 * _LINE + 2 * _GAP
    width = max(map(len, rows)) * (_WIDTH + _GAP) + 4 * _GAP
    sheet = Image.new("RGB", (width, len(rows) * row_height + _GAP), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for row, tiles in enumerate(rows):
        for column, (picture, title, captions, color) in enumerate(tiles):
            x, y = 4 * _GAP + column * (_WIDTH + _GAP) if column else _GAP, _GAP + row * row_height
            if picture is not None:
                sheet.paste(Image.fromarray(preprocess(picture, (_HEIGHT, _WIDTH), "visible")), (x, y))
            if color != _INK:
                pen.rectangle((x, y, x + _WIDTH - 1, y + _HEIGHT - 1), outline=color, width=3)
            for line, text in enumerate((title, *captions)):
                while font.getlength(text) > _WIDTH:
                    text = text.removesuffix("…")[:-1] + "…"
                pen.text((x, y + _HEIGHT + 3 + line * _LINE), text, _FAINT if line else color, font)
    with staged(path, overwrite) as draft:
        if private:
            draft.touch(0o600)
        sheet.save(draft)
