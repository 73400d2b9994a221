"""Finding people in a frame with an ONNX detector, whole or in tiles."""

import itertools
import logging
import math
import os
from pathlib import Path

import cv2
import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Pixels, Size
from reid_fast.data.preprocess import as_pixels, for_display
from reid_fast.onboard.detection.boxes import Detections, same_people, suppress
from reid_fast.onboard.detection.decoders import Outputs
from reid_fast.onboard.detection.families import FAMILIES, check_family_name, find_family, find_person_classes
from reid_fast.onboard.detection.graph import SIZE_INPUT, describe
from reid_fast.runtime.backends import BackendName
from reid_fast.runtime.engine import Tensors
from reid_fast.runtime.onnx_network import OnnxNetwork, read_onnx

logger = logging.getLogger(__name__)

MIN_SCORE = 0.1
MAX_TILES = 16
_TILE_OVERLAP = 0.2  # as a share of a tile's side
_PADDING_LEVEL = 114


class Detector:
    """Finds people with an ONNX detector, as its makers export it.

    Args:
        path: The ONNX file.
        backend: "tensorrt" or "cpu"; "auto" takes the best one present.
        tiles: Above 1, it looks at `tiles` x `tiles` overlapping parts of a frame as well as at the whole. That finds
            smaller people, and takes one more run of the network for each tile.
        person_class: The number of the class for people. Needed if the file names no such class, and has neither a
            single class nor COCO's.
        family: The kind of detector, such as "yolox". Needed if the file's metadata and names leave it open; the error
            then lists the families that fit.
        threads: The most CPU threads to compute with. By default, every core that the process may use.

    Attributes:
        family: The family that was given or found.
        person_classes: The numbers of the classes that count as people.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        backend: BackendName = "auto",
        tiles: int = 1,
        person_class: int | None = None,
        family: str | None = None,
        threads: int | None = None,
    ) -> None:
        if not 1 <= tiles <= MAX_TILES:
            raise ReidError(f"A frame cannot be cut into {tiles} x {tiles} tiles. Give a number from 1 to {MAX_TILES}.")
        check_family_name(family)
        model = read_onnx(Path(path))
        self._graph = describe(Path(path), model)
        self._tiles = tiles
        self.person_classes: list[int] = []

        height, width = self._graph.size
        example = self._inputs(np.full((height, width, self._graph.channels), 0.5), self._graph.size)
        self._network = OnnxNetwork(model, example, backend, self._agree, threads)
        try:
            outputs = self._as_floats(self._network.run(example))
            self.family = find_family(self._graph, outputs, family)
            self._family = FAMILIES[self.family]
            candidates = self._family.decode(outputs, self._graph)
            self.person_classes = find_person_classes(self._graph, candidates, person_class)
        except BaseException:
            self.close()
            raise

        preprocessing = self._family.preprocessing
        levels = (np.arange(256)[:, None, None] - np.array(preprocessing.mean)) / preprocessing.deviation
        self._input_levels = np.ascontiguousarray(levels[..., : self._graph.channels], np.float32)
        classes = " and ".join(map(str, self.person_classes))
        logger.info(f"Detecting with {Path(path).name}: {self.family}, {width} x {height}, people in class {classes}.")

    def __call__(self, frame: Pixels, color: Color = "rgb") -> Detections:
        """The people with a score of 0.1 or more, best first: (N, 4) boxes as x1, y1, x2 and y2, and (N,) scores.

        Args:
            frame: An HxWx3 or HxW array, of 8 or 16 bits.
            color: "bgr" for OpenCV's channel order, or "black-hot" for a thermal picture in which hot is dark.
        """
        picture = for_display(*as_pixels(frame, color))
        height, width = picture.shape[:2]
        parts = [self._detect(picture)]
        for rows, columns in itertools.product(self._tile_spans(height), self._tile_spans(width)):
            parts.append(self._detect_in_tile(picture, rows, columns))
        found = Detections(np.vstack([part.boxes for part in parts]), np.hstack([part.scores for part in parts]))
        boxes, scores = suppress(found)
        boxes = boxes.clip(0, [width, height, width, height])
        is_in_frame = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        return Detections(boxes, scores).select(is_in_frame)

    def close(self) -> None:
        """Free the network now, rather than when the detector is collected."""
        self._network.close()

    def _tile_spans(self, side: int) -> list[slice]:
        if self._tiles == 1:
            return []
        length = math.ceil(side / (self._tiles - (self._tiles - 1) * _TILE_OVERLAP))
        return [slice(start, start + length) for start in np.linspace(0, side - length, self._tiles, dtype=int)]

    def _detect_in_tile(self, picture: Pixels, rows: slice, columns: slice) -> Detections:
        """Leaves out people cut by an inner edge: they are whole in the next tile, or large in the whole frame."""
        boxes, scores = self._detect(picture[rows, columns])
        boxes = boxes + np.tile([columns.start, rows.start], 2)
        edges = np.array([columns.start, rows.start, columns.stop, rows.stop])
        is_inner_edge = edges != (0, 0, picture.shape[1], picture.shape[0])
        margins = (boxes - edges) * (1, 1, -1, -1)
        is_cut = ((margins < 1) & is_inner_edge).any(axis=1)
        return Detections(boxes, scores).select(~is_cut)

    def _detect(self, picture: Pixels) -> Detections:
        """In the picture's own pixels, before suppression."""
        height, width = picture.shape[:2]
        canvas, (resized_height, resized_width) = self._resize(picture)
        if self._graph.channels == 1:
            canvas = cv2.cvtColor(canvas, cv2.COLOR_RGB2GRAY)
        elif self._family.preprocessing.bgr:
            canvas = cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR)
        values = np.atleast_3d(cv2.LUT(canvas, self._input_levels))
        boxes, scores = self._people(self._network.run(self._inputs(values, (height, width))))
        if SIZE_INPUT not in self._graph.input_types:
            boxes = boxes * np.tile([width / resized_width, height / resized_height], 2)
        return Detections(boxes, scores)

    def _resize(self, picture: Pixels) -> tuple[Pixels, Size]:
        """The picture at the input's size, and the size of the part that is not padding."""
        input_height, input_width = self._graph.size
        if not self._family.preprocessing.letterbox:
            return cv2.resize(picture, (input_width, input_height)), self._graph.size
        scale = min(input_height / picture.shape[0], input_width / picture.shape[1])
        height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
        canvas = np.full((input_height, input_width, 3), _PADDING_LEVEL, np.uint8)
        canvas[:height, :width] = cv2.resize(picture, (width, height))
        return canvas, (height, width)

    def _inputs(self, values: Pixels, frame_size: Size) -> Tensors:
        """The graph's inputs, from HxWxC values."""
        height, width = frame_size
        arrays = {self._graph.image_input: values.transpose(2, 0, 1)[None], SIZE_INPUT: np.array([[width, height]])}
        return {name: np.ascontiguousarray(arrays[name], dtype) for name, dtype in self._graph.input_types.items()}

    def _as_floats(self, outputs: Tensors) -> Outputs:
        return {name: outputs[name].astype(np.float32, copy=False) for name in self._graph.output_names}

    def _people(self, outputs: Tensors) -> Detections:
        boxes, scores, labels = self._family.decode(self._as_floats(outputs), self._graph)
        if labels is None:
            scores = scores[:, self.person_classes].max(axis=1)
        else:
            scores = np.where(np.isin(labels, self.person_classes), scores, 0)
        kept = (scores >= MIN_SCORE) & np.isfinite(scores) & np.isfinite(boxes).all(axis=1)
        return Detections(boxes[kept].astype(np.float64), scores[kept].astype(np.float64))

    def _agree(self, exact: Tensors, fast: Tensors) -> bool | None:
        """Whether a lower precision's outputs show the same people. None if there is nobody to judge by."""
        if not self.person_classes:  # the family is still being found, on a blank picture
            return None
        return same_people(self._people(exact), self._people(fast))
