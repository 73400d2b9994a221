"""What the tracker needs of a model, from one of ours or from any object with `embed_boxes`."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Boxes, Color, Modality, Pixels, Vectors
from reid_fast.data.frames import DeviceFrame, Frame, as_frame
from reid_fast.embedder import Embedder, check_color
from reid_fast.onboard.tracking.appearance import drawn_figures


class BoxEmbedder(Protocol):
    """A re-identification model of your own, for `Tracker`. It need not inherit from this."""

    def embed_boxes(self, frame: Pixels, boxes: Boxes, modality: Modality) -> ArrayLike:
        """An (N, D) array with a row for each box, whose cosines are high for pictures of one person.

        Args:
            frame: The array that `Tracker.update` was given. Once for each modality it is instead a drawn picture of
                made-up people, with the same channels and type, which shows how alike the model finds strangers.
            boxes: (N, 4) x1, y1, x2, y2 as floats. There is at least one, and each is whole pixels inside the frame.
            modality: `visible` or `infrared`, passed by keyword.
        """


class CheckedEmbedder:
    """Gives a user's model the methods that the tracker calls on ours, and checks what it returns.

    Args:
        model: The user's.
    """

    def __init__(self, model: BoxEmbedder) -> None:
        if not callable(getattr(model, "embed_boxes", None)):
            raise ReidError(
                f"A {type(model).__name__} is not a model. Give the result of reid_fast.load(), or an object with "
                "embed_boxes(frame, boxes, modality)."
            )
        self._model = model
        self._dimension: int | None = None

    def checked_frame(self, frame: Any, modality: Modality | None, color: Color) -> tuple[Frame, Modality, Color]:
        """The frame, its modality and its channel order. Without a modality, one channel is taken as infrared."""
        pixels, own_color = as_frame(frame, color)
        if isinstance(pixels, DeviceFrame):
            raise ReidError("The frame is on the GPU, and a model of your own is given NumPy arrays. Copy it to one.")
        if modality is None:
            modality = "infrared" if pixels.ndim == 2 else "visible"
        if modality not in MODALITIES:
            raise ReidError(f"There is no modality {modality!r}. Choose visible or infrared.")
        check_color(color, [modality])
        return pixels, modality, own_color

    def embed_boxes(self, frame: Any, boxes: Boxes, modality: Modality, color: Color) -> Vectors:
        """The model's rows, scaled to unit length. It knows its own frames' `color`."""
        result: Any = self._model.embed_boxes(frame, boxes, modality=modality)
        name = f"{type(self._model).__name__}.embed_boxes"
        try:
            vectors = np.asarray(result if isinstance(result, np.ndarray | list) else result.tolist(), np.float64)
        except (AttributeError, TypeError, ValueError) as error:
            raise ReidError(f"The result of {name} cannot be read as numbers ({error}). Return an array.") from error
        has_a_row_each = vectors.ndim == 2 and len(vectors) == len(boxes) and vectors.size > 0
        if not has_a_row_each or self._dimension not in (None, vectors.shape[1]):
            expected = f"({len(boxes)}, {self._dimension or 'D'})"
            raise ReidError(f"{name} gave the shape {vectors.shape} for {len(boxes)} boxes. Return {expected}.")
        if not np.isfinite(vectors).all():
            raise ReidError(f"{name} gave values that are not finite. Check its input's scale, and its precision.")
        self._dimension = vectors.shape[1]
        return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30), np.float32)


def embed_figures(model: Embedder | CheckedEmbedder, frame: Frame, modality: Modality) -> Vectors:
    """The embeddings of `drawn_figures`. A user's model gets them side by side, in a picture of the `frame`'s kind."""
    if isinstance(model, Embedder):
        return model.embed(drawn_figures(modality), modality)
    assert isinstance(frame, np.ndarray)
    figures = drawn_figures(modality if frame.ndim == 3 else "infrared")
    picture = np.hstack(figures).astype(frame.dtype) * frame.dtype.type(np.iinfo(frame.dtype).max // 255)
    if picture.ndim < frame.ndim:
        picture = np.dstack([picture] * 3)
    height, width = figures[0].shape[:2]
    boxes = np.array([(width * k, 0, width * (k + 1), height) for k in range(len(figures))], np.float64)
    return model.embed_boxes(picture, boxes, modality, "rgb")
