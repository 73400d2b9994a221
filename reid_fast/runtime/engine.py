"""A bundle on a back end. The back end supplies a runner for each of the bundle's graphs."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Codes, Color, Modality, Pixels, Rects, Vectors, modality_codes
from reid_fast.data.frames import DeviceFrame, Frame
from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import CALIBRATION, EMBEDDINGS, IMAGES, MODALITY, Bundle, Graph, Precision
from reid_fast.formats.calibration import Calibration
from reid_fast.runtime.parity import require_crop_parity, require_parity, stored_probes

Tensors = Mapping[str, NDArray[Any]]  # a graph's inputs or outputs, by name


class Session(ABC):
    """Any ONNX graph, ready to run."""

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """The outputs, which belong to the caller. Inputs that the graph does not take are ignored."""

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector would free too late."""


class Runner(ABC):
    """One of a bundle's graphs, ready to embed."""

    crops_on_device = False  # whether it has `run_boxes`
    same_on_every_machine = False  # if so, the checks made when the bundle was built hold here too

    @abstractmethod
    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        """Embed 1 to `max_batch` preprocessed images."""

    def run_boxes(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        """Crop any number of boxes of a frame on the GPU, and embed them."""
        raise NotImplementedError

    def to_host(self, frame: DeviceFrame) -> Frame:
        """A copy of the frame for the CPU to crop. A runner that cannot reach the GPU leaves it there."""
        return frame

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector would free too late."""


class SessionRunner(Runner):
    def __init__(self, session: Session, same_on_every_machine: bool = False) -> None:
        self._session, self.same_on_every_machine = session, same_on_every_machine

    def run(self, pixels: Pixels, codes: Codes) -> Vectors:
        return self._session.run({IMAGES: pixels, MODALITY: codes})[EMBEDDINGS]

    def close(self) -> None:
        self._session.close()


OpenRunner = Callable[[Graph], Runner]


def padded_size(count: int, max_batch: int) -> int:
    """The batch size at which a GPU runs `count` images: 1, 2, 4, or a multiple of 8. Each is prepared once."""
    next_power_of_two = 1 << (count - 1).bit_length()
    next_multiple_of_8 = (count + 7) // 8 * 8
    return min(next_power_of_two, next_multiple_of_8, max_batch)


def padded_sizes(max_batch: int) -> list[int]:
    """Every size that `padded_size` gives, largest first."""
    return sorted({padded_size(count, max_batch) for count in range(1, max_batch + 1)}, reverse=True)


class Engine(Embedder):
    """Of several graphs, each is opened when its modality is first used.

    Args:
        bundle: What to run.
        backend: The back end's name, for messages.
        open_runner: Opens one of the bundle's graphs on that back end.
        verify: Whether a graph has to pass the bundle's probes as it opens. It may have been built on another machine.
        precision: What the back end computes in, if that is not the bundle's precision.
    """

    def __init__(
        self, bundle: Bundle, backend: str, open_runner: OpenRunner, verify: bool, precision: Precision | None = None
    ) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.model.size, manifest.dimension, bundle.modalities, manifest.max_batch)
        self.backend, self.folder, self.trial = backend, bundle.folder, manifest.trial
        self.precision: Precision = precision or manifest.precision
        if manifest.is_imported:
            self._how_to_add_a_modality = "build its ONNX file with --modality visible --modality infrared"
        self._bundle, self._open_runner, self._verify = bundle, open_runner, verify
        self._runners: dict[Graph, Runner] = {}
        self._opening = threading.RLock()
        if len(bundle.graphs) == 1:
            self._runner(bundle.graphs[0])

    @property
    def checksum(self) -> str:
        return self._bundle.manifest.checksum

    def calibration(self) -> Calibration | None:
        if CALIBRATION not in self._bundle.manifest.files:
            return None
        return msgspec.json.decode(self._bundle.file(CALIBRATION).read_bytes(), type=Calibration)

    def _runner(self, graph: Graph) -> Runner:
        with self._opening:
            if graph not in self._runners:
                runner = self._runners[graph] = self._open_runner(graph)
                try:
                    if self._verify and not runner.same_on_every_machine:
                        self._require_parity(graph)
                except BaseException:
                    self._runners.pop(graph).close()
                    raise
            return self._runners[graph]

    def _require_parity(self, graph: Graph) -> None:
        modalities = [modality for modality in graph.modalities if modality in self.modalities]
        probe_sets = stored_probes(self._bundle, modalities)
        require_parity(self, probe_sets, self.precision)
        if self._runners[graph].crops_on_device:
            require_crop_parity(self, probe_sets, self.precision)

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        graphs = self._bundle.graphs
        if len(graphs) == 1:
            return self._runner(graphs[0]).run(pixels, codes)
        vectors = np.empty((len(pixels), self.dimension), np.float32)
        for graph in graphs:
            rows = np.isin(codes, modality_codes(graph.modalities))
            if rows.any():
                vectors[rows] = self._runner(graph).run(pixels if rows.all() else pixels[rows], codes[rows])
        return vectors

    def _embed_rects(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        runner = self._runner(next(graph for graph in self._bundle.graphs if modality in graph.modalities))
        if runner.crops_on_device:
            return self._finite(runner.run_boxes(frame, rects, modality, color))
        if isinstance(frame, DeviceFrame):
            frame = runner.to_host(frame)
        return super()._embed_rects(frame, rects, modality, color)

    def close(self) -> None:
        with self._opening:
            while self._runners:
                self._runners.popitem()[1].close()
