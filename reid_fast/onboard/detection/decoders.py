"""From a detector's outputs to boxes and scores: a function for each layout that exporters write."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from reid_fast.core.types import Size
from reid_fast.onboard.detection.graph import DetectorGraph

Array = NDArray[np.float32]
Outputs = dict[str, Array]  # by name, in the graph's order, with the batch axis

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (16, 32))  # of YOLO's feature maps
# Raw YOLOX has centres within a few cells of 0, and no box of e^12 cells. Pixels, as in a decoded head, go beyond this.
_MAX_RAW_VALUE = 12


class Candidates(NamedTuple):
    """Every box that a detector proposes, of any class.

    Args:
        boxes: (N, 4) as x1, y1, x2 and y2 in the input's pixels, or in the frame's if the graph is given its size.
        scores: (N, classes) from 0 to 1, or (N,) where there are `labels`.
        labels: (N,) the class of each box, if the graph has already chosen it.
    """

    boxes: Array
    scores: Array
    labels: Array | None = None


Decode = Callable[[Outputs, DetectorGraph], Candidates]


class WrongLayoutError(Exception):
    """A decoder was given outputs that do not have its layout."""


def grid_strides(cells: float, size: Size) -> tuple[int, ...] | None:
    """The strides of the feature maps that have this many cells in all, or None if no usual set does."""
    height, width = size
    for strides in _STRIDES:
        if cells == sum(math.ceil(height / stride) * math.ceil(width / stride) for stride in strides):
            return strides
    return None


def anchors_in_columns(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """(1, 4 + classes + extras, anchors): centre and size, the scores, and then any keypoints or mask weights."""
    table = _first_table(outputs).T
    anchors, values = table.shape
    _require(anchors > values or grid_strides(anchors, graph.size) is not None)
    return Candidates(_corners(table), _class_scores(table, 4, graph))


def anchors_in_rows(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """(1, anchors, 5 + classes + extras): centre and size, objectness, the scores, and then any mask weights."""
    table = _first_table(outputs)
    anchors = len(table)
    _require(any(grid_strides(anchors / per_cell, graph.size) for per_cell in (1, 3, 4)))
    scores = _class_scores(table, 5, graph)
    return Candidates(_corners(table), table[:, 4:5] * scores)


def yolox_rows(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """As `anchors_in_rows`, with one anchor in each cell.

    Unless the graph decodes them, a centre is an offset from its cell and a size is a logarithm, both in cells.
    """
    table = _first_table(outputs)
    strides = grid_strides(len(table), graph.size)
    if strides is None:
        raise WrongLayoutError
    places, scores = np.asfortranarray(table[:, :4]), _class_scores(table, 5, graph)  # NumPy is slow on short rows
    is_in_pixels = max(np.abs(places[:, :2]).mean(), places[:, 2:].max()) > _MAX_RAW_VALUE
    if not is_in_pixels:
        cells, cell_sizes = _grid(graph.size, strides)
        places = np.hstack([cells + places[:, :2], np.exp(places[:, 2:])]) * cell_sizes
    return Candidates(_corners(places), table[:, 4:5] * scores)


def final_rows(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """(1, boxes, 6 + extras): corners, score, class, and then any keypoints or mask weights."""
    table = _first_table(outputs)
    width = table.shape[1]
    has_extras = graph.metadata.get("task") in ("pose", "segment") and not grid_strides(width, graph.size)
    _require(width == 6 or (width > 6 and has_extras))
    return Candidates(table[:, :4], table[:, 4], table[:, 5])


def final_rows_of_batch(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """(boxes, 7) without a batch axis: the picture's place in the batch, corners, class and score."""
    table = next(iter(outputs.values()))
    _require(table.ndim == 2 and table.shape[1] == 7)
    return Candidates(table[:, 1:5], table[:, 6], table[:, 5])


def query_rows(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """(1, queries, 4 + classes): centre and size as shares of the input, and the scores.

    Later exporters write one score and its class instead. Two classes' scores are as wide, but are not whole numbers.
    """
    table = _first_table(outputs)
    _require(len(outputs) == 1 and table.shape[1] > 4)
    boxes = _in_pixels(_corners(table), graph.size)
    if table.shape[1] == 6 and (table[:, 5] % 1 == 0).all():
        return Candidates(boxes, table[:, 4], table[:, 5])
    return Candidates(boxes, _class_scores(table, 4, graph))


def named_lists(boxes: str, scores: str, labels: str) -> Decode:
    """For three outputs with these names: (1, N, 4) corners, (1, N) scores and (1, N) classes."""

    def decode(outputs: Outputs, graph: DetectorGraph) -> Candidates:
        _require({boxes, scores, labels} <= outputs.keys())
        count = outputs[scores].size
        _require(outputs[boxes].shape == (1, count, 4) and outputs[labels].size == count)
        return Candidates(outputs[boxes][0], outputs[scores].ravel(), outputs[labels].ravel())

    return decode


def sigmoid_queries(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """(1, queries, 4) centres and sizes as shares of the input, and (1, queries, classes) independent logits."""
    boxes, logits = _boxes_and_logits(outputs, graph)
    return Candidates(boxes, expit(logits))


def softmax_queries(outputs: Outputs, graph: DetectorGraph) -> Candidates:
    """As `sigmoid_queries`, but the classes compete, with a last one for "no object"."""
    boxes, logits = _boxes_and_logits(outputs, graph)
    _require(logits.shape[1] > 1)
    return Candidates(boxes, softmax(logits, axis=1)[:, :-1])


def _boxes_and_logits(outputs: Outputs, graph: DetectorGraph) -> tuple[Array, Array]:
    tables = {name: output[0] for name, output in outputs.items() if output.ndim == 3 and output.size}
    box_names = [name for name, table in tables.items() if table.shape[1] == 4]
    if len(box_names) > 1:  # the logits of four classes have the boxes' shape
        box_names = [name for name in box_names if name in ("boxes", "pred_boxes", "dets")]
    _require(len(box_names) == 1 and len(tables) == 2)
    boxes = tables.pop(box_names[0])
    (logits,) = tables.values()
    _require(len(logits) == len(boxes))
    return _in_pixels(_corners(boxes), graph.size), logits


def _require(condition: bool) -> None:
    if not condition:
        raise WrongLayoutError


def _first_table(outputs: Outputs) -> Array:
    output = next(iter(outputs.values()))
    _require(output.ndim == 3 and len(output) == 1)
    return output[0]


def _class_scores(table: Array, first_column: int, graph: DetectorGraph) -> Array:
    """The columns from this one on: as many as the file names classes, or else all."""
    count = graph.class_count or table.shape[1] - first_column
    _require(count > 0 and first_column + count <= table.shape[1])
    return table[:, first_column : first_column + count]


def _corners(table: Array) -> Array:
    """From rows that start with a centre and a size."""
    centres, sizes = table[:, :2], table[:, 2:4]
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _in_pixels(shares: Array, size: Size) -> Array:
    height, width = size
    return shares * np.array([width, height, width, height], np.float32)


@functools.lru_cache(maxsize=8)
def _grid(size: Size, strides: tuple[int, ...]) -> tuple[Array, Array]:
    """Each cell's x and y, and its side in pixels: map after map, and row after row."""
    cells = [
        (x, y, stride)
        for stride in strides
        for y in range(math.ceil(size[0] / stride))
        for x in range(math.ceil(size[1] / stride))
    ]
    table = np.array(cells, np.float32, order="F")
    return table[:, :2], table[:, 2:]
