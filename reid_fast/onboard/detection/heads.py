"""Reading a detector's outputs. Their shapes tell the family, and the family tells how to prepare a picture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels, Size

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MAX_QUERIES = 1000  # a head with more rows has one for every anchor


@dataclass(frozen=True)
class Head:
    """`read` gives corners in the input's pixels, and the scores of class `person`."""

    read: Callable[["Head", Sequence[Pixels], Size], tuple[Pixels, Pixels]]
    person: int = 0
    letterbox: bool = False  # pad to the input's shape, where others stretch
    normalise: bool = False  # by ImageNet's mean and deviation, where others take 0 to 1
    softmax: bool = False


def recognise(outputs: Sequence[Pixels]) -> Head:
    """From the outputs for one picture, without their batch axis."""
    shapes = [output.shape for output in outputs]
    if all(len(shape) == 2 for shape in shapes):
        if (
            len(shapes) == 2
            and shapes[0][0] == shapes[1][0] <= _MAX_QUERIES
            and [shape[1] for shape in shapes].count(4) == 1
        ):
            classes = shapes[0][1] + shapes[1][1] - 4
            coco_ids = classes in (91, 92)  # DETR has a last class for "nothing"; RT-DETR and D-FINE count from 0
            return Head(_queries, int(coco_ids), normalise=coco_ids, softmax=classes == 92)
        if len(shapes) == 1 and min(shapes[0]) >= 5:
            rows, columns = shapes[0]
            if rows < columns:
                return Head(_anchors_in_columns, letterbox=True)
            if rows <= _MAX_QUERIES:
                return Head(_final_rows, letterbox=True) if columns == 6 else Head(_query_rows)
            if columns >= 6 and outputs[0][:, :2].max() > 16:  # YOLOX gives raw offsets within a cell instead
                return Head(_anchors_in_rows, letterbox=True)
    raise ReidError(
        f"The detector's outputs, {shapes} per picture, are not decoded YOLO or DETR outputs. "
        "docs/tracking.md lists the forms; or get one with: reid-fast detector"
    )


def _corners(centres_and_sizes: Pixels) -> Pixels:
    centres, sizes = centres_and_sizes[:, :2], centres_and_sizes[:, 2:4]
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _anchors_in_columns(head: Head, outputs: Sequence[Pixels], size: Size) -> tuple[Pixels, Pixels]:
    """YOLOv8 to YOLO12."""
    return _corners(outputs[0].T), outputs[0][4 + head.person]


def _anchors_in_rows(head: Head, outputs: Sequence[Pixels], size: Size) -> tuple[Pixels, Pixels]:
    """YOLOv5 to v7, with an objectness score."""
    return _corners(outputs[0]), outputs[0][:, 4] * outputs[0][:, 5 + head.person]


def _final_rows(head: Head, outputs: Sequence[Pixels], size: Size) -> tuple[Pixels, Pixels]:
    """YOLOv10, and others exported with their suppression: corners, score and class."""
    return outputs[0][:, :4], outputs[0][:, 4] * (outputs[0][:, 5] == head.person)


def _query_rows(head: Head, outputs: Sequence[Pixels], size: Size) -> tuple[Pixels, Pixels]:
    """RT-DETR with boxes and scores side by side."""
    return _corners(outputs[0]) * np.tile(size[::-1], 2), outputs[0][:, 4 + head.person]


def _queries(head: Head, outputs: Sequence[Pixels], size: Size) -> tuple[Pixels, Pixels]:
    logits, boxes = sorted(outputs, key=lambda output: output.shape[1] == 4)
    scores = softmax(logits, axis=1) if head.softmax else expit(logits)
    return _corners(boxes) * np.tile(size[::-1], 2), scores[:, head.person]
