"""Index files as users have them: any line ends, either slash, and a letter case that the disk may not share."""

import re
import unicodedata
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.data.text import read_text


def fold_name(name: str) -> str:
    """A form in which names that look alike to a person are equal."""
    return unicodedata.normalize("NFC", name).strip().casefold().encode(errors="backslashreplace").decode()


def fold_label(label: str) -> str:
    """The same for an identity or a camera. Spreadsheets turn 0007 into 7 or 7.0, and all three are one."""
    number = re.fullmatch(r"'?0*(\d+)(?:[.,]00?)?", label.strip())
    return number[1].zfill(4) if number else fold_name(label)


class Locator:
    """Finds the files that an index names. Each folder is listed at most once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, name: str) -> Path | None:
        relative = Path(name.strip().replace("\\", "/"))
        if (self.root / relative).exists():
            return self.root / relative
        path = self.root
        for part in relative.parts:
            if not (path / part).exists():
                if path not in self._listings:
                    self._listings[path] = {fold_name(p.name): p.name for p in path.iterdir()} if path.is_dir() else {}
                if (part := self._listings[path].get(fold_name(part), "")) == "":
                    return None
            path /= part
        return path

    def require(self, name: str, named_by: str = "") -> Path:
        if path := self.find(name):
            return path
        where = f", which {named_by} names" if named_by else ""
        raise ReidError(f"{self.root} has no {name}{where}. Restore it, or unpack the data set again.")

    def identities(self, name: str) -> list[int]:
        """A list of numbers, such as 6,10,17."""
        path = self.require(name)
        words = re.findall(r"[^\s,;]+", read_text(path))
        if not words or not all(word.isdecimal() for word in words):
            raise ReidError(f"{path} is not a list of identity numbers, such as 6,10,17. Restore the original.")
        return sorted(set(map(int, words)))

    def labelled(self, name: str) -> list[tuple[Path, int]]:
        """Lines of a path, then a number."""
        index, rows = self.require(name), []
        for number, line in enumerate(read_text(index).splitlines(), 1):
            if fields := re.fullmatch(r"(.*\S)\s+(\d+)\s*", line):
                rows.append((self.require(fields[1], f"line {number} of {index.name}"), int(fields[2])))
            elif line.strip():
                raise ReidError(f"Line {number} of {index} is not a path followed by a label. Correct it.")
        return rows
