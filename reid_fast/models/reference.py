"""A trained network as plain fp32 PyTorch: the yardstick for every engine."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file

from reid_fast.data.dataset import Modality
from reid_fast.data.preprocess import Pixels
from reid_fast.errors import ReidError
from reid_fast.models.config import HFFConfig
from reid_fast.models.devices import exact_float32
from reid_fast.models.hff import HFF
from reid_fast.runtime.embedder import Codes, Embedder, Vectors


def load_network(config: HFFConfig, weights: Path) -> HFF:
    with torch.device("meta"):
        network = HFF(config)
    try:
        network.load_state_dict(load_file(weights), assign=True)
    except (SafetensorError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ReidError(
            f"{weights} is damaged or does not fit the recipe beside it ({cause}). Copy it again, or retrain."
        ) from error
    return network.eval()


class Reference(Embedder):
    backend = "pytorch"

    def __init__(self, network: HFF, modalities: Sequence[Modality]) -> None:
        self.network = network
        self.device = next(network.parameters()).device
        super().__init__(network.config.size, network.dimension, modalities, max_batch=16)

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2).float()
        with torch.inference_mode(), exact_float32():
            features = self.network(images, torch.from_numpy(codes).to(self.device))
            return F.normalize(features.descriptor).cpu().numpy()
