"""Trained weights, from a run or from the bundle that carries them, and their reference embedder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F

from reid_fast.core.errors import ReidError
from reid_fast.core.files import sha256
from reid_fast.core.types import Codes, Modality, Pixels, Vectors
from reid_fast.embedder import Embedder, diverged
from reid_fast.formats.bundle import WEIGHTS, Bundle, is_bundle, refuse_onnx_file
from reid_fast.formats.networks import ModelConfig
from reid_fast.formats.run import Run
from reid_fast.models.devices import exact_float32
from reid_fast.models.network import Network
from reid_fast.models.registry import load_network


@contextmanager
def _limited_to(threads: int | None) -> Iterator[None]:
    """torch's thread count belongs to the host program, and is put back afterwards."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


class Reference(Embedder):
    """A network run as plain fp32 PyTorch. Every engine is checked against it.

    Args:
        network: In eval mode, on the device that is to run it.
        modalities: Those that it was trained on.
    """

    backend = "pytorch"
    weights: Path  # unset while the network is being trained

    def __init__(self, network: Network, modalities: Sequence[Modality]) -> None:
        self.network = network
        self.device = next(network.parameters()).device
        super().__init__(network.config.size, network.dimension, modalities, max_batch=16)

    @cached_property
    def checksum(self) -> str:
        return sha256(self.weights)

    def descriptors(self, pixels: Pixels, codes: Codes) -> torch.Tensor:
        """Unit vectors that autograd can follow.

        Args:
            pixels: Preprocessed images, (N, H, W, 3) uint8.
            codes: Their modality codes, (N,).
        """
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2).float()
        with exact_float32() if self.device.type == "cuda" else nullcontext():
            descriptors = F.normalize(self.network(images, torch.from_numpy(codes).to(self.device)).descriptor)
        # NaN fails this comparison. So does a descriptor whose length overflowed, which normalising turns to zeros.
        if not (descriptors.norm(dim=1) > 0.5).all():
            raise diverged("The network gives embeddings that are not finite, or are zero")
        return descriptors

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        with torch.inference_mode(), _limited_to(self.threads):
            return self.descriptors(pixels, codes).cpu().numpy()


@dataclass(frozen=True)
class Trained:
    """Where a model's weights are, and what is needed to use them. One of `run` and `bundle` is set."""

    config: ModelConfig
    weights: Path
    modalities: tuple[Modality, ...]
    trial: int  # which of RegDB's splits it was trained on
    run: Run | None = None
    bundle: Bundle | None = None

    @classmethod
    def open(cls, folder: Path) -> "Trained":
        """Read the settings, but not yet the weights.

        Args:
            folder: A finished run, or a bundle.
        """
        refuse_onnx_file(folder)
        if is_bundle(folder):
            bundle = Bundle.open(folder)
            return cls(
                bundle.network_config, bundle.file(WEIGHTS), bundle.modalities, bundle.manifest.trial, bundle=bundle
            )
        run = Run.open(folder)
        return cls(run.recipe.model, run.weights, tuple(run.metadata.modalities), run.recipe.trial, run)

    def reference(self, device: torch.device | str, modality: Modality | None = None) -> Reference:
        """Load the weights.

        Args:
            device: Where the network is to run.
            modality: Load only what this one needs. By default, all that the model was trained on.
        """
        if modality not in (None, *self.modalities):
            raise ReidError(f"The model was not trained on {modality!r} images. Choose {' or '.join(self.modalities)}.")
        modalities = (modality,) if modality else self.modalities
        reference = Reference(load_network(self.config, modalities, self.weights).to(device), modalities)
        reference.folder = self.weights.parent
        reference.weights = self.weights
        reference.trial = self.trial
        return reference
