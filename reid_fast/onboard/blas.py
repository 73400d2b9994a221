"""Keeping NumPy's and SciPy's matrix products on one thread while a frame is worked on.

A frame's products are too small to gain from more. Each library's BLAS threads would also spin for a while after each
one, on the cores that the networks need.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  (its BLAS has to be loaded in order to be found)
from threadpoolctl import ThreadpoolController

# The limit holds for the whole process, so the first to enter sets it and the last to leave restores it.
_lock, _limit, _holders = threading.Lock(), ExitStack(), 0


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context or a decorator. It may be nested, and entered from several threads."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()
