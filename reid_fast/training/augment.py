"""Augmentation of a whole batch at once, on the training device. The host only draws the random numbers."""

import numpy as np
import torch
from torch import Tensor

from reid_fast.formats.recipe import Augment


def augment(pixels: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """Paired (B, H, W, 3) uint8 images to (B, 3, H, W) floats from 0 to 255, channels last."""
    images = _move(pixels, settings, rng).float()
    if settings.tint or settings.grey or settings.light:
        images = _recolour(images, settings, rng)
    if settings.erase:
        _erase(images, settings.erase, rng)
    if settings.swap:
        images = _swap_low_frequencies(images, settings.swap, rng)
    return images.permute(0, 3, 1, 2)


def _beside(images: Tensor, values: np.ndarray, dtype: type = np.float32) -> Tensor:
    return torch.from_numpy(values.astype(dtype)).to(images.device, non_blocking=True)


def _move(pixels: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """Flip and shift, repeating the border. PCL takes position for body region, so a pair moves alike."""
    count, height, width, _ = pixels.shape
    reach = round(settings.shift * width)
    down, across = np.tile(rng.integers(-reach, reach + 1, (2, count // 2, 1)), (2, 1))
    flipped = np.tile(rng.random((count // 2, 1)) < settings.flip, (2, 1))
    rows = np.clip(np.arange(height) + down, 0, height - 1) + height * np.arange(count)[:, None]
    columns = np.clip(np.where(flipped, np.arange(width)[::-1], np.arange(width)) + across, 0, width - 1)
    lines = pixels.view(count * height, width * 3).index_select(0, _beside(pixels, rows.ravel(), np.int64))
    places = _beside(pixels, (3 * columns[..., None] + np.arange(3)).reshape(count, 1, -1), np.int64)
    return lines.view(count, height, -1).gather(2, places.expand(-1, height, -1)).view(pixels.shape)


def _recolour(images: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """White balance, loss of colour, contrast and brightness, as one affine map per image. Grey stays grey."""
    count, flat = len(images), images.flatten(1, 2)
    mean = images.mean(dim=1).mean(dim=1, keepdim=True)  # (B, 1, 3)
    coloured = (mean.amax(dim=2, keepdim=True) - mean.amin(dim=2, keepdim=True)) > 1e-3
    gains = 1 + coloured * _beside(images, settings.tint * rng.uniform(-1, 1, (count, 3, 1)))
    blends = rng.dirichlet([0.5] * 3, count)[..., None]
    mix = gains * _beside(images, np.where(rng.random((count, 1, 1)) < settings.grey, blends, np.eye(3)))
    brightness, contrast = _beside(images, 1 + settings.light * rng.uniform(-1, 1, (2, count, 1, 1)))
    offset = brightness * (1 - contrast) * (mean @ mix).mean(dim=2, keepdim=True)
    return torch.baddbmm(offset, flat, brightness * contrast * mix).clamp_(0, 255).view(images.shape)


def _swap_low_frequencies(images: Tensor, chance: float, rng: np.random.Generator) -> Tensor:
    """Give the mean and the waves of one period the amplitudes of another image in the batch. Their phases, which
    hold the shape, stay. A few basis pictures do this without a whole Fourier transform."""
    count, height, width, _ = images.shape
    down, across = np.meshgrid(np.arange(height) / height, np.arange(width) / width, indexing="ij")
    angles = 2 * np.pi * np.stack([0 * down, down, across, across + down, across - down]).reshape(5, -1)
    waves = _beside(images, np.concatenate([np.cos(angles), np.sin(angles)]))  # (2 x 5, pixels)
    flat = images.flatten(1, 2)
    parts = (waves @ flat / waves.square().sum(dim=1, keepdim=True).clamp(min=1)).unflatten(1, (2, 5))
    amplitudes = parts.norm(dim=1, keepdim=True)  # (B, 1, 5, 3)
    donors = np.where(rng.random(count) < chance, rng.permutation(count), np.arange(count))
    change = parts * (amplitudes[_beside(images, donors, np.int64)] - amplitudes) / amplitudes.clamp(min=1e-3)
    return (flat + waves.T @ change.flatten(1, 2)).clamp_(0, 255).view(images.shape)


def _erase(images: Tensor, chance: float, rng: np.random.Generator) -> None:
    """Paint a mid-grey rectangle over 2% to 30% of the picture."""
    count, height, width, _ = images.shape
    area = rng.uniform(0.02, 0.3, count) * (rng.random(count) < chance)
    aspect = np.exp(rng.uniform(-1, 1, count))
    sides = np.sqrt([area * aspect, area / aspect])[..., None]
    starts = rng.random((2, count, 1)) * (1 - sides)
    places = np.arange(height) / height, np.arange(width).repeat(3) / width
    rows, columns = (
        _beside(images, (x >= a) & (x < a + side), bool) for x, a, side in zip(places, starts, sides, strict=True)
    )
    images.view(count, height, -1).masked_fill_(rows[:, :, None] & columns[:, None], 128)
