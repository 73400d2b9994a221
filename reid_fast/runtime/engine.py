"""The base of the back ends."""

from reid_fast.runtime.bundle import Bundle
from reid_fast.runtime.embedder import Embedder


class Engine(Embedder):
    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.model.size, manifest.dimension, manifest.modalities, manifest.max_batch)
        self.precision = manifest.precision
