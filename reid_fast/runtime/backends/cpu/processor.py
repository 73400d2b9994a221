"""What the runtimes need to know about the CPU."""

import functools
import os
import re
from pathlib import Path


@functools.cache
def description() -> str:
    """Its name and instruction sets, as Linux gives them. Empty elsewhere."""
    info = Path("/proc/cpuinfo")
    lines = re.findall(r"(?m)^(?:model name|flags|Features|CPU part).*", info.read_text() if info.exists() else "")
    return "\n".join(sorted(set(lines)))


def has_vnni() -> bool:
    return re.search(r"avx(512)?_vnni", description()) is not None


def has_bf16() -> bool:
    return re.search(r"(avx512|amx)_bf16", description()) is not None


def has_amx() -> bool:
    return "amx_int8" in description()


def allowed_cores() -> int | None:
    """How many this process may use, if taskset or a cpuset keeps it from some."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return allowed if allowed != os.cpu_count() else None
