"""The list of networks, and the functions that make, load and fold any of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.formats.networks import EdgeConfig, HFFConfig, ModelConfig, TFCNetConfig
from reid_fast.formats.recipe import Recipe
from reid_fast.models.edge import Edge, fold_edge
from reid_fast.models.folded import Folded
from reid_fast.models.hff import HFF, HFFObjective, fold_hff
from reid_fast.models.losses import Objective, TrainingSet
from reid_fast.models.network import Network
from reid_fast.models.operations import FUSED, Operations
from reid_fast.models.tfcnet import TFCNet, TFCNetObjective, fold_tfcnet


class Architecture(NamedTuple):
    """A network's parts. They take the arguments of `create_network`, `fold` and `create_objective`."""

    network: Callable[[Any, Sequence[Modality], bool, bool], Network]
    fold: Callable[[Any, Modality, Operations], Folded]
    objective: Callable[[Recipe, int, TrainingSet], Objective]


ARCHITECTURES: dict[type[ModelConfig], Architecture] = {
    HFFConfig: Architecture(HFF, fold_hff, HFFObjective),
    TFCNetConfig: Architecture(TFCNet, fold_tfcnet, TFCNetObjective),
    EdgeConfig: Architecture(Edge, fold_edge, HFFObjective),
}


def create_network(
    config: ModelConfig, modalities: Sequence[Modality], pretrained: bool = False, fused: bool = False
) -> Network:
    """A new network, in training mode.

    Args:
        config: Which network, and its settings.
        modalities: Those that it has to serve. TFCNet gets a stream for each.
        pretrained: Start from ImageNet weights, which are downloaded on first use.
        fused: Use the Triton kernels on a GPU. Otherwise every equation runs as it is written.
    """
    return ARCHITECTURES[type(config)].network(config, modalities, pretrained, fused)


def load_network(config: ModelConfig, modalities: Sequence[Modality], weights: Path) -> Network:
    """A trained network, in eval mode on the CPU.

    Args:
        config: The settings that it was trained with.
        modalities: Those that it has to serve. Weights that only another modality uses are not read.
        weights: A safetensors file.
    """
    with torch.device("meta"):
        network = create_network(config, modalities)
    try:
        network.load_state_dict(dict(read_tensors(weights, network.state_dict())), assign=True)
    except (SafetensorError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ReidError(
            f"{weights} is damaged or does not fit the recipe beside it ({cause}). Copy it again, or retrain."
        ) from error
    return network.float().eval()  # the starter stores its weights in fp16


def read_tensors(path: Path, names: Iterable[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Read tensors one at a time. This goes through NumPy, as the torch reader refuses a path that is not UTF-8.

    Args:
        path: A safetensors file.
        names: The tensors to read. By default, all.
    """
    with safe_open(path, "numpy") as file:
        for name in names or file.keys():
            yield name, torch.from_numpy(file.get_tensor(name))


@torch.no_grad()
def fold(network: Network, modality: Modality, ops: Operations = FUSED) -> Folded:
    """A copy of the network that gives the same embeddings with less work, and cannot be trained.

    Args:
        network: It is left unchanged.
        modality: The one that the copy serves. Without `config.streams_per_modality`, it serves the other too.
        ops: The implementations of the operations that have kernels.
    """
    return ARCHITECTURES[type(network.config)].fold(network, modality, ops)


def create_objective(recipe: Recipe, dimension: int, training_set: TrainingSet) -> Objective:
    """The loss that the recipe's network is trained with.

    Args:
        recipe: Names the network, and weights the terms.
        dimension: That of the network's descriptor.
        training_set: How many identities and modalities there are.
    """
    return ARCHITECTURES[type(recipe.model)].objective(recipe, dimension, training_set)
