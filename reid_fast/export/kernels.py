"""The compiled kernels that go into a bundle."""

import hashlib
import logging
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.files import cached_folder
from reid_fast.kernels import support

logger = logging.getLogger(__name__)


def compiled_kernels() -> Path | None:
    """They depend only on their source and on Triton, so they are compiled once. None without Triton."""
    if not support.HAS_TRITON:
        logger.warning("Triton is not installed, so the bundle gets no kernels for TensorRT's plugins or GPU crops.")
        return None
    sources = b"".join(path.read_bytes() for path in sorted(Path(support.__file__).parent.glob("*.py")))
    return cached_folder(f"kernels-{version('triton')}-{hashlib.sha256(sources).hexdigest()[:16]}", _compile)


def _compile(folder: Path) -> None:
    logger.info("Compiling the kernels that travel with the bundle.")
    command = [sys.executable, "-m", "reid_fast.kernels.aot", str(folder)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise ReidError(f"Triton could not compile the kernels. Use Triton 3.6 to 3.8. It said: {result.stderr[-600:]}")
