"""Keeping ONNX Runtime from aborting on an Arm processor with cores turned off, as a Jetson's power modes do.

As its library loads, ONNX Runtime sizes a table by the cores that are online, and indexes it by the numbers of cores
that Linux lists as `present`, which includes those that are off. The failed bounds check ends the process, and Python
cannot catch it. A temporary copy of the library that reads `online` in place of `present` sees the true cores.
"""

import importlib.util
import platform
import re
import sys
import tempfile
import threading
from importlib.metadata import distributions
from pathlib import Path

_CORES = Path("/sys/devices/system/cpu")
_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
_FIRST_SAFE_VERSION = (1, 32)  # there is none for Python 3.10, which JetPack 6 has
_lock = threading.Lock()


def make_onnx_runtime_safe() -> bool:
    """Whether `import onnxruntime` is safe once this returns. Where it would abort, the copy is loaded first."""
    with _lock:
        if not _would_abort():
            return True
        # With a gap among the cores that are on, the highest number is beyond the table either way.
        if not re.fullmatch(r"0(-\d+)?\s*", (_CORES / "online").read_text()):
            return False
        try:
            _load_corrected_copy()
        except (ImportError, OSError):  # the temporary folder is full, or may hold no programs
            return False
        return True


def _would_abort() -> bool:
    if platform.machine() != "aarch64" or _EXTENSION in sys.modules or not (_CORES / "present").exists():
        return False
    if (_CORES / "present").read_text() == (_CORES / "online").read_text():
        return False
    versions = (tuple(map(int, each.version.split(".")[:2])) for each in distributions(name="onnxruntime"))
    return next(versions, (0, 0)) < _FIRST_SAFE_VERSION


def _load_corrected_copy() -> None:
    package = importlib.util.find_spec("onnxruntime")
    if package is None or package.origin is None:
        raise ImportError("ONNX Runtime is not installed.")
    folder = Path(package.origin).with_name("capi")
    library = next(folder.glob("onnxruntime_pybind11_state*.so"), folder / "onnxruntime_pybind11_state.so")
    present, code = bytes(_CORES / "present"), library.read_bytes()
    if present not in code:
        raise ImportError("This build of ONNX Runtime finds the cores in another way.")

    with tempfile.TemporaryDirectory() as scratch:
        for sibling in folder.glob("lib*"):  # the library looks for these beside itself
            Path(scratch, sibling.name).symlink_to(sibling)
        copy = Path(scratch, library.name)
        copy.write_bytes(code.replace(present, bytes(_CORES / "online").ljust(len(present), b"\0")))
        spec = importlib.util.spec_from_file_location(_EXTENSION, copy)
        assert spec and spec.loader
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
    sys.modules[_EXTENSION] = extension
