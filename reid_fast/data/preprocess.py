"""The one way from a file or an array to the network's input, for training, evaluation and every engine."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from PIL import Image, ImageOps

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Modality, Pixels, Size
from reid_fast.data.palettes import intensity_of

ImageSource = Pixels | str | os.PathLike[str]

MAX_PIXELS = 80_000_000
_MIN_IMAGES_FOR_THREADS = 16


def decode(path: str | os.PathLike[str]) -> Pixels:
    """Read a picture, upright, as RGB HxWx3 or one-channel HxW, in uint8 or uint16."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ReidError(f"{path} has more than {MAX_PIXELS:,} pixels. Crop the person out of it first.")
            if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile):  # Pillow would keep only the high byte
                return _deep_colour(path)
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I") or image.mode == "F":
                return _sensor_counts(np.asarray(image), path)
            mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
            return np.asarray(image if image.mode == mode else image.convert(mode))
    except FileNotFoundError as error:
        raise ReidError(f"There is no file {path}. Check the path.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ReidError(f"{path} cannot be read as an image ({error}). Replace or remove the file.") from error


def _deep_colour(path: str | os.PathLike[str]) -> Pixels:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise OSError("its 16-bit data is damaged")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _sensor_counts(values: Pixels, path: str | os.PathLike[str]) -> Pixels:
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise ReidError(f"{path} has floating-point or 32-bit pixels. Save it with 8 or 16 bits per pixel.")
    return values.astype(np.uint16)


def as_pixels(source: ImageSource, color: Color = "rgb") -> tuple[Pixels, Color]:
    """A checked HxW or HxWx3 array, with its channel order: files are always RGB."""
    if isinstance(source, str | os.PathLike):
        return decode(source), "rgb" if color == "bgr" else color
    pixels = np.asarray(source)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)) or pixels.size == 0:
        raise ReidError(f"An image has shape {pixels.shape}. Pass HxWx3 or HxW arrays with at least one pixel.")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise ReidError(f"An image has type {pixels.dtype}. Pass uint8 or uint16 pixels, not normalised ones.")
    return pixels, color


def to_intensity(pixels: Pixels, color: Color = "rgb") -> Pixels:
    """An infrared picture in false colour as one channel of intensity; any other as the very same array.

    Args:
        pixels: An HxW or HxWx3 array. Give the whole frame where there is one: a crop shows only part of the palette.
        color: The channel order. It keeps its meaning for the result.
    """
    if pixels.ndim == 2 or pixels.dtype != np.uint8:
        return pixels
    intensity = intensity_of(pixels[..., ::-1] if color == "bgr" else pixels)
    return pixels if intensity is None else intensity


def preprocess(source: ImageSource, size: Size, modality: Modality, color: Color = "rgb") -> Pixels:
    """One image as RGB uint8 of `size`. Infrared is made grey; mean and deviation belong to the network."""
    pixels, color = as_pixels(source, color)
    if modality == "infrared":
        pixels = to_intensity(pixels, color)
    if pixels.dtype == np.uint16:
        pixels = stretch(pixels)
    pixels = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR_EXACT)
    if pixels.ndim == 3 and color == "bgr":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    if pixels.ndim == 3 and modality == "infrared":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    if color == "black-hot":
        pixels = 255 - pixels
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def stretch(counts: Pixels) -> Pixels:
    """Spread sensor counts' 1st to 99th percentile over 0..255, which ignores offsets and hot pixels."""
    clipped = min((counts.size + 99) // 100, (counts.size - 1) // 4)
    ordered = np.sort(counts, axis=None)
    low, high = ordered[clipped], ordered[-1 - clipped]
    return cv2.convertScaleAbs(np.maximum(counts, low) - low, alpha=255 / (int(high - low) or 1))


def for_display(pixels: Pixels, color: Color) -> Pixels:
    """A whole frame as RGB uint8, with hot as bright."""
    pixels = stretch(pixels) if pixels.dtype == np.uint16 else pixels
    if pixels.ndim == 2 or color == "bgr":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB)
    return 255 - pixels if color == "black-hot" else pixels


def preprocess_batch(
    sources: Sequence[ImageSource],
    size: Size,
    modalities: Sequence[Modality],
    color: Color = "rgb",
    threads: int | None = None,
) -> Pixels:
    """Images as one (N, H, W, 3) uint8 array. Files are decoded on up to `threads` cores, or on all."""
    batch = np.empty((len(sources), *size, 3), np.uint8)

    def fill(rows: range) -> None:
        for row in rows:
            batch[row] = preprocess(sources[row], size, modalities[row], color)

    rows = range(len(sources))
    if len(rows) < _MIN_IMAGES_FOR_THREADS or isinstance(sources[0], np.ndarray):
        fill(rows)
    else:
        workers = min(threads or os.cpu_count() or 1, 8)
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(fill, (rows[first::workers] for first in range(workers))))
    return batch
