"""The `cpu` back end: ONNX Runtime, or OpenVINO where that is installed and faster. It needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from reid_fast.core.errors import OUT_OF_MEMORY, ReidError


@contextmanager
def explained(runtime: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtimes' exceptions share no base, and only their text tells the cause
        if isinstance(error, MemoryError) or "bad_alloc" in str(error) or "Failed to allocate" in str(error):
            raise ReidError(OUT_OF_MEMORY) from error
        raise ReidError(
            f"{runtime} cannot run the network ({error}). Export it again with standard operations."
        ) from error
