"""A trained network as plain fp32 PyTorch: the yardstick for every engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F

from reid_fast.core.files import sha256
from reid_fast.core.types import Codes, Modality, Pixels, Vectors
from reid_fast.embedder import Embedder
from reid_fast.models.devices import exact_float32
from reid_fast.models.network import Network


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
    backend = "pytorch"
    weights: Path  # once they are stored

    def __init__(self, network: Network, modalities: Sequence[Modality]) -> None:
        self.network = network
        self.device = next(network.parameters()).device
        super().__init__(network.config.size, network.dimension, modalities, max_batch=16)

    @cached_property
    def checksum(self) -> str:
        return sha256(self.weights)

    def descriptors(self, pixels: Pixels, codes: Codes) -> torch.Tensor:
        """Unit vectors that autograd can follow."""
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2).float()
        with exact_float32() if self.device.type == "cuda" else nullcontext():
            return F.normalize(self.network(images, torch.from_numpy(codes).to(self.device)).descriptor)

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        with torch.inference_mode(), _limited_to(self.threads):
            return self.descriptors(pixels, codes).cpu().numpy()
