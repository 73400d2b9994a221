"""Frames and boxes, on the host or already on the GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes, Color, Modality, Pixels, Rects
from reid_fast.data.preprocess import MAX_PIXELS, as_pixels


@dataclass(frozen=True)
class DeviceFrame:
    """A frame in GPU memory, as `__cuda_array_interface__` describes it.

    Args:
        pointer: The device address of its first element.
        shape: HxW or HxWx3.
        steps: The strides, in elements.
        dtype: uint8 or uint16.
    """

    pointer: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: Any) -> "DeviceFrame":
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        is_picture = len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and 0 not in shape
        if not is_picture or dtype not in (np.uint8, np.uint16):
            raise ReidError(f"A frame on the GPU is {dtype} {shape}. Pass HxWx3 or HxW, in uint8 or uint16.")
        if shape[0] * shape[1] > MAX_PIXELS:
            raise ReidError(f"A frame on the GPU has more than {MAX_PIXELS:,} pixels. Pass a part of it.")
        dense = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        steps = tuple([stride // dtype.itemsize for stride in interface.get("strides") or ()] or dense)
        axes = 3 if shape[2:] == (3,) else 2
        return cls(interface["data"][0], shape[:axes], steps[:axes], dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)


Frame = Pixels | DeviceFrame


def as_frame(frame: Any, color: Color) -> tuple[Frame, Color]:
    """A checked frame, left on the GPU if it is there, with its channel order."""
    if isinstance(frame, DeviceFrame):
        return frame, color
    return (DeviceFrame.of(frame), color) if hasattr(frame, "__cuda_array_interface__") else as_pixels(frame, color)


def as_boxes(boxes: Any) -> Boxes:
    """Boxes as (N, 4) float64 rows of x1, y1, x2, y2.

    Args:
        boxes: Rows that start with those four numbers; further columns, such as a score and a class, are passed over.
            Or an object with such rows as `.xyxy`, like supervision's `Detections` and Ultralytics' `Boxes`.
    """
    rows = _as_numbers(getattr(boxes, "xyxy", boxes), "boxes")
    if rows.shape == (0,):
        return rows.reshape(0, 4)
    if rows.ndim != 2 or rows.shape[1] < 4:
        raise ReidError(f"The boxes have shape {rows.shape}. Pass (N, 4) rows of x1, y1, x2, y2.")
    return rows[:, :4]


def scores_of(boxes: Any) -> NDArray[np.float64] | None:
    """The detector's score for each box, or None where the boxes carry none.

    Args:
        boxes: What `as_boxes` takes. Scores are read from `.confidence` (supervision) or `.conf` (Ultralytics), and
            never from an array's fifth column, which holds a track's id or a class just as often.
    """
    scores = getattr(boxes, "confidence", getattr(boxes, "conf", None))
    return None if scores is None else _as_numbers(scores, "scores")


def _as_numbers(values: Any, what: str) -> NDArray[np.float64]:
    try:
        # Every kind of array has `tolist`, a tensor on the GPU too, which NumPy cannot read directly.
        return np.array(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    except (TypeError, ValueError) as error:
        raise ReidError(f"The {what} are not an array of numbers ({error}). Pass one row for each box.") from error


def clip_boxes(boxes: Any, height: int, width: int) -> tuple[Rects, NDArray[np.bool_]]:
    """The boxes rounded outwards and clipped to the frame, without those that miss it; and a mask of the ones kept."""
    corners = np.clip(as_boxes(boxes), 0, [width, height, width, height])
    inside = (corners[:, 2] > corners[:, 0]) & (corners[:, 3] > corners[:, 1])  # false for NaN too
    starts = np.floor(corners[inside, :2])
    return np.hstack([starts, np.ceil(corners[inside, 2:]) - starts]).astype(np.int32), inside


def used_region(frame: Pixels, rects: Rects) -> tuple[Pixels, Rects]:
    """The part of a frame that is worth uploading, and the boxes within it."""
    (left, top), (right, bottom) = rects[:, :2].min(axis=0), (rects[:, :2] + rects[:, 2:]).max(axis=0)
    return frame[top:bottom, left:right], rects - np.array([left, top, 0, 0], np.int32)


def crop_layout(steps: tuple[int, ...], modality: Modality, color: Color) -> tuple[int, ...]:
    """The crop kernels' `row`, `column`, `red`, `channel` and `grey` for a frame with these strides, in elements.

    Those are the steps to the next row and column, the offset of red in a pixel, the step from red to green and on to
    blue, and 0 to keep the colours, 1 to make them grey or 2 to invert that too.
    """
    row, column, channel = (*steps, 0)[:3]
    red, to_green = (2 * channel, -channel) if color == "bgr" else (0, channel)
    grey = 2 if color == "black-hot" else int(modality == "infrared")
    return row, column, red, to_green, grey
