"""Finding people in a frame with an ONNX detector, whole or in tiles."""

import dataclasses
import itertools
import json
from pathlib import Path

import cv2
import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Pixels
from reid_fast.data.preprocess import for_display
from reid_fast.formats.detector import METADATA_KEY
from reid_fast.onboard.detection.heads import IMAGENET, recognise
from reid_fast.onboard.detection.mot import Detections
from reid_fast.runtime.backends import Backend
from reid_fast.runtime.foreign import open_foreign

MIN_SCORE, MAX_DETECTIONS = 0.1, 1000
_SAME_BOX = 0.6  # of intersection over union
_TILE_OVERLAP = 0.2
_PADDING = 114


class Detector:
    """With `tiles=N` it looks at N x N overlapping tiles as well as the whole frame, to find small people."""

    def __init__(self, path: Path, backend: Backend = "auto", tiles: int = 1, person_class: int | None = None) -> None:
        self._network, self._tiles = open_foreign(path, backend), tiles
        outputs = self._run(np.full((*self._network.size, 3), 0.5, np.float32))
        noted = json.loads(self._network.metadata.get(METADATA_KEY, "{}"))
        chosen = {} if person_class is None else {"person": person_class}
        self._head = dataclasses.replace(recognise(outputs), **noted | chosen)
        try:
            self._head.read(self._head, outputs, self._network.size)
        except IndexError as error:
            raise ReidError(f"{path} has no class {self._head.person}. Give another --person-class.") from error
        mean, deviation = np.array(IMAGENET if self._head.normalise else [[0] * 3, [1] * 3])
        self._levels = ((np.arange(256)[:, None, None] / 255 - mean) / deviation).astype(np.float32)

    def __call__(self, frame: Pixels, color: Color = "rgb") -> Detections:
        picture = for_display(frame, color)
        found = [self._detect(picture)]
        height, width = picture.shape[:2]
        for (top, bottom), (left, right) in itertools.product(self._spans(height), self._spans(width)):
            boxes, scores = self._detect(picture[top:bottom, left:right])
            boxes, edges = boxes + np.tile((left, top), 2), np.array([left, top, right, bottom])
            # A person cut by an inner edge is whole in the next tile, or large enough to show in the whole frame.
            cut = ((boxes - edges) * (1, 1, -1, -1) < 1) & (edges != (0, 0, width, height))
            found.append(Detections(boxes[~cut.any(axis=1)], scores[~cut.any(axis=1)]))
        boxes, scores = (np.concatenate(parts) for parts in zip(*found, strict=True))
        rects = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        kept = np.array(cv2.dnn.NMSBoxes(rects, scores.astype(np.float32), 0, _SAME_BOX), np.intp)[:MAX_DETECTIONS]  # type: ignore[arg-type]
        return Detections(boxes[kept], scores[kept])

    def _spans(self, side: int) -> list[tuple[int, int]]:
        length = int(np.ceil(side / (self._tiles - (self._tiles - 1) * _TILE_OVERLAP)))
        starts = np.linspace(0, side - length, self._tiles).astype(int).tolist() if self._tiles > 1 else []
        return [(start, start + length) for start in starts]

    def _detect(self, picture: Pixels) -> Detections:
        size, given = np.array(self._network.size), np.array(picture.shape[:2])
        height, width = (
            np.maximum(np.rint(given * (size / given).min()), 1).astype(int) if self._head.letterbox else size
        )
        canvas = np.full((*size, 3), _PADDING, np.uint8)
        canvas[:height, :width] = cv2.resize(picture, (int(width), int(height)))
        boxes, scores = self._head.read(self._head, self._run(cv2.LUT(canvas, self._levels)), self._network.size)
        kept = (scores >= MIN_SCORE) & np.isfinite(boxes).all(axis=1)
        boxes = np.clip(boxes[kept] / np.tile((width, height), 2), 0, 1) * np.tile(given[::-1], 2)
        return Detections(boxes, scores[kept].astype(np.float64))

    def _run(self, picture: Pixels) -> list[Pixels]:
        return [
            (output[0] if output.ndim == 3 else output.ravel()).astype(np.float32, copy=False)
            for output in self._network.run(picture.transpose(2, 0, 1)[None])
        ]
