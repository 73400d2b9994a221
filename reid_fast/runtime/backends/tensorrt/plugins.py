"""Compiling the plugin library on the device, from this package's C++ and the bundle's kernels, and loading it."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from reid_fast.core.errors import ReidError
from reid_fast.formats.bundle import KERNELS, Bundle
from reid_fast.formats.kernels import read_kernel_index

LIBRARY = "libreid_plugins.so"


def native_sources() -> Path:
    """The folder with CMakeLists.txt and kernels/: inside an installed package, or the clone's root."""
    package = Path(__file__).parents[3]
    return package / "native" if (package / "native").is_dir() else package.parent


def compile_plugins(bundle: Bundle, folder: Path) -> Path:
    index = read_kernel_index(bundle)
    if index is None:
        raise ReidError("the bundle has no kernels for this version. Build it again where Triton is installed.")
    if shutil.which("cmake") is None:
        raise ReidError("cmake is not installed. Install cmake and g++.")
    for image in index.images:
        bundle.file(f"{KERNELS}/{image.file}")
    kernels = (bundle.folder / KERNELS).resolve()
    for arguments in (["-S", native_sources(), "-B", folder, f"-DREID_KERNELS={kernels}"], ["--build", folder]):
        result = subprocess.run(["cmake", *map(str, arguments)], capture_output=True, text=True, check=False)
        if result.returncode:
            raise ReidError(
                f"cmake failed. Install g++ and cmake 3.19 or later. It said: {result.stderr.strip()[-600:]}"
            )
    if not (folder / LIBRARY).is_file():
        raise ReidError("TensorRT's or CUDA's headers were not found. Install them, or set TENSORRT_INCLUDE_DIR.")
    return folder / LIBRARY


def load_plugins_in(folder: Path, trt: Any) -> None:
    """If this folder has a plugin library. Once per process is enough: every build of it offers the same plugins."""
    library = folder / LIBRARY
    if not library.exists():
        return
    registry = trt.get_plugin_registry()
    is_loaded = any(creator.name == "ReidNca" for creator in registry.all_creators)
    if not is_loaded and not registry.load_library(str(library)):
        raise ReidError(f"TensorRT could not load {library}. Delete {folder}, and run reid-fast check again.")
