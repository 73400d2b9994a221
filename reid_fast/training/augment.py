"""Augmentation of a whole batch at once, on the training device. The host only draws the random numbers."""

import numpy as np
import torch
from torch import Tensor

from reid_fast.formats.recipe import Augment


def augment(pixels: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """Paired (B, H, W, 3) uint8 images to (B, 3, H, W) floats from 0 to 255, channels last.

    Args:
        pixels: Image i and image i + B/2 are a pair.
        settings: The recipe's.
        rng: The only source of randomness.
    """
    images = _flip_and_shift(pixels, settings, rng).float()
    if settings.tint or settings.grey or settings.light:
        images = _recolour(images, settings, rng)
    if settings.erase:
        _erase(images, settings.erase, rng)
    if settings.swap:
        images = _swap_low_frequencies(images, settings.swap, rng)
    return images.permute(0, 3, 1, 2)


def _to_device(values: np.ndarray, device: torch.device, dtype: type = np.float32) -> Tensor:
    return torch.from_numpy(values.astype(dtype)).to(device, non_blocking=True)


def _flip_and_shift(pixels: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """The border is repeated. PCL compares pixels at equal positions, so both images of a pair move alike."""
    count, height, width, _ = pixels.shape
    reach = round(settings.shift * width)
    down, across = np.tile(rng.integers(-reach, reach + 1, (2, count // 2, 1)), (2, 1))
    flipped = np.tile(rng.random((count // 2, 1)) < settings.flip, (2, 1))
    rows = np.clip(np.arange(height) + down, 0, height - 1) + height * np.arange(count)[:, None]
    columns = np.clip(np.where(flipped, np.arange(width)[::-1], np.arange(width)) + across, 0, width - 1)
    bytes_in_row = (3 * columns[..., None] + np.arange(3)).reshape(count, 1, -1)
    row_index = _to_device(rows.ravel(), pixels.device, np.int64)
    byte_index = _to_device(bytes_in_row, pixels.device, np.int64).expand(-1, height, -1)
    shifted_down = pixels.view(count * height, width * 3).index_select(0, row_index)
    return shifted_down.view(count, height, -1).gather(2, byte_index).view(pixels.shape)


def _recolour(images: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """White balance, loss of colour, contrast and brightness, as one affine map per image. Grey stays grey."""
    count = len(images)
    device = images.device
    mean = images.mean(dim=1).mean(dim=1, keepdim=True)  # (B, 1, 3)
    coloured = (mean.amax(dim=2, keepdim=True) - mean.amin(dim=2, keepdim=True)) > 1e-3
    gains = 1 + coloured * _to_device(settings.tint * rng.uniform(-1, 1, (count, 3, 1)), device)
    grey_weights = rng.dirichlet([0.5] * 3, count)[..., None]  # each channel's share in the grey level
    turns_grey = rng.random((count, 1, 1)) < settings.grey
    # (B, 3, 3), from input channel to output channel
    mix = gains * _to_device(np.where(turns_grey, grey_weights, np.eye(3)), device)
    brightness, contrast = _to_device(1 + settings.light * rng.uniform(-1, 1, (2, count, 1, 1)), device)
    offset = brightness * (1 - contrast) * (mean @ mix).mean(dim=2, keepdim=True)
    return torch.baddbmm(offset, images.flatten(1, 2), brightness * contrast * mix).clamp_(0, 255).view(images.shape)


def _swap_low_frequencies(images: Tensor, chance: float, rng: np.random.Generator) -> Tensor:
    """Give an image's five lowest spatial frequencies the amplitudes of another image in the batch.

    Amplitudes carry the lighting. Phases carry the shape, and are kept. Projecting on five cosines and five sines
    is cheaper than a whole Fourier transform.
    """
    count, height, width, _ = images.shape
    down, across = np.meshgrid(np.arange(height) / height, np.arange(width) / width, indexing="ij")
    angles = 2 * np.pi * np.stack([0 * down, down, across, across + down, across - down]).reshape(5, -1)
    waves = _to_device(np.concatenate([np.cos(angles), np.sin(angles)]), images.device)  # (2 x 5, pixels)
    flat = images.flatten(1, 2)
    coefficients = (waves @ flat / waves.square().sum(dim=1, keepdim=True).clamp(min=1)).unflatten(1, (2, 5))
    amplitudes = coefficients.norm(dim=1, keepdim=True)  # (B, 1, 5, 3)
    donors = np.where(rng.random(count) < chance, rng.permutation(count), np.arange(count))
    donor_amplitudes = amplitudes[_to_device(donors, images.device, np.int64)]
    change = coefficients * (donor_amplitudes - amplitudes) / amplitudes.clamp(min=1e-3)
    return (flat + waves.T @ change.flatten(1, 2)).clamp_(0, 255).view(images.shape)


def _erase(images: Tensor, chance: float, rng: np.random.Generator) -> None:
    """Paint a mid-grey rectangle over 2% to 30% of the picture."""
    count, height, width, _ = images.shape
    area = rng.uniform(0.02, 0.3, count) * (rng.random(count) < chance)
    aspect = np.exp(rng.uniform(-1, 1, count))
    sides = np.sqrt([area * aspect, area / aspect])[..., None]  # (2, B, 1), as shares of the height and the width
    starts = rng.random((2, count, 1)) * (1 - sides)
    (top, left), (bottom, right) = starts, starts + sides
    y = np.arange(height) / height
    x = np.arange(width).repeat(3) / width  # once for each channel
    rows = _to_device((y >= top) & (y < bottom), images.device, bool)
    columns = _to_device((x >= left) & (x < right), images.device, bool)
    images.view(count, height, -1).masked_fill_(rows[:, :, None] & columns[:, None], 128)
