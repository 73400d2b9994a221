"""One training step, and the state that it changes."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Vectors, modality_codes
from reid_fast.data.dataset import Sample, modalities_of
from reid_fast.formats.recipe import Recipe, Schedule
from reid_fast.models.devices import fast_dtype, mixed_precision
from reid_fast.models.losses import Losses, TrainingSet
from reid_fast.models.network import Network
from reid_fast.models.registry import create_network, create_objective
from reid_fast.training import ranks
from reid_fast.training.augment import augment
from reid_fast.training.batches import PairSampler, decode_once
from reid_fast.training.distillation import distillation_loss
from reid_fast.training.replay import Replayed


def rate_factor(schedule: Schedule, step: int, steps: int, steps_per_epoch: int) -> float:
    """The share of the full learning rate at a step, counted from 0."""
    warmup = min((step + 1) / max(schedule.warmup * steps, 1), 1)
    if schedule.decay == "cosine":
        return warmup * (1 + math.cos(math.pi * step / steps)) / 2
    return warmup * 0.1 ** (step // (schedule.decay_epochs * steps_per_epoch))


class _Model(nn.Module):
    """Network and objective as one module, which is what DistributedDataParallel needs."""

    def __init__(self, network: Network, objective: nn.Module, dtype: torch.dtype, distil: float) -> None:
        super().__init__()
        self.network, self.objective, self.dtype, self.distil = network, objective, dtype, distil

    def forward(
        self, images: Tensor, codes: Tensor, labels: Tensor, targets: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Any unlabelled images come after this process's share of the labelled ones."""
        with mixed_precision(images.device, self.dtype, few_tokens=self.network.has_few_tokens):
            features = self.network(images, codes)
        labelled = features._make(x if x is None else x[: len(labels) // ranks.count()] for x in features)
        losses = self.objective(labelled._replace(parts=ranks.whole_batch(labelled.parts.float())), labels)
        if targets is None:
            return losses
        distil = distillation_loss(ranks.whole_batch(features.descriptor.float()), ranks.whole_batch(targets))
        return losses | {"loss": losses["loss"] + self.distil * distil, "distil": distil}


class Trainer:
    """Under torchrun, the processes share each batch's pairs between them.

    `targets` are a teacher's vectors of the samples and then of the unlabelled ones.
    """

    def __init__(
        self,
        recipe: Recipe,
        samples: Sequence[Sample],
        device: torch.device,
        pretrained: bool,
        unlabelled: Sequence[Sample] = (),
        targets: Vectors | None = None,
    ) -> None:
        self.recipe, self.device, self._targets = recipe, device, targets
        self.sampler = PairSampler(samples, recipe.batch, recipe.seed)
        if (pairs := self.sampler.batch_size // 2) % ranks.count():
            raise ReidError(f"{ranks.count()} processes cannot share {pairs} pairs evenly. Change batch.pairs.")
        self.pixels = decode_once([*samples, *unlabelled], recipe.model.size)
        self._codes = modality_codes(sample.modality for sample in (*samples, *unlabelled))
        self.steps_per_epoch = math.ceil(len(samples) / self.sampler.batch_size)
        self.steps = recipe.schedule.steps or recipe.schedule.epochs * self.steps_per_epoch
        self.done = 0
        # Spoiling colours prepares a network for infrared. With visible images alone it only loses a cue.
        modalities = modalities_of(samples)
        self.augment = recipe.augment if "infrared" in modalities else replace(recipe.augment, grey=0.0, swap=0.0)
        self._full_rate = recipe.optimizer.lr * (recipe.optimizer.one_modality_scale if len(modalities) == 1 else 1)

        torch.manual_seed(recipe.seed)
        self.network = create_network(recipe.model, modalities, pretrained, fused=recipe.kernels)
        objective = create_objective(
            recipe, self.network.dimension, TrainingSet(self.sampler.classes, len(modalities) == 2)
        )
        self.dtype = fast_dtype(device) if recipe.precision == "mixed" else torch.float32
        self.modules = _Model(self.network, objective, self.dtype, recipe.loss.distil)
        self.modules.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.optimizer = self._optimizer()
        self._forward = ranks.synchronised(self.modules)
        # TFCNet sorts each batch between its streams on the host, which a recording cannot repeat.
        recordable = device.type == "cuda" and ranks.count() == 1 and not recipe.model.streams_per_modality
        self._replayed = Replayed() if recipe.kernels and recordable else None

    def _optimizer(self) -> torch.optim.Optimizer:
        """A part whose rate is scaled to zero is frozen, which also saves its weight gradients."""
        settings = self.recipe.optimizer
        backbone, transformer = self.network.parameter_groups()
        scales = dict.fromkeys(self.modules.parameters(), 1.0)
        scales |= dict.fromkeys(self.network.parameters(), settings.rest_scale)
        scales |= dict.fromkeys(nn.ModuleList(backbone).parameters(), settings.backbone_scale)
        scales |= dict.fromkeys(nn.ModuleList(transformer).parameters(), settings.transformer_scale)
        groups: dict[float, list[Tensor]] = {}
        for parameter, scale in scales.items():
            parameter.requires_grad_(scale > 0)
            if scale > 0:
                groups.setdefault(scale, []).append(parameter)
        parameters = [{"params": group, "scale": scale} for scale, group in groups.items()]
        if settings.name == "adamw":
            return torch.optim.AdamW(parameters, weight_decay=settings.weight_decay, fused=True)
        nesterov = settings.name == "nesterov"
        optimizer = torch.optim.SGD(
            parameters, momentum=0.9, nesterov=nesterov, weight_decay=settings.weight_decay, fused=True
        )
        for group in groups.values():  # the fused step needs all of them or none, and a stream may sit a step out
            for tensor in group:
                optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
        return optimizer

    def rate(self, step: int) -> float:
        factor = rate_factor(self.recipe.schedule, step, self.steps, self.steps_per_epoch)
        return self._full_rate * factor

    def step(self) -> Losses:
        """Train on the next batch. The losses stay on the device, so nothing here waits for it."""
        rows = self.sampler.rows(self.done)
        mine, rng = ranks.own_pairs(rows), np.random.default_rng([self.recipe.seed, 2, self.done, ranks.rank()])
        images = augment(self._to_device(self.pixels[mine]), self.augment, rng)
        if len(self.pixels) > len(self.sampler.labels):  # as many unlabelled images again
            others = rng.integers(len(self.sampler.labels), len(self.pixels), len(mine))
            images = torch.cat([images, augment(self._to_device(self.pixels[others]), self.augment, rng)])
            mine = np.concatenate([mine, others])
        codes, labels = self._to_device(self._codes[mine]), self._to_device(self.sampler.labels[rows])
        targets = [] if self._targets is None else [self._to_device(self._targets[mine])]
        for group in self.optimizer.param_groups:
            group["lr"] = group["scale"] * self.rate(self.done)

        inputs = images, codes, labels, *targets
        losses = self._replayed(self.passes, *inputs) if self._replayed else self.passes(*inputs)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.done += 1
        return losses

    def passes(self, *inputs: Tensor) -> Losses:
        """Forward and backward, which leaves each parameter with this batch's gradient."""
        self.optimizer.zero_grad()
        losses = self._forward(*inputs)
        self.scaler.scale(losses["loss"]).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.modules.state_dict().values())

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs, as named tensors."""
        state = {f"modules/{name}": tensor for name, tensor in self.modules.state_dict().items()}
        for name, parameter in self.modules.named_parameters():
            for slot, tensor in self.optimizer.state.get(parameter, {}).items():
                state[f"optimizer/{name}/{slot}"] = tensor
        return state | {"done": torch.tensor(self.done), "loss_scale": torch.tensor(self.scaler.get_scale())}

    def restore(self, path: Path) -> None:
        parameters = dict(self.modules.named_parameters())
        try:
            state = load_file(path)
            self.modules.load_state_dict({name: state[f"modules/{name}"] for name in self.modules.state_dict()})
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise ReidError(f"{path} is damaged. Delete it, and --resume starts the run again.") from error
        for key, tensor in state.items():
            if key.startswith("optimizer/"):
                _, name, slot = key.split("/")
                parameter = parameters[name]
                # Fused optimisers walk memory in order, so a slot needs its parameter's layout.
                like = torch.empty_like(parameter if tensor.dim() else tensor, device=self.device)
                self.optimizer.state[parameter][slot] = like.copy_(tensor)
        self.done = int(state["done"])
        if self.dtype == torch.float16:
            self.scaler = torch.amp.GradScaler(self.device.type, init_scale=float(state["loss_scale"]))
