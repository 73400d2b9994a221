"""Fitting the detector's network to labelled frames."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.progress import progress
from reid_fast.data.labelled_frames import LabelledFrame
from reid_fast.data.thermal import network_input
from reid_fast.formats.run import STATE, WEIGHTS
from reid_fast.formats.thermal import POINT_SPACING, SHIPPED, DetectorRun
from reid_fast.models.devices import autocast, best_device, training_dtype
from reid_fast.models.thermal import ThermalNetwork, detection_loss
from reid_fast.training.thermal.mosaics import Mistake, Mosaics

_STEPS_BETWEEN_CHECKPOINTS = 250
_MAX_WARMUP_STEPS = 100
_WARMUP, _DECAY = 0.05, 0.65  # the shares of the steps in which the learning rate rises, and falls to zero
_BACKGROUND_DRAWS = 4  # after the first quarter of a run, in which any background has something to teach
_MAX_SEARCHED_FRAMES, _MISTAKES_IN_A_FRAME, _LEAST_MISTAKE = 1200, 8, 0.15
_WEIGHT_DECAY = 0.03
_MAX_GRADIENT_NORM = 10.0


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made orthogonal (Jordan et al., 2024). torch's own takes no convolutions.

    Args:
        parameters: Convolutions' weights.
        dtype: What the orthogonalisation computes in.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.05)
            rows = weight.grad.lerp(momentum, 0.95).flatten(1)
            rows = (rows / (rows.norm() + 1e-7)).to(self._dtype)
            for _ in range(5):  # Newton-Schulz iterations, with the paper's coefficients
                gram = rows @ rows.T
                rows = torch.addmm(rows, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), rows, beta=3.4445)
            like_adam = 0.2 * math.sqrt(max(rows.shape))  # gives the update AdamW's size, so that one rate serves both
            weight.mul_(1 - group["lr"] * _WEIGHT_DECAY).add_(rows.view(weight.shape), alpha=-group["lr"] * like_adam)


def load_network(folder: Path) -> ThermalNetwork:
    """The trained network of the run in `folder`."""
    network = ThermalNetwork()
    try:
        network.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise ReidError(f"{folder} has no whole {WEIGHTS} of a detector. Give a detector's finished run.") from error
    return network.eval()


def first_network(run: DetectorRun) -> ThermalNetwork:
    """The network from which `run` starts."""
    if run.finetune or run.recipe.pretrained:
        return load_network(Path(run.finetune or SHIPPED))
    with torch.random.fork_rng([]):
        torch.manual_seed(run.recipe.seed)
        return ThermalNetwork()


@torch.no_grad()
def find_mistakes(network: ThermalNetwork, frames: Sequence[LabelledFrame]) -> list[Mistake]:
    """Hard negatives. Only frames without people are searched, as the others often hold someone unlabelled."""
    empty = [index for index, frame in enumerate(frames) if not len(frame.people) and not len(frame.ignored)]
    searched, mistakes = empty[:: len(empty) // _MAX_SEARCHED_FRAMES + 1], []
    with progress("Looking for false boxes", len(searched)) as report:
        for done, index in enumerate(searched, 1):
            picture = torch.from_numpy(network_input(frames[index].load()[0])).to(network.head.weight.device)
            scores = functional.pixel_shuffle(network(picture)[:, :4].float(), 2)[0].sigmoid()
            peaks = (scores * (scores == functional.max_pool2d(scores, 3, 1, 1))).flatten().topk(_MISTAKES_IN_A_FRAME)
            for score, place in zip(peaks.values.tolist(), peaks.indices.tolist(), strict=True):
                row, column = divmod(place, scores.shape[-1])
                if score >= _LEAST_MISTAKE:
                    mistakes.append(Mistake(index, column * POINT_SPACING, row * POINT_SPACING, score))
            report(done, "")
    return mistakes


def fit(run: DetectorRun, frames: Sequence[LabelledFrame], folder: Path) -> None:
    """Train, from the checkpoint in `folder` if there is one, and write the last step's weights there.

    Args:
        run: The settings.
        frames: The training split.
        folder: The run's.
    """
    recipe, device = run.recipe, best_device()
    is_bf16 = training_dtype(recipe.precision, device) == torch.bfloat16
    dtype = torch.bfloat16 if is_bf16 else torch.float32  # fp16 would need loss scaling
    network = first_network(run).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with autocast(device, dtype):
        mistakes = find_mistakes(network.eval(), frames) if run.finetune or recipe.pretrained else []
    network.train()
    inner = [weight for weight in network.parameters() if weight.ndim == 4 and weight is not network.head.weight]
    others = [weight for weight in network.parameters() if weight.ndim < 4 or weight is network.head.weight]
    optimizers = [Muon(inner, dtype), torch.optim.AdamW(others, weight_decay=0, fused=True)]
    first_step = _restore(folder / STATE, network, optimizers) if (folder / STATE).exists() else 0

    mosaics, mean_loss = Mosaics(frames, recipe.inverted, mistakes), 0.0
    with progress("Training the detector", recipe.steps) as report:
        for step in range(first_step, recipe.steps):
            draws = _BACKGROUND_DRAWS if step >= recipe.steps / 4 else 1
            batch = mosaics.batch(recipe.batch, np.random.default_rng([recipe.seed, step]), draws)
            pictures, *labels = (torch.from_numpy(array).to(device) for array in batch)
            with autocast(device, dtype):
                maps = network(pictures.float().contiguous(memory_format=torch.channels_last))
            loss = detection_loss(maps, *labels)
            if not loss.isfinite():
                raise ReidError(f"The loss is not finite at step {step + 1}. Train again with a lower lr.")
            network.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(others, _MAX_GRADIENT_NORM)
            warmup = (step + 1) / min(_WARMUP * recipe.steps, _MAX_WARMUP_STEPS)
            decay = (1 - step / recipe.steps) / _DECAY
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = recipe.lr * min(warmup, 1, decay)
                optimizer.step()
            mean_loss += (loss.item() - mean_loss) / min(step + 1 - first_step, 200)
            report(step + 1, f"loss {mean_loss:.3f}")
            if (step + 1) % _STEPS_BETWEEN_CHECKPOINTS == 0:
                _save(folder / STATE, _checkpoint(step + 1, network, optimizers))
    _save(folder / WEIGHTS, network.state_dict())
    (folder / STATE).unlink(missing_ok=True)


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    with staged(path) as draft:
        draft.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))


def _checkpoint(step: int, network: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> dict[str, Tensor]:
    tensors = {"step": torch.tensor(step), **network.state_dict()}
    for place, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{place}/{index}/{name}": value for name, value in state.items()}
    return tensors


def _restore(path: Path, network: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> int:
    """Load what `_checkpoint` gave, and give its step."""
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ReidError(f"{path} is damaged ({error}). Delete it to train from the first step.") from error
    network.load_state_dict({name: tensors.pop(name) for name in network.state_dict()})
    step, states = int(tensors.pop("step")), [optimizer.state_dict() for optimizer in optimizers]
    for key, value in tensors.items():
        place, index, name = key.split("/")
        states[int(place)]["state"].setdefault(int(index), {})[name] = value
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return step
