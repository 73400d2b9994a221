"""The names for modalities and arrays that the whole package shares."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Modality = Literal["visible", "infrared"]
# A modality's position here is its code in tensors and in the ONNX input.
MODALITIES: tuple[Modality, ...] = ("visible", "infrared")
VISIBLE, INFRARED = 0, 1

Color = Literal["rgb", "bgr", "black-hot"]  # black-hot is a thermal picture in which hot is dark
Size = tuple[int, int]  # height, width

Pixels = NDArray[Any]  # a picture, or a batch of them
Vectors = NDArray[np.float32]  # embeddings, one in each row
Codes = NDArray[np.int32]  # a modality code for each picture
Boxes = NDArray[np.float64]  # rows of x1, y1, x2 and y2
Rects = NDArray[np.int32]  # rows of x, y, width and height, inside the frame and not empty


def modality_codes(modalities: Iterable[Modality]) -> Codes:
    return np.array([MODALITIES.index(modality) for modality in modalities], np.int32)
