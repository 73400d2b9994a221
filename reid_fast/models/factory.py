"""Making the network that a config describes, fresh or from stored weights."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.formats.networks import EdgeConfig, HFFConfig, ModelConfig
from reid_fast.models.edge import Edge
from reid_fast.models.hff import HFF
from reid_fast.models.network import Network
from reid_fast.models.tfcnet import TFCNet


def create_network(
    config: ModelConfig, modalities: Sequence[Modality], pretrained: bool = False, fused: bool = False
) -> Network:
    """With `fused=False` every equation runs as written; `fused=True` swaps in the kernels, for training."""
    if isinstance(config, HFFConfig):
        return HFF(config, pretrained, fused)
    if isinstance(config, EdgeConfig):
        return Edge(config, pretrained)
    return TFCNet(config, modalities, pretrained, fused)


def load_network(config: ModelConfig, modalities: Sequence[Modality], weights: Path) -> Network:
    """Reads only the weights that these modalities use."""
    with torch.device("meta"):
        network = create_network(config, modalities)
    try:
        with safe_open(weights, "pt") as file:
            network.load_state_dict({name: file.get_tensor(name) for name in network.state_dict()}, assign=True)
    except (SafetensorError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ReidError(
            f"{weights} is damaged or does not fit the recipe beside it ({cause}). Copy it again, or retrain."
        ) from error
    return network.eval()
