"""One training step, and the state that it changes."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from torch import Tensor, nn

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Vectors, modality_codes
from reid_fast.data.dataset import Sample, SeenTogether, modalities_of
from reid_fast.formats.recipe import Recipe
from reid_fast.models.devices import attention_for_training, autocast, training_dtype
from reid_fast.models.losses import Losses, Objective, TrainingSet
from reid_fast.models.network import Features, Network
from reid_fast.models.registry import create_network, create_objective, read_tensors
from reid_fast.training import ranks
from reid_fast.training.augment import augment
from reid_fast.training.batches import PairSampler, decode_once
from reid_fast.training.distillation import distillation_loss
from reid_fast.training.optimizer import create_optimizer, rate_factor, rate_scales
from reid_fast.training.recompute import recomputing
from reid_fast.training.replay import GraphReplay
from reid_fast.training.tracks import UnlinkedTracks


class _NetworkAndObjective(nn.Module):
    """One module, as DistributedDataParallel needs. Its attributes' names are in the checkpoint's keys."""

    def __init__(self, network: Network, objective: Objective, dtype: torch.dtype, recompute: bool) -> None:
        super().__init__()
        self.network = network
        self.objective = objective
        self.dtype = dtype
        self.recompute = recompute

    def forward(
        self, images: Tensor, codes: Tensor, labels: Tensor, strangers: Tensor, targets: Tensor | None = None
    ) -> Losses:
        """`labels` and `strangers` are all processes'. Any unlabelled images follow this process's labelled ones."""
        with autocast(images.device, self.dtype), recomputing(self.network.blocks() if self.recompute else ()):
            descriptor, pixels, parts = self.network(images, codes)
        labelled = slice(len(labels) // ranks.count())
        features = Features(
            descriptor[labelled],
            None if pixels is None else pixels[labelled],
            ranks.whole_batch(parts[labelled].float()),
        )
        losses = self.objective(features, labels, strangers)
        if targets is None:
            return losses
        distil = distillation_loss(ranks.whole_batch(descriptor.float()), ranks.whole_batch(targets))
        return losses | {"loss": losses["loss"] + self.objective.settings.distil * distil, "distil": distil}


class Trainer:
    """A network with its optimiser and its decoded images. Under torchrun, the processes share each batch's pairs.

    Args:
        recipe: What to train, and how.
        samples: The labelled training images.
        device: Where to train.
        pretrained: Start from ImageNet weights. Pointless if other weights are about to be loaded.
        unlabelled: Further images, which only the distillation loss sees.
        targets: A teacher's embeddings of `samples` and then of `unlabelled`.
        recompute: Save memory by running each block again in the backward pass. The results are the same.
        seen_together: The data set's, if the samples' identities are unlinked tracks.
    """

    def __init__(
        self,
        recipe: Recipe,
        samples: Sequence[Sample],
        device: torch.device,
        pretrained: bool,
        unlabelled: Sequence[Sample] = (),
        targets: Vectors | None = None,
        recompute: bool = False,
        seen_together: SeenTogether | None = None,
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.sampler = PairSampler(samples, recipe.batch, recipe.seed)
        pairs = self.sampler.batch_size // 2
        if pairs % ranks.count():
            raise ReidError(f"{ranks.count()} processes cannot share {pairs} pairs evenly. Change batch.pairs.")
        self.pixels = decode_once([*samples, *unlabelled], recipe.model.size)
        self.codes = modality_codes(sample.modality for sample in (*samples, *unlabelled))
        self._targets = targets
        self.steps_per_epoch = math.ceil(len(samples) / self.sampler.batch_size)
        self.steps = recipe.schedule.steps or recipe.schedule.epochs * self.steps_per_epoch
        self.done = 0
        self.tracks = None if seen_together is None else UnlinkedTracks(samples, seen_together, self.steps)
        modalities = modalities_of(samples)
        has_both_modalities = len(modalities) == 2
        # Removing colour prepares a network for infrared. With visible images alone, it would only lose a cue.
        self.augment = recipe.augment if "infrared" in modalities else replace(recipe.augment, grey=0.0, swap=0.0)
        self._full_rate = recipe.optimizer.lr * (1 if has_both_modalities else recipe.optimizer.one_modality_scale)

        torch.manual_seed(recipe.seed)
        self.network = create_network(recipe.model, modalities, pretrained, fused=recipe.kernels)
        training_set = TrainingSet(self.sampler.classes, has_both_modalities)
        objective = create_objective(recipe, self.network.dimension, training_set)
        self.dtype = training_dtype(recipe.precision, device)
        self.modules = _NetworkAndObjective(self.network, objective, self.dtype, recompute)
        self.modules.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        scales = rate_scales(self.network, recipe.optimizer) | dict.fromkeys(objective.parameters(), 1.0)
        self.optimizer = create_optimizer(scales, recipe.optimizer)
        self._forward = ranks.synchronised(self.modules)
        # A CUDA graph cannot record work on the host, such as sorting a batch between streams. It also holds on to
        # a step's memory, which validation would lack where memory is short.
        on_one_gpu = device.type == "cuda" and ranks.count() == 1
        recordable = on_one_gpu and not recipe.model.streams_per_modality and not recompute
        self._replay = GraphReplay() if recipe.kernels and recordable else None

    def rate(self, step: int) -> float:
        """The learning rate at a `step` counted from 0, before each group's factor."""
        return self._full_rate * rate_factor(self.recipe.schedule, step, self.steps, self.steps_per_epoch)

    def step(self) -> Losses:
        """Train on the next batch. The losses stay on the device, so nothing here waits for it."""
        if self.tracks and self.tracks.is_due(self.done):
            self._join(self.tracks, ranks.from_leader(partial(self._describe, self.tracks)))
        inputs = self._next_batch()
        for group in self.optimizer.param_groups:
            group["lr"] = group["scale"] * self.rate(self.done)
        losses = (
            self._replay(self.forward_and_backward, *inputs) if self._replay else self.forward_and_backward(*inputs)
        )
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.done += 1
        return losses

    def _describe(self, tracks: UnlinkedTracks) -> Vectors:
        vectors = tracks.describe(self.network.eval(), self.pixels, self.codes)
        self.network.train()
        return vectors

    def _join(self, tracks: UnlinkedTracks, vectors: Vectors) -> None:
        tracks.update(vectors)
        self.sampler.relabel(tracks.people.labels)

    def _next_batch(self) -> list[Tensor]:
        """The arguments of `forward_and_backward`."""
        rows = self.sampler.rows(self.done)
        own_rows = ranks.own_pairs(rows)
        rng = np.random.default_rng([self.recipe.seed, 2, self.done, ranks.rank()])
        images = augment(self._to_device(self.pixels[own_rows]), self.augment, rng)
        first_unlabelled = len(self.sampler.labels)
        if first_unlabelled < len(self.pixels):  # add as many unlabelled images as there are labelled ones
            more_rows = rng.integers(first_unlabelled, len(self.pixels), len(own_rows))
            images = torch.cat([images, augment(self._to_device(self.pixels[more_rows]), self.augment, rng)])
            own_rows = np.concatenate([own_rows, more_rows])
        labels = self.sampler.labels[rows]
        other_labels = labels[:, None] != np.arange(self.sampler.classes)
        strangers = self.tracks.people.strangers(labels) if self.tracks else other_labels
        inputs = [images, *map(self._to_device, (self.codes[own_rows], labels, strangers))]
        if self._targets is not None:
            inputs.append(self._to_device(self._targets[own_rows]))
        return inputs

    def forward_and_backward(self, *inputs: Tensor) -> Losses:
        """Leave each parameter with this batch's gradient.

        Args:
            inputs: The images, their modality codes, labels and strangers and, with a teacher, its embeddings.
        """
        self.optimizer.zero_grad()
        # The backward pass is inside too: a recomputed block has to attend as it did the first time.
        with attention_for_training(self.device, self.network.has_few_tokens):
            losses = self._forward(*inputs)
            self.scaler.scale(losses["loss"]).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def is_finite(self) -> bool:
        """Whether all weights and running statistics are."""
        return all(tensor.isfinite().all() for tensor in self.modules.state_dict().values())

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs, as named tensors."""
        state = {f"modules/{name}": tensor for name, tensor in self.modules.state_dict().items()}
        for name, parameter in self.modules.named_parameters():
            for slot, tensor in self.optimizer.state.get(parameter, {}).items():
                state[f"optimizer/{name}/{slot}"] = tensor
        if self.tracks and self.tracks.vectors is not None:
            state["tracks"] = torch.from_numpy(self.tracks.vectors)
        return state | {"done": torch.tensor(self.done), "loss_scale": torch.tensor(self.scaler.get_scale())}

    def restore(self, path: Path) -> None:
        """Continue from a checkpoint.

        Args:
            path: A safetensors file of what `state` gave.
        """
        weights = self.modules.state_dict()
        parameters = dict(self.modules.named_parameters())
        try:
            counters = dict(read_tensors(path, ["done", "loss_scale", *(["tracks"] if self.tracks else [])]))
            # One tensor at a time, since a second copy of the whole state may not fit.
            for key, stored in read_tensors(path, [f"modules/{name}" for name in weights]):
                weights[key.removeprefix("modules/")].copy_(stored)
            for key, stored in read_tensors(path):
                if key.startswith("optimizer/"):
                    _, name, slot = key.split("/")
                    parameter = parameters[name]
                    # Fused optimisers walk memory in order, so a slot needs its parameter's layout.
                    is_step_count = stored.dim() == 0
                    restored = torch.empty_like(stored if is_step_count else parameter, device=self.device)
                    self.optimizer.state[parameter][slot] = restored.copy_(stored)
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise ReidError(f"{path} is damaged. Delete it, and --resume starts the run again.") from error
        self.done = int(counters["done"])
        if self.tracks:
            self._join(self.tracks, counters["tracks"].numpy())
        if self.dtype == torch.float16:
            self.scaler = torch.amp.GradScaler(self.device.type, init_scale=float(counters["loss_scale"]))
