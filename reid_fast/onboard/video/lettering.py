"""Text as a picture, in any script. OpenCV's fonts cover few scripts, so Pillow draws with the system's fonts."""

import logging
import os
import re
import subprocess
import unicodedata
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

from reid_fast.core.types import Pixels

logger = logging.getLogger(__name__)

_LINE_HEIGHT, _BASELINE = 1.36, 1.04  # in font sizes, with room for accents and descenders
_ASCII_OR_OTHER_RUN = re.compile(r"[ -~]+|[^ -~](?: *[^ -~])*")

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@lru_cache(maxsize=2048)
def lettering(text: str, size: int) -> Pixels:
    """One line of text as a mask: 255 where there is ink. Lines of one size have one height.

    What the installed fonts cannot show is spelled in Latin letters.

    Args:
        text: In any script.
        size: The font's size in pixels.
    """
    runs = _runs(unicodedata.normalize("NFC", text), size)
    if runs is None:
        latin = _in_latin_letters(text)
        logger.warning(
            f"The video shows {text} as {latin}, for want of a font or of FriBiDi. "
            "On Ubuntu, install fontconfig, fonts-noto-core, fonts-noto-cjk and libfribidi0."
        )
        runs = [(latin, ImageFont.load_default(size))]
    return np.hstack([_draw(run, font, size) for run, font in runs])


def _draw(text: str, font: Font, size: int) -> Pixels:
    mask = Image.new("L", (max(round(font.getlength(text)), 1), round(_LINE_HEIGHT * size)))
    ImageDraw.Draw(mask).text((0, round(_BASELINE * size)), text, 255, font, anchor="ls")
    return np.asarray(mask)


def _runs(text: str, size: int) -> list[tuple[str, Font]] | None:
    """The text in pieces that each have a font, or None if it cannot be drawn properly."""
    if _needs_shaping(text) and not features.check("raqm"):  # its letters would be unjoined, or in the wrong order
        return None
    if font := _font_for(text, size):
        return [(text, font)]
    # A font for one script may lack Latin letters and digits.
    pieces = _ASCII_OR_OTHER_RUN.findall(text)
    runs = [(piece, font) for piece in pieces if (font := _font_for(piece, size))]
    return runs if len(runs) == len(pieces) else None


def _needs_shaping(text: str) -> bool:
    """Whether it is written from right to left, or has marks that combine with their letters, as Indic scripts do."""
    return any(unicodedata.bidirectional(c) in ("R", "AL") or unicodedata.category(c) in ("Mn", "Mc") for c in text)


def _font_for(text: str, size: int) -> Font | None:
    """A font that has every character: Pillow's own for ASCII, and otherwise the best that fontconfig knows."""
    if text.isascii() and text.isprintable():
        return ImageFont.load_default(size)
    needed = {ord(character) for character in text if unicodedata.category(character) != "Cf"}  # joiners have no ink
    pattern = "sans:scalable=true:color=false:charset=" + " ".join(f"{code:x}" for code in needed)
    try:
        answer = subprocess.check_output(
            ["fc-match", "--format=%{index}\n%{charset}\n%{file}", pattern], stderr=subprocess.DEVNULL
        )
        index, charset, file = os.fsdecode(answer).split("\n", 2)
        spans = [[int(end, 16) for end in span.split("-")] for span in charset.split()]
        has_all = all(any(span[0] <= code <= span[-1] for span in spans) for code in needed)
        return ImageFont.truetype(file, size, int(index)) if has_all else None
    except (OSError, ValueError, subprocess.CalledProcessError):  # no fontconfig, no font, or one that Pillow refuses
        return None


def _in_latin_letters(text: str) -> str:
    from anyascii import anyascii

    return " ".join(anyascii(text).split()) or " ".join(f"U+{ord(character):04X}" for character in text)
