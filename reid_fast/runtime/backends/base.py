"""What a back end has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from reid_fast.embedder import Embedder
from reid_fast.formats.bundle import Bundle, Graph, Precision
from reid_fast.runtime.contest import Winners
from reid_fast.runtime.engine import OpenRunner, Session
from reid_fast.runtime.parity import Probes
from reid_fast.runtime.uploads import Uploader

if TYPE_CHECKING:
    import onnx

BackendName = Literal["auto", "tensorrt", "cuda", "cpu"]

NO_GPU = "no NVIDIA GPU or driver was found. Check nvidia-smi, or choose the cpu back end."


class Sessions(NamedTuple):
    """The ways in which a back end can run one ONNX graph."""

    openers: dict[str, Callable[[], Session]]  # the exact one first; the others may be faster, and have to be compared
    winners: Winners  # where the result of that comparison is kept


class Backend(ABC):
    """A module that defines one imports its libraries late, so that every back end can be listed on any machine."""

    name: BackendName
    uses_gpu: bool
    runs_any_onnx: bool  # whether it has `sessions`, or runs this project's own networks only

    @abstractmethod
    def why_missing(self) -> str | None:
        """The cause and the remedy, if it cannot run here."""

    def precision_of(self, bundle: Bundle) -> Precision:
        """What it computes this bundle in."""
        return bundle.manifest.precision

    def prepare(self, bundle: Bundle, graph: Graph, probe_sets: dict[str, Probes], again: bool) -> list[str]:
        """Do the slow work that this machine needs once per graph, unless it is done and `again` is false.

        Gives notes for the user on what was tried and kept.
        """
        return []

    @abstractmethod
    def opener(self, bundle: Bundle, threads: int | None) -> OpenRunner:
        """A function that opens the bundle's graphs. Raises at once if one of them has to be prepared first."""

    def uploader(self, model: Embedder) -> Uploader | None:
        """What lets its `sessions` and this model share one copy of each frame on the GPU, if any."""
        return None

    def sessions(self, model: "onnx.ModelProto", threads: int | None, precision: Precision = "fp32") -> Sessions:
        """For somebody else's network, whose inputs have fixed shapes. `precision` is the one that it is in."""
        raise NotImplementedError
