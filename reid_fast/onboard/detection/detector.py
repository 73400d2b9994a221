"""Finding people in a frame with an ONNX detector, whole or in tiles."""

import itertools
import logging
import math
import os
from pathlib import Path

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Pixels
from reid_fast.data.preprocess import as_pixels
from reid_fast.formats.thermal import ONNX_FILE, SHIPPED, is_detector_run
from reid_fast.onboard.detection.boxes import Detections, suppress
from reid_fast.onboard.detection.exported import ExportedModel
from reid_fast.onboard.detection.families import check_family_name
from reid_fast.onboard.detection.thermal import ThermalModel, is_thermal
from reid_fast.runtime.backends import BackendName
from reid_fast.runtime.onnx_network import read_onnx

logger = logging.getLogger(__name__)

MAX_TILES = 16
_TILE_OVERLAP = 0.2  # as a share of a tile's side


class Detector:
    """Finds people with the built-in thermal detector, or with an ONNX detector as its makers export it.

    Args:
        path: The ONNX file, or a run of `train --recipe detector`. By default, the built-in thermal detector.
        backend: "tensorrt" or "cpu"; "auto" takes the best one present.
        tiles: Above 1, it looks at `tiles` x `tiles` overlapping parts of a frame as well as at the whole. That finds
            smaller people, and takes one more run of the network for each tile.
        person_class: The number of the class for people. Needed if the file names no such class, and has neither a
            single class nor COCO's.
        family: The kind of detector, such as "yolox". Needed if the file's metadata and names leave it open; the error
            then lists the families that fit.
        threads: The most CPU threads to compute with. By default, every core that the process may use.

    Attributes:
        family: The family that was given or found, or "thermal".
        person_classes: The numbers of the classes that count as people.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        backend: BackendName = "auto",
        tiles: int = 1,
        person_class: int | None = None,
        family: str | None = None,
        threads: int | None = None,
    ) -> None:
        if not 1 <= tiles <= MAX_TILES:
            raise ReidError(f"A frame cannot be cut into {tiles} x {tiles} tiles. Give a number from 1 to {MAX_TILES}.")
        check_family_name(family)
        file = SHIPPED / ONNX_FILE if path is None else Path(path)
        file = file / ONNX_FILE if is_detector_run(file) else file
        graph = read_onnx(file)
        self._model: ThermalModel | ExportedModel
        if is_thermal(graph):
            if family or person_class:
                raise ReidError("The thermal detector finds only people. Leave out the family and the person class.")
            self._model = ThermalModel(graph, backend, threads)
            logger.info(f"Detecting with {'the built-in thermal detector' if path is None else file}.")
        else:
            self._model = ExportedModel(file, graph, backend, person_class, family, threads)
        self._tiles = tiles
        self.family, self.person_classes = self._model.family, self._model.person_classes

    def __call__(self, frame: Pixels, color: Color = "rgb") -> Detections:
        """The people with a score of 0.1 or more, best first: (N, 4) boxes as x1, y1, x2 and y2, and (N,) scores.

        Args:
            frame: An HxWx3 or HxW array, of 8 or 16 bits.
            color: "bgr" for OpenCV's channel order, or "black-hot" for a thermal picture in which hot is dark.
        """
        picture = self._model.prepare(*as_pixels(frame, color))
        height, width = picture.shape[:2]
        parts = [self._model.detect(picture)]
        for rows, columns in itertools.product(self._tile_spans(height), self._tile_spans(width)):
            parts.append(self._detect_in_tile(picture, rows, columns))
        boxes, scores = suppress(Detections.joined(parts))
        boxes = boxes.clip(0, [width, height, width, height])
        is_in_frame = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        return Detections(boxes, scores).select(is_in_frame)

    def close(self) -> None:
        """Free the network now, rather than when the detector is collected."""
        self._model.close()

    def _tile_spans(self, side: int) -> list[slice]:
        if self._tiles == 1:
            return []
        length = math.ceil(side / (self._tiles - (self._tiles - 1) * _TILE_OVERLAP))
        return [slice(start, start + length) for start in np.linspace(0, side - length, self._tiles, dtype=int)]

    def _detect_in_tile(self, picture: Pixels, rows: slice, columns: slice) -> Detections:
        """Leaves out people cut by an inner edge: they are whole in the next tile, or large in the whole frame."""
        boxes, scores = self._model.detect(picture[rows, columns])
        boxes = boxes + np.tile([columns.start, rows.start], 2)
        edges = np.array([columns.start, rows.start, columns.stop, rows.stop])
        is_inner_edge = edges != (0, 0, picture.shape[1], picture.shape[0])
        margins = (boxes - edges) * (1, 1, -1, -1)
        is_cut = ((margins < 1) & is_inner_edge).any(axis=1)
        return Detections(boxes, scores).select(~is_cut)
