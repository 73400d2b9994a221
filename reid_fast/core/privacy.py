"""Keeping what shows people from the other users of a machine."""

import logging
import stat
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def make_private(path: Path) -> None:
    """Leave a file or a folder to its owner alone. Where the disk cannot, as a FAT memory card cannot, say so."""
    with suppress(OSError):
        path.chmod(0o700 if path.is_dir() else 0o600)
    if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        logger.warning(f"Other users can read {path}, as its permissions cannot be set. Keep it on another disk.")
