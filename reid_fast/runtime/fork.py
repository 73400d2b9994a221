"""Letting a child exit that was forked after a model was loaded.

The child inherits the runtimes' objects, but not their threads or their CUDA context. Destroying such an object waits
for ever for a thread that does not exist, so a child never destroys them.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any

_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def leak_in_forked_children(owner: object) -> None:
    """In a child, whatever the attributes of `owner` hold at the time of the fork is never freed."""
    _owners.add(owner)


def _leak() -> None:
    for owner in _owners:
        # A reference that nobody gives back outlasts even the interpreter's shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(vars(owner).values())))


os.register_at_fork(after_in_child=_leak)


def finalize_in_this_process(owner: object, clean_up: Callable[[], object]) -> weakref.finalize:
    """Like `weakref.finalize`, except that a forked child leaves its parent's resources alone."""
    process = os.getpid()
    return weakref.finalize(owner, lambda: clean_up() if os.getpid() == process else None)
