"""Where engines and the results of timing contests are kept.

If the user's cache cannot be written, as on a drone with a read-only disk, what is in it is still used. New entries
then go to a temporary folder that lasts as long as the process.
"""

import functools
import hashlib
import logging
import shutil
import tempfile
from pathlib import Path

from reid_fast.core.files import cache_folder
from reid_fast.runtime.fork import finalize_in_this_process

logger = logging.getLogger(__name__)

_temporary_caches: dict[Path, Path] = {}  # by the cache that each stands in for


def short_hash(content: str | bytes) -> str:
    """A file name for a cache entry."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:24]


def path_to_read(entry: str) -> Path:
    """Where this entry is, if it exists. `entry` is a path within the cache."""
    temporary = _temporary_caches.get(cache_folder())
    return temporary / entry if temporary and (temporary / entry).exists() else cache_folder() / entry


def path_to_write(entry: str) -> Path:
    """Where this entry can be written."""
    cache = cache_folder()
    try:
        (cache / entry).parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=(cache / entry).parent).close()
    except OSError as error:
        if cache not in _temporary_caches:
            logger.warning(
                f"{cache} cannot be written ({error.strerror}), so what is built or timed now lasts for this process "
                "only. To keep it, set XDG_CACHE_HOME to a folder that can be written."
            )
            _temporary_caches[cache] = Path(tempfile.mkdtemp(prefix="reid-fast-"))
            finalize_in_this_process(logger, functools.partial(shutil.rmtree, _temporary_caches[cache], True))
        return _temporary_caches[cache] / entry
    return cache / entry
