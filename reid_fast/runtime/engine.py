"""A bundle on a back end. Each of its graphs gets a runner, which is all that a back end supplies."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from reid_fast.core.types import MODALITIES, Codes, Color, Modality, Pixels, Rects, Vectors
from reid_fast.data.frames import Frame
from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import CALIBRATION, WEIGHTS, Bundle, Graph, Precision
from reid_fast.formats.calibration import Calibration
from reid_fast.runtime.parity import require_crop_parity, require_parity, stored_probes


class Runner(ABC):
    def crops(self, dtype: np.dtype[Any], color: Color) -> bool:
        """Whether `run_boxes` takes such a frame."""
        return False

    @abstractmethod
    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        """Embed 1 to `max_batch` preprocessed images."""

    def run_boxes(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        """Crop on the GPU and embed any number of boxes of a frame."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector would free too late."""


def buckets(count: int, max_batch: int) -> Iterator[tuple[slice, int]]:
    """Split rows into batches, each with the recorded size it runs at: 1, 2, 4, then multiples of 8."""
    for start in range(0, count, max_batch):
        size = min(count - start, max_batch)
        yield (
            slice(start, start + size),
            min(1 << (size - 1).bit_length() if size <= 8 else -(-size // 8) * 8, max_batch),
        )


class Engine(Embedder):
    """Of several graphs, each is opened when its modality is first used. With `verify` it then has to pass
    the bundle's probes, since the bundle may have been built on another machine."""

    def __init__(self, bundle: Bundle, backend: str, open_runner: Callable[[Graph], Runner], verify: bool) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.model.size, manifest.dimension, bundle.modalities, manifest.max_batch)
        self.backend, self.folder, self.trial = backend, bundle.folder, manifest.trial
        self.precision: Precision = "fp16" if (backend, manifest.precision) == ("cuda", "int8") else manifest.precision
        self._bundle, self._open_runner, self._verify = bundle, open_runner, verify
        self._runners: dict[Graph, Runner] = {}
        self._opening = threading.RLock()
        if len(bundle.graphs) == 1:
            self._runner(bundle.graphs[0])

    @property
    def checksum(self) -> str:
        return self._bundle.manifest.files[WEIGHTS].sha256

    def calibration(self) -> Calibration | None:
        if CALIBRATION not in self._bundle.manifest.files:
            return None
        return msgspec.json.decode(self._bundle.file(CALIBRATION).read_bytes(), type=Calibration)

    def _runner(self, graph: Graph) -> Runner:
        with self._opening:
            if graph not in self._runners:
                self._runners[graph] = self._open_runner(graph)
                try:
                    if self._verify:
                        self._check(graph)
                except BaseException:
                    self._runners.pop(graph).close()
                    raise
            return self._runners[graph]

    def _check(self, graph: Graph) -> None:
        modalities = [modality for modality in graph.modalities if modality in self.modalities]
        probe_sets = stored_probes(self._bundle, modalities)
        require_parity(self, probe_sets, self.precision)
        if self._runners[graph].crops(np.dtype(np.uint8), "bgr"):
            require_crop_parity(self, probe_sets, self.precision)

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        graphs = self._bundle.graphs
        if len(graphs) == 1:
            return self._runner(graphs[0]).run(pixels, codes)
        vectors = np.empty((len(pixels), self.dimension), np.float32)
        for graph in graphs:
            rows = np.isin(codes, [MODALITIES.index(modality) for modality in graph.modalities])
            if rows.any():
                vectors[rows] = self._runner(graph).run(pixels if rows.all() else pixels[rows], codes[rows])
        return vectors

    def _embed_rects(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        runner = self._runner(next(graph for graph in self._bundle.graphs if modality in graph.modalities))
        if not runner.crops(frame.dtype, color):
            return super()._embed_rects(frame, rects, modality, color)
        return self._finite(runner.run_boxes(frame, rects, modality, color))

    def close(self) -> None:
        with self._opening:
            while self._runners:
                self._runners.popitem()[1].close()
