"""Running a detector of one of the families, as its makers export it."""

import logging
from pathlib import Path

import cv2
import numpy as np
import onnx
from PIL import Image

from reid_fast.core.types import Color, Pixels, Size
from reid_fast.data.preprocess import for_display
from reid_fast.onboard.detection.boxes import MIN_SCORE, TOLERANCES, Detections, same_people
from reid_fast.onboard.detection.decoders import Outputs
from reid_fast.onboard.detection.families import FAMILIES, find_family, find_person_classes
from reid_fast.onboard.detection.graph import SIZE_INPUT, describe
from reid_fast.runtime.backends import BackendName
from reid_fast.runtime.engine import Session, Tensors
from reid_fast.runtime.onnx_network import OnnxNetwork

logger = logging.getLogger(__name__)

_PADDING_LEVEL = 114


class ExportedModel:
    """Takes pictures at one size. `model` is the graph in the file at `path`; the rest is as for `Detector`."""

    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        backend: BackendName,
        person_class: int | None,
        family: str | None,
        threads: int | None,
    ) -> None:
        self._graph = describe(path, model)
        self.person_classes: list[int] = []

        height, width = self._graph.size
        example = self._inputs(np.full((height, width, self._graph.channels), 0.5), self._graph.size)
        self._network = OnnxNetwork(model, example, backend, self._agree, threads, precision=self._graph.precision)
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
        logger.info(f"Detecting with {path.name}: {self.family}, {width} x {height}, people in class {classes}.")

    def prepare(self, pixels: Pixels, color: Color) -> Pixels:
        """A frame as `detect` takes it, whole or in parts."""
        return for_display(pixels, color)

    def close(self) -> None:
        self._network.close()

    def detect(self, picture: Pixels, session: Session | None = None) -> Detections:
        """In the picture's own pixels, before suppression. A `session` runs another form of the same network."""
        boxes, scores = self._people((session or self._network).run(self.inputs_for(picture)))
        if SIZE_INPUT not in self._graph.input_types:
            (height, width), (resized_height, resized_width) = picture.shape[:2], self._resized_size(picture)
            boxes = boxes * np.tile([width / resized_width, height / resized_height], 2)
        return Detections(boxes, scores)

    def inputs_for(self, picture: Pixels) -> Tensors:
        """What the network is given for a prepared picture."""
        canvas = self._resize(picture)
        if self._graph.channels == 1:
            canvas = cv2.cvtColor(canvas, cv2.COLOR_RGB2GRAY)
        elif self._family.preprocessing.bgr:
            canvas = cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR)
        return self._inputs(np.atleast_3d(cv2.LUT(canvas, self._input_levels)), picture.shape[:2])

    def _resized_size(self, picture: Pixels) -> Size:
        """The part of the input that is not padding."""
        if not self._family.preprocessing.letterbox:
            return self._graph.size
        scale = min(self._graph.size[0] / picture.shape[0], self._graph.size[1] / picture.shape[1])
        height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
        return height, width

    def _resize(self, picture: Pixels) -> Pixels:
        """The picture at the input's size."""
        height, width = self._resized_size(picture)
        shrinks = height < picture.shape[0] or width < picture.shape[1]
        if shrinks and self._family.preprocessing.antialias:
            resized = np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))
        else:
            resized = cv2.resize(picture, (width, height))
        if not self._family.preprocessing.letterbox:
            return resized
        canvas = np.full((*self._graph.size, 3), _PADDING_LEVEL, np.uint8)
        canvas[:height, :width] = resized
        return canvas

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
        return same_people(self._people(exact), self._people(fast), TOLERANCES[self._graph.precision])
