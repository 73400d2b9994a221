"""People's names, in a form in which those that look the same are the same."""

import re
import unicodedata

from reid_fast.core.errors import ReidError

MAX_NAME = 200

# Unicode's Default_Ignorable_Code_Point property, which `unicodedata` lacks.
_INVISIBLE = re.compile(
    r"[\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    r"\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]+"
)
_TAGS = re.compile(r"[\U000e0020-\U000e007f]+")  # after a black flag, they spell the region whose flag is drawn
_NON_JOINER, _JOINER, _BLACK_FLAG, _BLANK_BRAILLE = "\u200c", "\u200d", "\U0001f3f4", "\u2800"
_VIRAMA = 9  # the combining class of the mark that fuses two consonants in Indic scripts
_NEVER_JOIN_THE_NEXT = "ءآأؤإاةدذرزوژڈڑۀے"  # Arabic-script letters that need no non-joiner after them
_DISTINCT_FORMS = ("<super>", "<sub>", "<circle>")  # compatibility forms that anyone can tell from the plain letter


def canonical_name(name: str) -> str:
    """The one spelling of all the names that look like this one. Letter case is kept.

    A stored name with no visible character is spelled out in escapes, so that it can be listed and removed.
    """
    return _visible_text(name) or ascii(" ".join(name.split()))[1:-1]


def valid_name(name: str) -> str:
    """The canonical form of a name that is to be enrolled."""
    is_text = isinstance(name, str) and not any(unicodedata.category(c) in ("Cc", "Cs") for c in name.strip())
    text = _visible_text(name) if is_text else ""
    if not 0 < len(text) <= MAX_NAME:
        raise ReidError(f"{name!r:.60} cannot be a name. Give 1 to {MAX_NAME} characters of text on one line.")
    return text


def _visible_text(name: str) -> str:
    if not name.isascii():
        name = "".join(map(_plain_form, name)).replace(_BLANK_BRAILLE, " ")
        # Normalising reorders accents, after which a joiner that was kept may no longer show.
        while (reduced := unicodedata.normalize("NFC", _INVISIBLE.sub(_part_that_shows, name))) != name:
            name = reduced
    return " ".join(name.split())


def _plain_form(character: str) -> str:
    is_distinct = unicodedata.decomposition(character).startswith(_DISTINCT_FORMS)
    return character if is_distinct else unicodedata.normalize("NFKC", character)


def _part_that_shows(invisible: re.Match[str]) -> str:
    """Of a run of invisible characters, those that change how their neighbours are drawn."""
    run, before, after = invisible[0], invisible.string[: invisible.start()], invisible.string[invisible.end() :][:1]
    if before.endswith(_BLACK_FLAG) and (tags := _TAGS.match(run)):
        return tags[0]
    if not before or not after.strip():
        return ""
    if unicodedata.combining(before[-1]) == _VIRAMA:
        return next((character for character in run if character in (_NON_JOINER, _JOINER)), "")
    letter = next((character for character in reversed(before) if not unicodedata.combining(character)), " ")
    letters_would_join = _is_arabic_letter(letter) and _is_arabic_letter(after) and letter not in _NEVER_JOIN_THE_NEXT
    if _NON_JOINER in run and letters_would_join:
        return _NON_JOINER
    return _JOINER if _JOINER in run and _is_emoji(letter) and _is_emoji(after) else ""


def _is_arabic_letter(character: str) -> bool:
    return character.isalpha() and unicodedata.bidirectional(character) == "AL"


def _is_emoji(character: str) -> bool:
    """By block rather than by category, since an older Python does not know the newer ones."""
    return "\U0001f000" <= character <= "\U0001faff" or "\u2190" <= character <= "\u2bff"
