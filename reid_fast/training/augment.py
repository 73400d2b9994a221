"""Augmentation of a whole batch at once, on the training device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.training.recipe import Augment


def augment(pixels: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """Paired (B, H, W, 3) uint8 images to (B, 3, H, W) floats from 0 to 255, channels last."""
    images = _move(pixels.permute(0, 3, 1, 2).float(), settings, rng)
    if settings.tint:
        images = _tint(images, settings.tint, rng)
    if settings.grey:
        images = _grey(images, settings.grey, rng)
    if settings.light:
        images = _relight(images, settings.light, rng)
    if settings.erase:
        images = _erase(images, settings.erase, rng)
    return images.contiguous(memory_format=torch.channels_last)


def _beside(images: Tensor, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(images.device, non_blocking=True)


def _move(images: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """Flip, shift and zoom. PCL takes position for body region, so both images of a pair move alike."""
    count, _, height, width = images.shape
    pairs = count // 2
    matrices = np.zeros((pairs, 2, 3))
    matrices[:, [0, 1], [0, 1]] = 1 + settings.zoom * rng.uniform(-1, 1, (pairs, 2))
    matrices[:, 0, 0] *= np.where(rng.random(pairs) < settings.flip, -1, 1)
    reach = round(settings.shift * width)
    matrices[:, :, 2] = 2 * rng.integers(-reach, reach + 1, (pairs, 2)) / [width, height]
    grid = F.affine_grid(_beside(images, np.tile(matrices, (2, 1, 1))), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _tint(images: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Scale each channel, as another camera's white balance would. Grey pictures stay grey."""
    coloured = (images[:, :1] != images[:, 1:]).flatten(1).any(dim=1)[:, None, None, None]
    gains = 1 + coloured * _beside(images, strength * rng.uniform(-1, 1, (len(images), 3, 1, 1)))
    return (gains * images).clamp(0, 255)


def _grey(images: Tensor, chance: float, rng: np.random.Generator) -> Tensor:
    """Replace the colours by a random blend of the three channels. Infrared is grey already."""
    blends = rng.dirichlet([0.5] * 3, len(images))[:, None, :]
    mixes = np.where(rng.random((len(images), 1, 1)) < chance, blends, np.eye(3))
    return torch.einsum("boc,bchw->bohw", _beside(images, mixes), images)


def _relight(images: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Scale brightness and contrast."""
    brightness, contrast = _beside(images, 1 + strength * rng.uniform(-1, 1, (2, len(images), 1, 1, 1)))
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    return (brightness * (mean + contrast * (images - mean))).clamp(0, 255)


def _erase(images: Tensor, chance: float, rng: np.random.Generator) -> Tensor:
    """Paint a mid-grey rectangle over 2% to 30% of the picture."""
    count = len(images)
    area = rng.uniform(0.02, 0.3, count) * (rng.random(count) < chance)
    aspect = np.exp(rng.uniform(-1, 1, count))
    sides = np.sqrt([area * aspect, area / aspect])
    starts = rng.random((2, count)) * (1 - sides)
    within = []
    for (start, end), length in zip(
        _beside(images, np.stack([starts, starts + sides], 1)), images.shape[2:], strict=True
    ):
        position = torch.arange(length, device=images.device) / length
        within.append((position >= start[:, None]) & (position < end[:, None]))
    return images.masked_fill(within[0][:, None, :, None] & within[1][:, None, None, :], 128)
