"""OpenVINO's compiled models, kept in the cache: opening one takes a fraction of the time that compiling it does."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from reid_fast.core.files import staged
from reid_fast.runtime.cache import path_to_read, path_to_write, short_hash

_FOLDER = "openvino"
_MAX_BYTES = 2 << 30  # of all the models together. Beyond that, those that were written longest ago are deleted


def cached_model(core: Any, settings: dict[str, Any], conditions: object, compile_model: Callable[[], Any]) -> Any:
    """The stored model, or else a newly compiled one, which is then stored.

    Args:
        core: OpenVINO's.
        settings: Those that the model is compiled with.
        conditions: Whatever else decides the result, such as the graph's hash and the processor.
        compile_model: Makes it.
    """
    entry = f"{_FOLDER}/{short_hash(repr((settings, conditions)))}.blob"
    with suppress(OSError, RuntimeError):  # missing or damaged
        return core.import_model(path_to_read(entry).read_bytes(), "CPU", settings)
    model, exported = compile_model(), io.BytesIO()
    model.export_model(exported)
    path = path_to_write(entry)
    with suppress(OSError):  # a full disk, or another process that deletes the same files, costs only time
        with staged(path) as draft:
            draft.write_bytes(exported.getbuffer())
        _delete_the_oldest(path.parent)
    return model


def _delete_the_oldest(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob("*.blob"), key=lambda path: path.stat().st_mtime, reverse=True):
        total += path.stat().st_size
        if total > _MAX_BYTES:
            path.unlink()
