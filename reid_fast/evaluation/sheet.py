"""Search results as a picture: a row per query, with its matches from best to worst."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.data.dataset import Sample
from reid_fast.data.preprocess import preprocess
from reid_fast.evaluation.search import Result

MAX_TILES = 2000
_WIDTH, _HEIGHT, _GAP, _LINE = 96, 192, 8, 16
_PAPER, _INK, _FAINT, _RIGHT, _WRONG = "#ffffff", "#1b1f24", "#66707a", "#1a7f37", "#cf222e"


def check_sheet(path: Path, queries: Sequence[Sample], gallery: Sequence[Sample], top: int) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise ReidError(f"A sheet cannot be saved as {path.name}. End the name with .png or .jpg.")
    if len(queries) * (min(top, len(gallery)) + 1) > MAX_TILES:
        raise ReidError(f"A sheet holds up to {MAX_TILES:,} pictures. Give fewer queries, or a lower --top.")


def draw_sheet(
    results: Sequence[Result], path: Path, identities: dict[Path, str] | None = None, overwrite: bool = False
) -> None:
    """With `identities`, each match is framed and marked as right or wrong."""
    columns = 1 + max(len(result.matches) for result in results)
    row_height = _HEIGHT + 3 * _LINE + 2 * _GAP
    sheet = Image.new("RGB", (columns * (_WIDTH + _GAP) + 4 * _GAP, len(results) * row_height + _GAP), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    def tile(picture: Path, x: int, y: int, title: str, color: str) -> None:
        sheet.paste(Image.fromarray(preprocess(picture, (_HEIGHT, _WIDTH), "visible")), (x, y))
        if color != _INK:
            pen.rectangle((x, y, x + _WIDTH - 1, y + _HEIGHT - 1), outline=color, width=3)
        for line, text in enumerate((title, picture.parent.name, picture.stem)):
            while font.getlength(text) > _WIDTH:
                text = text.removesuffix("…")[:-1] + "…"
            pen.text((x, y + _HEIGHT + 3 + line * _LINE), text, _FAINT if line else color, font)

    for row, result in enumerate(results):
        y = _GAP + row * row_height
        tile(result.query, _GAP, y, "query", _INK)
        for rank, match in enumerate(result.matches, 1):
            title, color = f"#{rank}  {match.score:.2f}", _INK
            if identities:
                right = identities[match.path] == identities[result.query]
                title, color = f"{title}  {'right' if right else 'wrong'}", _RIGHT if right else _WRONG
            tile(match.path, 4 * _GAP + rank * (_WIDTH + _GAP), y, title, color)
    with staged(path, overwrite) as draft:
        sheet.save(draft)
