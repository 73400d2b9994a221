"""Contact sheets of a harvest's folders as they are now: a row for each track, under its folder's name."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from reid_fast.core.files import staged
from reid_fast.core.progress import progress
from reid_fast.data.folders import images_under
from reid_fast.data.layouts.harvested import track_folders
from reid_fast.data.preprocess import preprocess
from reid_fast.embedder import batches
from reid_fast.formats import harvest

_TILES, _ROWS, _COLUMNS = 12, 10, 2  # the pictures of a track, and the tracks of a sheet
_WIDTH, _HEIGHT, _GAP, _LINE = 56, 112, 2, 22  # of a tile, between tiles, and of a track's title
_MARGIN = 20
_TRACK_SIZE = (_TILES * (_WIDTH + _GAP) + _MARGIN, _LINE + _HEIGHT + _MARGIN // 2)
_PAPER, _INK = "#ffffff", "#1b1f24"


def draw_sheets(folder: Path) -> dict[harvest.Split, tuple[int, int]]:
    """Draw them afresh into the harvest's sheets/, and give each split's number of tracks and of pictures."""
    counts, drawn = {}, set()
    for split in harvest.SPLITS:
        tracks = [(track.name, pictures) for track in track_folders(folder, split) if (pictures := images_under(track))]
        pages = batches(len(tracks), _ROWS * _COLUMNS)
        with progress("Drawing sheets", len(pages)) as report:
            for number, page in enumerate(pages, 1):
                drawn.add(path := folder / harvest.SHEETS / f"{split}-{number:04d}.jpg")
                _draw_sheet(tracks[page], path)
                report(number, "")
        counts[split] = len(tracks), sum(len(pictures) for _, pictures in tracks)
        for outdated in set(folder.glob(f"{harvest.SHEETS}/{split}-{'[0-9]' * 4}.jpg")) - drawn:
            outdated.unlink()
    return counts


def _draw_sheet(tracks: Sequence[tuple[str, list[Path]]], path: Path) -> None:
    """Each track is its name and its pictures."""
    rows = math.ceil(len(tracks) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * _TRACK_SIZE[0] + _MARGIN, rows * _TRACK_SIZE[1] + _MARGIN), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for place, (name, pictures) in enumerate(tracks):
        row, column = divmod(place, _COLUMNS)
        x, y = _MARGIN + column * _TRACK_SIZE[0], _MARGIN // 2 + row * _TRACK_SIZE[1]
        pen.text((x, y), f"{name}   ({len(pictures)} pictures)", _INK, font)
        shown = min(len(pictures), _TILES)
        for tile in range(shown):
            picture = pictures[tile * (len(pictures) - 1) // max(shown - 1, 1)]  # from the first to the last
            pixels = preprocess(picture, (_HEIGHT, _WIDTH), "visible")
            sheet.paste(Image.fromarray(pixels), (x + tile * (_WIDTH + _GAP), y + _LINE))
    with staged(path) as draft:
        sheet.save(draft, quality=90)
