"""What every loaded model offers. A back end supplies only `_forward`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Codes, Color, Modality, Pixels, Rects, Size, Vectors, modality_codes
from reid_fast.data.frames import DeviceFrame, Frame, as_frame, clip_boxes
from reid_fast.data.preprocess import ImageSource, is_one_channel, preprocess_batch, preprocess_crop, to_intensity
from reid_fast.formats.bundle import Precision
from reid_fast.formats.calibration import Calibration

Self = TypeVar("Self")


class Embedder(ABC):
    """Turns person crops into unit vectors whose dot product is their similarity. `reid_fast.load` returns one.

    Args:
        size: The height and width to which every crop is resized.
        dimension: The length of a vector.
        modalities: Those that the model was trained on.
        max_batch: The most crops that the back end takes at once. Larger calls are split.
    """

    backend: str
    precision: Precision = "fp32"
    folder: Path  # the run or bundle
    trial = 1  # which of RegDB's splits it was trained on
    threads: int | None = None  # the most CPU threads that it computes with; None for every core
    _how_to_add_a_modality = "load or train one that has them"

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
        """The hash of the trained weights: the same for a run and every bundle built from it.

        The models that are adapted from those weights share another.
        """

    @property
    def unadapted(self) -> "Embedder":
        """The model without its adaptation to a camera. One that has none gives itself."""
        return self

    @property
    def is_adapted(self) -> bool:
        """Whether its embeddings are adapted to a camera."""
        return self.unadapted is not self

    def apply_adaptation(self, vectors: Vectors, modality: Modality) -> Vectors:
        """This model's embeddings of the pictures for which `unadapted` gave these.

        Args:
            vectors: (N, D) rows from `unadapted`.
            modality: Of the pictures.
        """
        return vectors

    def calibration(self) -> Calibration | None:
        """The acceptance thresholds that were stored with the model, or None if it has none."""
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

        Args:
            images: A path, an HxWx3 or HxW array of uint8 or uint16, or any number of these, each showing one person.
            modality: `visible` or `infrared`, for all the images or as a list with one for each. It may be left out
                where only one is possible: see `modality_of`. Infrared in false colour is read by its palette.
            color: The channel order of arrays, `rgb` or `bgr`; or `black-hot` for thermal in which hot is dark.
        """
        sources = as_list(images)
        if modality is None or isinstance(modality, str):
            modalities = [self.modality_of(sources, modality)] * len(sources)
        elif len(modality) == len(sources):
            modalities = [self.modality_of([source], name) for source, name in zip(sources, modality, strict=True)]
        else:
            raise ReidError(f"{len(sources)} images came with {len(modality)} modalities. Give one, or one each.")
        check_color(color, modalities)
        vectors = np.empty((len(sources), self.dimension), np.float32)
        parts = batches(len(sources), self.max_batch)
        cores = self.threads or os.cpu_count() or 1
        works_ahead = cores > 1 and len(parts) > 1
        decoding_threads = cores - 1 if works_ahead else cores  # a core is left to the network meanwhile

        def prepare(rows: slice) -> Pixels:
            return preprocess_batch(sources[rows], self.size, modalities[rows], color, decoding_threads)

        prepared = _one_ahead(prepare, parts) if works_ahead else map(prepare, parts)
        for rows, pixels in zip(parts, prepared, strict=True):
            vectors[rows] = self._forward(pixels, modality_codes(modalities[rows]))
        return self._finite(vectors)

    def _finite(self, vectors: Vectors) -> Vectors:
        if not np.isfinite(vectors).all():
            if self.precision == "fp32":
                raise diverged(f"The {self.backend} back end gives embeddings that are not finite, even in fp32")
            raise ReidError(
                f"The {self.backend} back end returned non-finite values. Build the bundle again without "
                f"--{self.precision}, or with --data holding images like these so that the overflow is found."
            )
        return vectors

    def embed_boxes(
        self, frame: ImageSource | Any, boxes: Any, modality: Modality | None = None, color: Color = "rgb"
    ) -> Vectors:
        """Embed the people in one frame as (N, D) float32 rows of unit length, in the boxes' order.

        Args:
            frame: A path, or an HxWx3 or HxW array of uint8 or uint16. On a GPU back end it may be anything with
                `__cuda_array_interface__`, such as a CUDA tensor; such a frame is not checked for false colour.
            boxes: Rows that start with x1, y1, x2, y2 in pixels, or an object with such rows as `.xyxy`. A box is
                clipped to the frame; one with no pixel inside gives a row of zeros, which matches nobody.
            modality: `visible` or `infrared`. It may be left out where only one is possible: see `modality_of`.
            color: The channel order of an array, `rgb` or `bgr`; or `black-hot` for thermal in which hot is dark.
        """
        pixels, modality, color = self.checked_frame(frame, modality, color)
        rects, inside = clip_boxes(boxes, *pixels.shape[:2])
        vectors = np.zeros((len(inside), self.dimension), np.float32)
        if len(rects):
            vectors[inside] = self._embed_rects(pixels, rects, modality, color)
        return vectors

    def checked_frame(self, frame: Any, modality: Modality | None, color: Color) -> tuple[Frame, Modality, Color]:
        """A frame that is ready to be cropped, with its modality and channel order.

        An infrared frame in false colour comes back as one channel of intensity, unless it is on the GPU.

        Args:
            frame: As for `embed_boxes`.
            modality: As for `embed_boxes`.
            color: As for `embed_boxes`.
        """
        pixels, own_color = as_frame(frame, color)
        one_pixel = np.empty((1, 1, *pixels.shape[2:]), np.uint8)  # stands for the frame, which may be on the GPU
        modality = self.modality_of([one_pixel], modality)
        check_color(color, [modality])
        if modality == "infrared" and not isinstance(pixels, DeviceFrame):
            pixels = to_intensity(pixels, own_color)
        return pixels, modality, own_color

    def _embed_rects(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        if isinstance(frame, DeviceFrame):
            raise ReidError(f"The frame is on the GPU, where {self.backend} cannot crop it. Copy it to a NumPy array.")
        crops = [frame[y : y + height, x : x + width] for x, y, width, height in rects]
        vectors = np.empty((len(crops), self.dimension), np.float32)
        for rows in batches(len(crops), self.max_batch):
            pixels = np.stack([preprocess_crop(crop, self.size, modality, color) for crop in crops[rows]])
            vectors[rows] = self._forward(pixels, modality_codes([modality] * len(pixels)))
        return self._finite(vectors)

    def embed_pixels(self, pixels: Pixels, codes: Codes) -> Vectors:
        """The network alone, on one or more preprocessed images. Its output is not checked.

        Args:
            pixels: (N, H, W, 3) uint8, as `preprocess_batch` gives them for this model's `size`.
            codes: (N,) int32, with 0 for a visible image and 1 for an infrared one.
        """
        parts = batches(len(pixels), self.max_batch)
        return np.concatenate([self._forward(pixels[rows], codes[rows]) for rows in parts])

    def modality_of(
        self, sources: Sequence[ImageSource], modality: Modality | None, option: str = "modality"
    ) -> Modality:
        """The modality in which to embed these images.

        Args:
            sources: The images. Only their number of channels is looked at, and only if `modality` is None.
            modality: The one asked for, which the model has to have. Without one, an infrared model takes any image,
                a visible model takes three-channel images, and a model of both takes one-channel images as infrared.
            option: What an error tells the user to set, such as `--modality`.
        """
        if modality is None:
            return self._only_possible_modality(sources, option)
        if modality not in MODALITIES:
            raise ReidError(f"There is no modality {modality!r}. Choose visible or infrared.")
        if modality not in self.modalities:
            raise ReidError(
                f"This model is for {self.modalities[0]} images only. "
                f"To embed {modality} images, {self._how_to_add_a_modality}."
            )
        return modality

    def _only_possible_modality(self, sources: Sequence[ImageSource], option: str) -> Modality:
        if self.modalities == ("visible",):
            if any(map(is_one_channel, sources)):
                raise ReidError(
                    "This model is for visible images only, and a one-channel picture may be infrared. If it is a "
                    f"grey visible one, set {option} to visible; for infrared ones, {self._how_to_add_a_modality}."
                )
            return "visible"
        if self.modalities == ("infrared",) or all(map(is_one_channel, sources)):
            return "infrared"
        raise ReidError(
            "This model was trained on both modalities, and a three-channel picture could be either. "
            f"Set {option} to visible or infrared."
        )


def diverged(symptom: str) -> ReidError:
    """The error for weights that training has ruined, which shows as `symptom`."""
    return ReidError(
        f"{symptom}: training diverged. Train again with a lower optimizer.lr, a longer schedule.warmup or "
        "precision=fp32, each given with --set."
    )


def batches(count: int, max_batch: int) -> list[slice]:
    return [slice(start, min(start + max_batch, count)) for start in range(0, count, max_batch)]


def _one_ahead(prepare: Callable[[slice], Pixels], parts: list[slice]) -> Iterator[Pixels]:
    """Yield `prepare(part)` for each part, preparing the next in a thread while the caller uses this one."""
    with ThreadPoolExecutor(1) as thread:
        ready = prepare(parts[0])
        for part in parts[1:]:
            coming = thread.submit(prepare, part)
            yield ready
            ready = coming.result()
    yield ready


def check_color(color: str, modalities: Sequence[Modality]) -> None:
    """Refuse a `color` that does not exist, or that pictures of these `modalities` cannot have."""
    if color not in get_args(Color):
        raise ReidError(f"There is no channel order {color!r}. Choose rgb, bgr or black-hot.")
    if color == "black-hot" and "visible" in modalities:
        raise ReidError("Only infrared pictures can be black-hot. Leave that setting out for visible ones.")


def as_list(images: ImageSource | Iterable[ImageSource]) -> list[ImageSource]:
    """One path, one HxW or HxWx3 array, or any number of them. A stack of arrays counts as several."""
    if isinstance(images, str | os.PathLike):
        return [images]
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU" and len(images):
        one_image = images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
        return [images] if one_image else list(images)
    return list(images)
