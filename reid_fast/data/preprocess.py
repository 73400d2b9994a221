"""The one way from a file or an array to the network's input, for training, evaluation and every engine."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Modality, Pixels, Size
from reid_fast.data.jpeg import decode_plain_jpeg
from reid_fast.data.palettes import find_palette, recover_intensity

ImageSource = Pixels | str | os.PathLike[str]

MAX_PIXELS = 80_000_000
_MIN_IMAGES_FOR_THREADS, _MAX_THREADS = 16, 8
_MAX_PADDED_PIXELS = 100_000  # of a crop. Beyond them, adding a fourth channel costs more than it saves
_GDAL_NODATA = 42113  # the TIFF tag in which mapping tools name the value of pixels that were not measured


def decode(path: str | os.PathLike[str]) -> Pixels:
    """Read a picture, upright, as RGB HxWx3 or one-channel HxW, in uint8 or uint16.

    Args:
        path: The file. Temperatures, and other values that 16 bits cannot hold, are scaled to 16-bit counts.
    """
    with _reading(path):
        if (pixels := decode_plain_jpeg(path)) is not None:
            return pixels
        try:
            image = Image.open(path)
        except UnidentifiedImageError:
            return _decode_float64_tiff(path)
        with image:
            _check_size(path, *image.size)
            if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile):  # Pillow would keep only the high byte
                return cv2.cvtColor(_decode_with_opencv(path, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
            no_data = getattr(image, "tag_v2", {}).get(_GDAL_NODATA)
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I") or image.mode == "F":
                return _as_counts(np.asarray(image), no_data)
            mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
            return np.asarray(image if image.mode == mode else image.convert(mode))


def is_one_channel(source: ImageSource) -> bool:
    """Whether an image has one channel. Of most files only the header is read."""
    if not isinstance(source, str | os.PathLike):
        return as_pixels(source)[0].ndim == 2
    with _reading(source):
        try:
            with Image.open(source) as image:
                return Image.getmodebase(image.mode) == "L"
        except UnidentifiedImageError:
            return decode(source).ndim == 2


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ReidError(f"There is no file {path}. Check the path.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ReidError(f"{path} cannot be read as an image ({error}). Replace or remove the file.") from error


def _check_size(path: str | os.PathLike[str], width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ReidError(f"{path} has more than {MAX_PIXELS:,} pixels. Crop the person out of it first.")


def _decode_with_opencv(path: str | os.PathLike[str], channels: int) -> Pixels:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), channels | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise OSError("its data is damaged")
    return pixels


def _decode_float64_tiff(path: str | os.PathLike[str]) -> Pixels:
    """NumPy's temperatures are saved so by default. Pillow reads the tags of such a file, but not its pixels."""
    with Path(path).open("rb") as file:
        header = file.read(8)
        if len(header) < 8 or header[:4] not in (b"II*\0", b"MM\0*"):
            raise OSError("its format is unknown")
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(tags.next)
        tags.load(file)
    if tags.get(TiffImagePlugin.BITSPERSAMPLE) != (64,):
        raise OSError("a TIFF of temperatures has to have one band of 32 or 64 bits")
    _check_size(path, tags.get(TiffImagePlugin.IMAGEWIDTH, 0), tags.get(TiffImagePlugin.IMAGELENGTH, 0))
    return _as_counts(_decode_with_opencv(path, cv2.IMREAD_GRAYSCALE), tags.get(_GDAL_NODATA))


def _as_counts(values: Pixels, no_data: str | None) -> Pixels:
    """Values as uint16, scaled if they do not fit. A pixel that was not measured is as cold as the scene's coldest."""
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 65535:
        return values.astype(np.uint16)
    measured = np.ones(values.shape, bool)
    if values.dtype.kind == "f":  # NaN, -9999 and the type's extremes mark no data, often without the tag
        measured = (values > -9999) & (values < 1e30)
    if no_data:
        measured &= values != float(no_data)
    if not measured.any():
        return np.zeros(values.shape, np.uint16)
    lowest, cold, highest = np.percentile(values[measured], (0, 1, 100))
    filled = np.where(measured, values, cold)
    return np.rint((filled - lowest) * (65535 / ((highest - lowest) or 1))).astype(np.uint16)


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
    """An infrared picture in false colour as one channel of intensity; a grey or tinted one as the very same array.

    Args:
        pixels: An HxW or HxWx3 array. Give the whole frame where there is one: a crop shows only part of the palette.
        color: The channel order. It keeps its meaning for the result.

    Raises:
        ReidError: The picture has many colours, and they fit no known palette.
    """
    palette = None if pixels.ndim == 2 else find_palette(pixels, bgr=color == "bgr")
    return pixels if palette is None else recover_intensity(pixels, color == "bgr", palette)


def preprocess(source: ImageSource, size: Size, modality: Modality, color: Color = "rgb") -> Pixels:
    """One image as the network takes it: RGB uint8 of `size`. Mean and deviation belong to the network.

    Args:
        source: A file, or an HxW or HxWx3 array of uint8 or uint16.
        size: The height and width of the result.
        modality: An infrared image is made grey, by its palette if it is in false colour.
        color: An array's channel order, or `black-hot` for a thermal picture in which hot is dark.
    """
    pixels, color = as_pixels(source, color)
    if modality == "infrared":
        try:
            pixels = to_intensity(pixels, color)
        except ReidError as error:
            if isinstance(source, str | os.PathLike):
                raise ReidError(f"{source}: {error}") from error
            raise
    return preprocess_crop(pixels, size, modality, color)


def preprocess_crop(pixels: Pixels, size: Size, modality: Modality, color: Color = "rgb") -> Pixels:
    """`preprocess` without `to_intensity`, for a crop whose frame has been through it. The crop kernels equal this."""
    if pixels.dtype == np.uint16:
        pixels = stretch(pixels)
    pixels = _resized(pixels, size)
    if pixels.ndim == 3 and color == "bgr":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    if pixels.ndim == 3 and modality == "infrared":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    if color == "black-hot":
        pixels = 255 - pixels
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def _resized(pixels: Pixels, size: Size) -> Pixels:
    """OpenCV's exact resize is nearly twice as fast on four channels as on three, and gives the same values."""
    if pixels.ndim == 3 and pixels.shape[0] * pixels.shape[1] <= _MAX_PADDED_PIXELS:
        padded = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), size[::-1], interpolation=cv2.INTER_LINEAR_EXACT)
        return cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB)
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR_EXACT)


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
    """`preprocess` for many images, as one (N, H, W, 3) uint8 array.

    Args:
        sources: Files or arrays.
        size: The height and width of each result.
        modalities: One for each image.
        color: As for `preprocess`.
        threads: The most cores on which files are decoded. None takes all, up to eight.
    """
    batch = np.empty((len(sources), *size, 3), np.uint8)

    def fill(rows: range) -> None:
        for row in rows:
            batch[row] = preprocess(sources[row], size, modalities[row], color)

    rows = range(len(sources))
    workers = min(threads or os.cpu_count() or 1, _MAX_THREADS)
    if workers == 1 or len(rows) < _MIN_IMAGES_FOR_THREADS or isinstance(sources[0], np.ndarray):
        fill(rows)
    else:
        with ThreadPoolExecutor(workers - 1) as pool:  # this thread is the first worker
            others = pool.map(fill, (rows[first::workers] for first in range(1, workers)))
            fill(rows[::workers])
            list(others)
    return batch
