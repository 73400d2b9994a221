"""What every loaded model offers. A back end supplies only `_forward`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Codes, Color, Modality, Pixels, Rects, Size, Vectors, modality_codes
from reid_fast.data.frames import DeviceFrame, Frame, as_frame, clip_boxes
from reid_fast.data.preprocess import ImageSource, as_pixels, preprocess_batch, to_intensity
from reid_fast.formats.calibration import Calibration

Self = TypeVar("Self")


class Embedder(ABC):
    """Turns person crops into unit vectors whose dot product is their similarity."""

    backend: str
    folder: Path  # the run or bundle
    trial = 1  # which of RegDB's splits it was trained on
    threads: int | None = None  # the most CPU threads that it computes with; None for every core

    def __init__(self, size: Size, dimension: int, modalities: Sequence[Modality], max_batch: int) -> None:
        self.size = size
        self.dimension = dimension
        self.modalities = tuple(modalities)
        self.max_batch = max_batch

    def __repr__(self) -> str:
        return f"<reid_fast model on {self.backend}: {self.size[0]}x{self.size[1]} to {self.dimension}>"

    @property
    @abstractmethod
    def checksum(self) -> str:
        """Of the trained weights: the same for a run and every bundle built from it."""

    def calibration(self) -> Calibration | None:
        """The one stored with the model, if there is one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free the engine's memory now. It opens again if it is used again."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        """Embed 1 to `max_batch` preprocessed images, (N, H, W, 3) uint8, with (N,) modality codes."""

    def embed(
        self,
        images: ImageSource | Iterable[ImageSource],
        modality: Modality | Sequence[Modality] | None = None,
        color: Color = "rgb",
    ) -> Vectors:
        """Embed paths or arrays of any size as (N, D) float32 rows of unit length, in the input's order.

        `modality` is one name for all the images, or a name for each. It may be left out for a model
        trained on one modality, and for one-channel pictures, which are then taken as infrared.
        """
        sources = _as_list(images)
        if modality is None or isinstance(modality, str):
            modalities = [self.modality_of(sources, modality)] * len(sources)
        else:
            modalities = [self.modality_of([], name) for name in modality]
        if len(modalities) != len(sources):
            raise ReidError(f"{len(sources)} images came with {len(modalities)} modalities. Give one, or one each.")
        check_color(color, modalities)
        vectors = np.empty((len(sources), self.dimension), np.float32)
        parts = [slice(start, start + self.max_batch) for start in range(0, len(sources), self.max_batch)]

        def prepare(rows: slice) -> Pixels:
            return preprocess_batch(sources[rows], self.size, modalities[rows], color, self.threads)

        batches = map(prepare, parts) if self.threads == 1 else _one_ahead(prepare, parts)
        for rows, pixels in zip(parts, batches, strict=True):
            vectors[rows] = self._forward(pixels, modality_codes(modalities[rows]))
        return self._finite(vectors)

    def _finite(self, vectors: Vectors) -> Vectors:
        if not np.isfinite(vectors).all():
            raise ReidError(
                f"The {self.backend} back end returned non-finite values. Build the bundle again without "
                "--fp16, or with --data holding images like these so that the overflow is found."
            )
        return vectors

    def embed_boxes(
        self, frame: ImageSource | Any, boxes: ArrayLike, modality: Modality | None = None, color: Color = "rgb"
    ) -> Vectors:
        """Embed (N, 4) boxes x1, y1, x2, y2 of one frame. A box with no pixel inside gives a row of zeros.

        On a GPU back end the frame may be anything with `__cuda_array_interface__`, such as a CUDA tensor.
        """
        pixels, modality, color = self.checked_frame(frame, modality, color)
        rects, inside = clip_boxes(boxes, *pixels.shape[:2])
        vectors = np.zeros((len(inside), self.dimension), np.float32)
        if len(rects):
            vectors[inside] = self._embed_rects(pixels, rects, modality, color)
        return vectors

    def checked_frame(self, frame: Any, modality: Modality | None, color: Color) -> tuple[Frame, Modality, Color]:
        pixels, own_color = as_frame(frame, color)
        modality = self.modality_of([np.empty((1, 1, *pixels.shape[2:]), np.uint8)], modality)
        check_color(color, [modality])
        if modality == "infrared" and not isinstance(pixels, DeviceFrame):
            pixels = to_intensity(pixels, own_color)
        return pixels, modality, own_color

    def _embed_rects(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        if isinstance(frame, DeviceFrame):
            raise ReidError(f"The frame is on the GPU, where {self.backend} cannot crop it. Copy it to a NumPy array.")
        return self.embed([frame[y : y + height, x : x + width] for x, y, width, height in rects], modality, color)

    def embed_pixels(self, pixels: Pixels, codes: Codes) -> Vectors:
        """The network alone, on any number of preprocessed images. Its output is not checked."""
        parts = (slice(start, start + self.max_batch) for start in range(0, len(pixels), self.max_batch))
        return np.concatenate([self._forward(pixels[rows], codes[rows]) for rows in parts])

    def modality_of(
        self, sources: Sequence[ImageSource], modality: Modality | None, option: str = "modality"
    ) -> Modality:
        """The modality in which to embed these images. `option` is what the user sets to give it."""
        if modality is None:
            if len(self.modalities) == 1:
                return self.modalities[0]
            if all(as_pixels(source)[0].ndim == 2 for source in sources):
                return "infrared"
            raise ReidError(
                "This model was trained on both modalities, and a three-channel picture could be either. "
                f"Set {option} to visible or infrared."
            )
        if modality not in MODALITIES:
            raise ReidError(f"There is no modality {modality!r}. Choose visible or infrared.")
        if modality not in self.modalities:
            raise ReidError(
                f"This model is for {self.modalities[0]} images only. "
                f"To embed {modality} images, load or train one that has them."
            )
        return modality


def _one_ahead(prepare: Callable[[slice], Pixels], parts: list[slice]) -> Iterator[Pixels]:
    """Each part is prepared while the caller works on the one before."""
    if len(parts) < 2:
        yield from map(prepare, parts)
        return
    with ThreadPoolExecutor(1) as thread:
        ready = prepare(parts[0])
        for part in parts[1:]:
            coming = thread.submit(prepare, part)
            yield ready
            ready = coming.result()
    yield ready


def check_color(color: str, modalities: Sequence[Modality]) -> None:
    if color not in get_args(Color):
        raise ReidError(f"There is no channel order {color!r}. Choose rgb, bgr or black-hot.")
    if color == "black-hot" and "visible" in modalities:
        raise ReidError("Only infrared pictures can be black-hot. Leave that setting out for visible ones.")


def _as_list(images: ImageSource | Iterable[ImageSource]) -> list[ImageSource]:
    """One path, one HxW or HxWx3 array, or any number of them. A stack of arrays counts as several."""
    if isinstance(images, str | os.PathLike):
        return [images]
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU" and len(images):
        one_image = images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
        return [images] if one_image else list(images)
    return list(images)
