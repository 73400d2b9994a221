"""Walking folders as users unpack them: any letter case, with stray files in between."""

from pathlib import Path

from reid_fast.core.types import Modality

IMAGE_SUFFIXES = {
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
}
MODALITY_FOLDERS: dict[str, Modality] = {
    "visible": "visible",
    "rgb": "visible",
    "infrared": "infrared",
    "ir": "infrared",
    "thermal": "infrared",
}


def entries(folder: Path) -> list[Path]:
    names = (path.name for path in folder.iterdir())
    ordered = sorted(names, key=lambda name: (name.lower(), name))
    return [folder / name for name in ordered if not name.startswith(".") and name != "__MACOSX"]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def subfolder(folder: Path, name: str) -> Path | None:
    """The subfolder with this lower-case name, in any letter case."""
    return next((path for path in subfolders(folder) if path.name.lower() == name), None)


def images_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()]


def images_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Images at any depth, in a fixed order. Links are followed, except back up the tree."""
    real = folder.resolve()
    if real in above:
        return []
    return images_in(folder) + [p for inner in subfolders(folder) for p in images_under(inner, above | {real})]
