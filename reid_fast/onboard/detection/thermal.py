"""Running the thermal person detector on frames of any size."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
import onnx
from scipy.special import expit, logit

from reid_fast.core.errors import ReidError
from reid_fast.core.geometry import areas_of, intersections
from reid_fast.core.types import Color, Pixels, Size
from reid_fast.data.thermal import input_size, network_input, pyramid, pyramid_sizes, to_grey
from reid_fast.formats.thermal import (
    FORMAT,
    FORMAT_KEY,
    INPUT,
    LARGEST_PERSON,
    OUTPUT,
    POINT_SPACING,
    SIZE_UNIT,
    VALUES,
)
from reid_fast.onboard.detection.boxes import MIN_SCORE, Detections
from reid_fast.runtime.backends import BackendName
from reid_fast.runtime.engine import Tensors
from reid_fast.runtime.int8 import is_quantised, without_quantisation
from reid_fast.runtime.onnx_network import OnnxNetwork, backend_for_onnx
from reid_fast.runtime.uploads import DeviceInput, upload_of

_MAX_OPEN_SIZES = 12
_SMALLEST_IN_REDUCED = 22  # pixels; anyone smaller in a reduced frame is seen better in the one before it
_PART_INSIDE = 0.7  # as a share of the part's own area
_LARGEST_BOX = 1.25 * LARGEST_PERSON

_MIN_LOGIT, _NEIGHBOURS = float(logit(MIN_SCORE)), np.ones((3, 3), np.uint8)
_NOBODY = Detections(np.zeros((0, 4)), np.zeros(0))

_GREY_LEVELS = np.arange(256, dtype=np.float32)[None]  # which the network takes as they are

_PROBES = 5
# Two precisions agree if, at the points that either gives a score of MIN_SCORE, they differ on average by no more than:
_MAX_SCORE_GAP = 0.03
_MAX_BOX_GAP = 0.03  # as a share of the box's width and height


def is_thermal(model: onnx.ModelProto) -> bool:
    """Whether `train --recipe detector` wrote this graph."""
    found = next((entry.value for entry in model.metadata_props if entry.key == FORMAT_KEY), None)
    if found not in (None, str(FORMAT)):
        raise ReidError(f"The detector has format {found}, and this version reads {FORMAT}. Upgrade reid-fast.")
    return found is not None


class ThermalModel:
    """Looks at a frame at its own size, and for large people at reduced copies. Each size has a session of its own.

    Args:
        model: The graph, in int8 or fp32.
        backend: As for `Detector`.
        threads: As for `Detector`.
    """

    family = "thermal"

    def __init__(self, model: onnx.ModelProto, backend: BackendName, threads: int | None) -> None:
        self.person_classes = [0]
        self._int8 = model if is_quantised(model) else None
        self._exact = without_quantisation(model)
        self._backend, self._threads = backend_for_onnx(backend).name, threads
        self._networks: dict[Size, OnnxNetwork] = {}  # the one used last comes last

    def prepare(self, pixels: Pixels, color: Color) -> Pixels:
        """A frame as `detect` takes it, whole or in parts."""
        return to_grey(pixels, color)

    def detect(self, picture: Pixels) -> Detections:
        """In the picture's own pixels, before suppression."""
        found = _NOBODY
        for level, (values, factor) in enumerate(_inputs(picture)):
            boxes, scores = decode(self._network(values.shape[2:]).run({INPUT: values})[OUTPUT])
            sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
            suits_level = (sides <= _LARGEST_BOX) & (sides >= (_SMALLEST_IN_REDUCED if level else 0))
            larger = Detections(boxes * factor, scores).select(suits_level)
            if len(larger.scores):
                found = Detections.joined([_with_parts_doubted(found, larger), larger]) if level else larger
        return found

    def close(self) -> None:
        while self._networks:
            self._networks.popitem()[1].close()

    def _network(self, size: Size) -> OnnxNetwork:
        network = self._networks.pop(size, None)
        if network is None:
            if len(self._networks) == _MAX_OPEN_SIZES:
                self._networks.pop(next(iter(self._networks))).close()
            exact, int8 = copy.deepcopy((self._exact, self._int8))
            example = {INPUT: np.zeros((1, 1, *size), np.float32)}
            network = OnnxNetwork(exact, example, self._backend, maps_agree, self._threads, int8, probes(size))
        self._networks[size] = network
        return network


def _inputs(picture: Pixels) -> Iterator[tuple[Any, int]]:
    """The network's input at each level of the pyramid, with its factor. An uploaded picture's are left to the GPU."""
    if not upload_of(picture):
        yield from ((network_input(reduced), factor) for reduced, factor in pyramid(picture))
        return

    def on_host(level: int) -> Pixels:
        reduced, _ = list(pyramid(picture))[level]
        return network_input(reduced)

    for level, (size, factor) in enumerate(pyramid_sizes(*picture.shape)):
        whole_blocks = picture[: size[0] * factor, : size[1] * factor]
        mean = round(cv2.mean(whole_blocks)[0])
        values = DeviceInput(whole_blocks, partial(on_host, level), input_size(*size), size, mean, _GREY_LEVELS, "area")
        yield values, factor


def _with_parts_doubted(smaller: Detections, larger: Detections) -> Detections:
    """Halves the score of each box that lies inside a surer one from a reduced frame. It is often that person's head
    or trunk, and sometimes someone behind them, whose track a weak box still carries on.
    """
    is_inside = intersections(smaller.boxes, larger.boxes) >= _PART_INSIDE * areas_of(smaller.boxes)[:, None]
    is_part = (is_inside & (larger.scores > smaller.scores[:, None])).any(axis=1)
    scores = np.where(is_part, smaller.scores / 2, smaller.scores)
    return Detections(smaller.boxes, scores).select(scores >= MIN_SCORE)


def decode(maps: Pixels) -> Detections:
    """A box for each point whose score is at least MIN_SCORE, and the highest among its neighbours."""
    rows, columns = maps.shape[2:]
    values = maps.reshape(len(VALUES), 2, 2, rows, columns)
    if values[0].max() < _MIN_LOGIT:
        return _NOBODY
    logits = np.empty((2 * rows, 2 * columns), np.float32)
    (logits[::2, ::2], logits[::2, 1::2]), (logits[1::2, ::2], logits[1::2, 1::2]) = values[0]
    is_peak = (logits >= _MIN_LOGIT) & (logits == cv2.dilate(logits, _NEIGHBOURS))
    y, x = np.divmod(np.flatnonzero(is_peak), 2 * columns)
    found = values[:, y % 2, x % 2, y // 2, x // 2].T.astype(np.float64)
    sizes = np.exp(found[:, 3:]) * SIZE_UNIT
    centres = (np.column_stack([x, y]) + 0.5) * POINT_SPACING + found[:, 1:3] * sizes
    return Detections(np.hstack([centres - sizes / 2, centres + sizes / 2]), expit(found[:, 0]))


def maps_agree(exact: Tensors, fast: Tensors) -> bool:
    """Whether two precisions give the same scores and boxes, wherever either may see a person."""
    expected, got = (outputs[OUTPUT].reshape(len(VALUES), -1) for outputs in (exact, fast))
    counted = np.maximum(expected[0], got[0]) >= min(_MIN_LOGIT, np.quantile(expected[0], 0.99))
    score_gap = np.abs(expit(expected[0, counted]) - expit(got[0, counted])).mean()
    box_gap = np.abs(expected[1:, counted] - got[1:, counted]).mean()
    return bool(score_gap <= _MAX_SCORE_GAP and box_gap <= _MAX_BOX_GAP)


def probes(size: Size) -> Iterator[Tensors]:
    """Generated inputs of this height and width: warm figures on uneven ground."""
    rng = np.random.default_rng(0)
    for _ in range(_PROBES):
        picture = cv2.resize(rng.uniform(30, 120, (8, 8)).astype(np.float32), size[::-1])
        for _ in range(4 + picture.size // 10_000):
            y, x = rng.uniform(0, size)
            draw_figure(picture, x, y, height=rng.uniform(14, 60), level=rng.uniform(170, 250))
        noisy = cv2.GaussianBlur(picture, (3, 3), 0) + rng.normal(0, 2, size)
        yield {INPUT: network_input(noisy.clip(0, 255).astype(np.uint8))}


def draw_figure(picture: Pixels, x: float, y: float, height: float, level: float) -> None:
    """Draw a standing person of this `height` and grey `level`, centred on `x` and `y`."""
    head, trunk = (0, -0.43, 0, -0.42, 0.14), (0, -0.24, 0, 0, 0.2)  # each from x and y to x and y, and a thickness
    limbs = [(0.12, -0.28, 0.17, 0.02, 0.06), (0.05, 0.05, 0.1, 0.46, 0.09)]
    for x1, y1, x2, y2, thickness in (head, trunk, *limbs):
        for side in (-height, height):
            start, end = (round(x + x1 * side), round(y + y1 * height)), (round(x + x2 * side), round(y + y2 * height))
            cv2.line(picture, start, end, (level,), max(round(thickness * height), 1))
