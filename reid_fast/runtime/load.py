"""Opening a run or a bundle."""

import os
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import Bundle, is_bundle
from reid_fast.runtime.backends import Backend, choose, open_engine


def load(path: str | os.PathLike[str], backend: Backend = "auto", modality: Modality | None = None) -> Embedder:
    """Open a bundle as an engine, or a run as the plain PyTorch reference.

    `backend` is "auto", "tensorrt", "cuda" or "cpu". For a run it only chooses between the GPU and the CPU.
    With `modality`, only what that one needs is loaded.
    """
    folder = Path(path)
    if not folder.is_dir():
        raise ReidError(f"There is no folder {folder}. Give the folder of a run or of a bundle.")
    if is_bundle(folder):
        return open_engine(Bundle.open(folder, modality), backend)

    if backend == "tensorrt":
        raise ReidError(f"{folder} is not a bundle, which TensorRT needs. Run: reid-fast build {folder} --fp16")

    from reid_fast.models.trained import Trained

    return Trained.open(folder).reference(choose(backend, among=("cuda", "cpu")), modality)
