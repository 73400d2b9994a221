"""Whether a training step fits in memory, worked out from shapes alone before anything is allocated."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses import FakeTensorMode

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.formats.recipe import Recipe
from reid_fast.models.devices import attention_for_training, autocast, release_freed_memory, training_dtype
from reid_fast.models.network import Network
from reid_fast.models.registry import create_network
from reid_fast.training import ranks
from reid_fast.training.optimizer import rate_scales

logger = logging.getLogger(__name__)

_GB = 1e9
_TRACED_IMAGES = 1 << 14  # so many that what does not grow with the batch is lost in the rounding
_ALLOCATOR_OVERHEAD = 1.1  # rounding and fragmentation
_WORKSPACE = 0.3 * _GB  # for the convolution and matrix libraries
_COMFORTABLE_SHARE = 0.75  # of the free memory; a step that needs more has its activations recomputed
_SMALLEST_BATCH = 4  # two identities with one pair each


class _CgroupFiles(NamedTuple):
    """Where one version of Linux's control groups keeps its memory figures."""

    mount: str
    limit: str
    usage: str
    cache_entries: tuple[str, ...]  # of memory.stat: the file cache counts as usage, but is given up on demand


_CGROUP_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


@dataclass(frozen=True)
class Footprint:
    """The bytes that one process needs for a training step."""

    fixed: float  # the weights, their gradients and the optimiser's state
    per_image: float
    per_image_recomputed: float

    def total(self, images: int, recompute: bool) -> float:
        """For a batch of so many `images`, with or without recomputing activations."""
        return self.fixed + images * (self.per_image_recomputed if recompute else self.per_image)


def plan_memory(recipe: Recipe, modalities: Sequence[Modality], images: int, device: torch.device) -> bool:
    """Whether to recompute activations. Raises if the step does not fit even so.

    Args:
        recipe: What will be trained.
        modalities: Those of the training set.
        images: In each step, over all processes.
        device: Where this process trains.
    """
    footprint = estimate_footprint(recipe, modalities, device)
    free = free_memory(device)
    own_images = images // ranks.count()
    plain = footprint.total(own_images, recompute=False)
    if plain <= _COMFORTABLE_SHARE * free:
        return False
    needed = footprint.total(own_images, recompute=True)
    if needed > free:
        memory = "GPU memory" if device.type == "cuda" else "memory"
        most_images = int((free - footprint.fixed) / footprint.per_image_recomputed) * ranks.count()
        raise ReidError(
            f"A step of {images} images needs about {needed / _GB:.1f} GB of {memory}, and "
            f"{free / _GB:.1f} GB is free. {_remedy(recipe, images, most_images)}"
        )
    if ranks.leads():
        logger.info(
            f"Recomputing activations, so that a step takes about {needed / _GB:.1f} GB and not {plain / _GB:.1f} GB. "
            "That is slower, and changes no result."
        )
    return True


@contextmanager
def explaining_out_of_memory(recipe: Recipe) -> Iterator[None]:
    """Turn a failed allocation into an error with the remedy.

    Args:
        recipe: What is being trained.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_device = isinstance(error, torch.OutOfMemoryError)
        # On a CPU, torch raises a plain RuntimeError.
        on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not (on_device or on_host):
            raise
        memory = "GPU memory" if on_device else "memory"
        raise ReidError(
            f"Training ran out of {memory}. Free some and continue with --resume, or start a new run with a smaller "
            f"batch: lower batch.pairs (now {recipe.batch.pairs}) or batch.identities (now {recipe.batch.identities}) "
            "with --set."
        ) from error


def _remedy(recipe: Recipe, images: int, most_images: int) -> str:
    """Keeps as many identities as it can, since the triplet losses need them more than they need pairs."""
    images_with_one_pair = images // recipe.batch.pairs
    for pairs in range(min(most_images // images_with_one_pair, recipe.batch.pairs), 0, -1):
        if pairs * recipe.batch.identities % ranks.count() == 0:
            return f"Free some, or train a new run with a smaller batch: --set batch.pairs={pairs}"
    if most_images >= _SMALLEST_BATCH:
        return f"Free some, or lower batch.identities and batch.pairs with --set, to {most_images} images or fewer."
    return "No batch of this network fits. Free some, or choose a smaller one, such as with --recipe edge."


def estimate_footprint(recipe: Recipe, modalities: Sequence[Modality], device: torch.device) -> Footprint:
    """Run the network on tensors without data, and count what autograd keeps for the backward pass.

    Args:
        recipe: What will be trained.
        modalities: Those of the training set.
        device: Decides the precision and the form of attention.
    """
    with torch.device("meta"):
        network = create_network(recipe.model, modalities)
    scales = rate_scales(network, recipe.optimizer)
    for parameter, scale in scales.items():
        parameter.requires_grad_(scale > 0)
    weights = sum(parameter.nbytes for parameter in scales)
    trained = sum(parameter.nbytes for parameter in scales if parameter.requires_grad)
    dtype = training_dtype(recipe.precision, device)

    optimizer_state = trained * (2 if recipe.optimizer.name == "adamw" else 1)
    gradients = trained * (2 if ranks.count() > 1 else 1)  # DistributedDataParallel keeps a copy
    half_precision_weights = 0 if dtype == torch.float32 else weights / 2
    fixed = weights + gradients + optimizer_state + half_precision_weights

    with attention_for_training(device, network.has_few_tokens):
        kept, recomputed = _activation_bytes(network, modalities[0], dtype)
    return Footprint(*(_ALLOCATOR_OVERHEAD * size for size in (fixed + _WORKSPACE, kept, recomputed)))


def _activation_bytes(network: Network, modality: Modality, dtype: torch.dtype) -> tuple[float, float]:
    """The peak per image when all activations are kept, and when the blocks' are recomputed."""
    always_kept: set[UntypedStorage] = set()
    kept_by_block: list[set[UntypedStorage]] = []
    current = always_kept

    def enter_block(block: nn.Module, inputs: tuple[Any, ...]) -> None:
        nonlocal current
        always_kept.add(inputs[0].untyped_storage())
        current = set()
        kept_by_block.append(current)

    def leave_block(*unused: object) -> None:
        nonlocal current
        current = always_kept

    def keep(tensor: Tensor) -> Tensor:
        current.add(tensor.untyped_storage())
        return tensor.detach()

    for block in network.blocks():
        block.register_forward_pre_hook(enter_block)
        block.register_forward_hook(leave_block)
    # Meta tensors would do, except that they ignore autocast and store attention's whole matrix.
    cpu = torch.device("cpu")
    with FakeTensorMode(), autocast(cpu, dtype), torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
        _give_fake_weights(network)
        images = torch.empty(_TRACED_IMAGES, *network.config.size, 3).permute(0, 3, 1, 2)
        always_kept.add(images.untyped_storage())
        network.forward_one_modality(images, torch.empty(_TRACED_IMAGES, dtype=torch.int32), modality)

    def per_image(storages: set[UntypedStorage]) -> float:
        return sum(storage.nbytes() for storage in storages) / _TRACED_IMAGES

    # A block's backward pass needs about as much again as its forward pass kept.
    largest_block = max(map(per_image, kept_by_block), default=0)
    return per_image(always_kept.union(*kept_by_block)) + largest_block, per_image(always_kept) + 2 * largest_block


def _give_fake_weights(network: nn.Module) -> None:
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on `device`, without swapping."""
    release_freed_memory()  # such as that of an experiment's previous run
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free
    return free_host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def free_host_memory(root: Path = Path("/")) -> int:
    """The least that the machine and any of this process's control groups, such as a container's, have left.

    Args:
        root: Where `proc` and `sys` are. Without them, as on macOS, all of the machine's memory counts as free.
    """
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([1024 * _read_table(root / "proc/meminfo")["MemAvailable:"], *_free_in_cgroups(root)])


def _free_in_cgroups(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in os.fsdecode(memberships.read_bytes()).splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_entries = _CGROUP_V1 if controllers else _CGROUP_V2  # version 2 names none
        # A parent's limit binds too, and a container may see its own group at the top of the mount.
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            limit = (folder / limit_file).read_text().strip() if (folder / limit_file).exists() else "max"
            if limit != "max":
                statistics = _read_table(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                cache = sum(statistics.get(entry, 0) for entry in cache_entries)
                yield int(limit) - int((folder / usage_file).read_text()) + cache


def _read_table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
