"""The optimiser, and each parameter's learning rate at each step."""

import math

import torch
from torch import nn

from reid_fast.formats.recipe import Optimizer, Schedule
from reid_fast.models.network import Network

RateScales = dict[nn.Parameter, float]


def rate_factor(schedule: Schedule, step: int, steps: int, steps_per_epoch: int) -> float:
    """The share of the full learning rate at a step.

    Args:
        schedule: The recipe's warm-up and decay.
        step: Counted from 0.
        steps: The length of the whole run.
        steps_per_epoch: Turns `schedule.decay_epochs` into steps.
    """
    warmup = min((step + 1) / max(schedule.warmup * steps, 1), 1)
    if schedule.decay == "cosine":
        return warmup * (1 + math.cos(math.pi * step / steps)) / 2
    return warmup * 0.1 ** (step // (schedule.decay_epochs * steps_per_epoch))


def rate_scales(network: Network, settings: Optimizer) -> RateScales:
    """The factor on the learning rate for each of the network's parameters. 0 stands for a frozen one.

    Args:
        network: Says which of its modules are in which group.
        settings: Gives each group's factor.
    """
    groups = network.parameter_groups()
    scales = dict.fromkeys(network.parameters(), settings.rest_scale)
    scales |= dict.fromkeys(nn.ModuleList(groups.backbone).parameters(), settings.backbone_scale)
    stem_scale = settings.backbone_scale * settings.stem_scale
    scales |= dict.fromkeys(nn.ModuleList(groups.stem).parameters(), stem_scale)
    scales |= dict.fromkeys(nn.ModuleList(groups.transformer).parameters(), settings.transformer_scale)
    return scales


def create_optimizer(scales: RateScales, settings: Optimizer) -> torch.optim.Optimizer:
    """An optimiser whose groups each have a "scale". The caller sets their "lr" before every step.

    Args:
        scales: Each parameter's factor on the learning rate. Those with 0 stop requiring gradients.
        settings: The kind of optimiser, and its weight decay.
    """
    by_scale: dict[float, list[nn.Parameter]] = {}
    for parameter, scale in scales.items():
        parameter.requires_grad_(scale > 0)
        if scale > 0:
            by_scale.setdefault(scale, []).append(parameter)
    groups = [{"params": parameters, "scale": scale} for scale, parameters in by_scale.items()]
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    nesterov = settings.name == "nesterov"
    optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=nesterov, weight_decay=settings.weight_decay, fused=True)
    # Fused SGD fails if only some parameters have momentum, as they would after a step that one stream sat out.
    for parameters in by_scale.values():
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
