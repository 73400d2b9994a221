"""Sharing one GPU among benchmarks that run as separate processes.

Compiling takes minutes and timing takes seconds, so `make gpu-bench` has the cases compile side by side, and each is
then timed while the others wait.
"""

import fcntl

import torch

from bench import tables
from reid_fast.core.files import locked

FOLDER = tables.FILE.parent


class SharedMachine:
    """One benchmark's use of the machine, from its start until `leave`."""

    def __init__(self):
        FOLDER.mkdir(exist_ok=True)
        self._lock = (FOLDER / "machine.lock").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def wait_until_alone(self):
        """Returns once no other benchmark compiles or is being timed. From then on, they wait for this one."""
        torch.cuda.empty_cache()  # those that go first may need the memory
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def leave(self):
        self._lock.close()


def tuning_in_turn():
    """For a tuner's measurement while compiling. Two at once would disturb each other, and choose slower kernels."""
    return locked(FOLDER / "tuning.lock", wait=True)
