"""Finding files as users unpack them: in any letter case, named with either slash, and with stray files in between."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.text import read_text

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".gif",
    ".avif",
    ".heic",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
)
MODALITY_FOLDERS: dict[str, Modality] = {
    "visible": "visible",
    "rgb": "visible",
    "infrared": "infrared",
    "ir": "infrared",
    "thermal": "infrared",
}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in the same order on every system, without hidden files."""
    return [folder / entry.name for entry in _scan(folder)]


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    """Unlike a path, an entry knows whether it is a folder without asking the disk again."""
    with os.scandir(folder) as found:
        visible = [entry for entry in found if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: (entry.name.lower(), entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # an entry raises for a link that loops


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _scan(folder) if _is_folder(entry)]


def subfolder(folder: Path, name: str) -> Path | None:
    """The subfolder with this lower-case name, in any letter case."""
    return next((path for path in subfolders(folder) if path.name.lower() == name), None)


def images_in(folder: Path) -> list[Path]:
    named = (entry for entry in _scan(folder) if entry.name.lower().endswith(IMAGE_SUFFIXES))
    return [folder / entry.name for entry in named if not _is_folder(entry)]


def images_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Images at any depth, in a fixed order. Links are followed, except to the folders `above`, which would loop."""
    real = folder.resolve()
    if real in above:
        return []
    return images_in(folder) + [p for inner in subfolders(folder) for p in images_under(inner, above | {real})]


def require_images(path: Path) -> list[Path]:
    """The file itself, or the images at any depth in the folder."""
    if not path.exists():
        raise ReidError(f"There is no file or folder {path}. Check the path.")
    found = images_under(path) if path.is_dir() else [path]
    if not found:
        raise ReidError(f"{path} holds no images. Give a folder of person crops.")
    return found


def labelled_by_folder(folder: Path) -> Iterator[tuple[Path, Modality | None]]:
    """A folder named after a modality labels the images in it, as in the own-data layout."""
    above = folder.resolve().parts[-2:]
    for path in require_images(folder):
        names = (*above, *path.relative_to(folder).parts[:-1])
        labels = [MODALITY_FOLDERS[name.lower()] for name in names if name.lower() in MODALITY_FOLDERS]
        yield path, labels[-1] if labels else None


def fold_name(name: str) -> str:
    """A form in which names that look alike to a person are equal."""
    return unicodedata.normalize("NFC", name).strip().casefold().encode(errors="backslashreplace").decode()


def fold_label(label: str) -> str:
    """`fold_name` for an identity or a camera. Spreadsheets turn 0007 into 7 or 7.0, and all three are one."""
    number = re.fullmatch(r"'?0*(\d+)(?:[.,]00?)?", label.strip())
    return number[1].zfill(4) if number else fold_name(label)


class Locator:
    """Finds the files that a list names, with either slash and in any letter case. No folder is listed twice.

    Args:
        root: The folder to which the names are relative.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, name: str) -> Path | None:
        """The file or folder with this relative path, or None."""
        relative = Path(name.strip().replace("\\", "/"))
        if (self.root / relative).exists():
            return self.root / relative
        path = self.root
        for part in relative.parts:
            on_disk = part if (path / part).exists() else self._listing(path).get(fold_name(part))
            if on_disk is None:
                return None
            path /= on_disk
        return path

    def _listing(self, folder: Path) -> dict[str, str]:
        if folder not in self._listings:
            names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
            self._listings[folder] = {fold_name(name): name for name in names}
        return self._listings[folder]

    def require(self, name: str, named_by: str = "") -> Path:
        """As `find`, but a missing file is an error, which says that `named_by` asked for it."""
        if path := self.find(name):
            return path
        where = f", which {named_by} names" if named_by else ""
        raise ReidError(f"{self.root} has no {name}{where}. Restore it, or unpack the data set again.")

    def identities(self, name: str) -> list[int]:
        """The identities in a file of numbers, such as 6,10,17."""
        path = self.require(name)
        words = re.findall(r"[^\s,;]+", read_text(path))
        if not words or not all(word.isdecimal() for word in words):
            raise ReidError(f"{path} is not a list of identity numbers, such as 6,10,17. Restore the original.")
        return sorted(set(map(int, words)))

    def labelled(self, name: str) -> list[tuple[Path, int]]:
        """The images and labels in a file whose lines each have a path and then a number."""
        index, rows = self.require(name), []
        for number, line in enumerate(read_text(index).splitlines(), 1):
            if fields := re.fullmatch(r"(.*\S)\s+(\d+)\s*", line):
                rows.append((self.require(fields[1], f"line {number} of {index.name}"), int(fields[2])))
            elif line.strip():
                raise ReidError(f"Line {number} of {index} is not a path followed by a label. Correct it.")
        return rows
