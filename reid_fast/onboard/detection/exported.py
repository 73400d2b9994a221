"""Running a detector of one of the families, as its makers export it."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from PIL import Image

from reid_fast.core.types import Color, Pixels, Size
from reid_fast.data.preprocess import for_display
from reid_fast.onboard.detection.boxes import MIN_SCORE, TOLERANCES, Detections, same_people
from reid_fast.onboard.detection.decoders import Outputs, WrongLayoutError
from reid_fast.onboard.detection.families import FAMILIES, find_family, find_person_classes
from reid_fast.onboard.detection.graph import SIZE_INPUT, describe
from reid_fast.runtime.backends import BackendName
from reid_fast.runtime.engine import Session, Tensors
from reid_fast.runtime.onnx_network import UNPADDED_SIZE, OnnxNetwork
from reid_fast.runtime.uploads import DeviceInput, upload_of

logger = logging.getLogger(__name__)

_PADDING_LEVEL = 114
_SIDE_MULTIPLE = 32  # a YOLO's largest stride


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
        height, width = self._graph.size
        example = self._inputs(np.full((self._graph.channels, height, width), 0.5), self._graph.size)
        self._network = OnnxNetwork(model, example, backend, self._agree, threads, precision=self._graph.precision)
        try:
            outputs = self._as_floats(self._network.example_outputs)
            self.family = find_family(self._graph, outputs, family)
            self._family = FAMILIES[self.family]
            candidates = self._family.decode(outputs, self._graph)
            self.person_classes = find_person_classes(self._graph, candidates, person_class)
        except BaseException:
            self.close()
            raise

        if simplify := self._family.simplify:
            class_count = max(self.person_classes) + 1  # later classes are not read, and a simplified graph lacks them
            self._graph = replace(self._graph, class_count=class_count)
            self._network.simplify = lambda graph: simplify(graph, class_count)
        preprocessing = self._family.preprocessing
        levels = (np.arange(256)[:, None] - np.array(preprocessing.mean)) / preprocessing.deviation
        self._input_levels = np.ascontiguousarray(levels.T[: self._graph.channels], np.float32)  # channels x 256
        classes = " and ".join(map(str, self.person_classes))
        logger.info(f"Detecting with {path.name}: {self.family}, {width} x {height}, people in class {classes}.")

    def prepare(self, pixels: Pixels, color: Color) -> Pixels:
        """A frame as `detect` takes it, whole or in parts."""
        if pixels.ndim == 2 and color != "black-hot" and upload_of(pixels):  # a view stays on the GPU
            return np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
        return for_display(pixels, color)

    def close(self) -> None:
        self._network.close()

    def detect(self, picture: Pixels, session: Session | None = None) -> Detections:
        """In the picture's own pixels, before suppression. A `session` runs another form of the same network."""
        inputs = self._inputs_on_gpu(picture) if upload_of(picture) else self.inputs_for(picture)
        outputs = session.run(inputs) if session else self._network.run(inputs, self._unpadded_size(picture))
        boxes, scores = self._people(outputs)
        if SIZE_INPUT not in self._graph.input_types:
            (height, width), (resized_height, resized_width) = picture.shape[:2], self._resized_size(picture)
            boxes = boxes * np.tile([width / resized_width, height / resized_height], 2)
        return Detections(boxes, scores)

    def inputs_for(self, picture: Pixels) -> Tensors:
        """What the network is given for a prepared picture."""
        resized = self._resize(picture)
        if self._graph.channels == 1:
            planes = [cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)]
        else:
            planes = list(cv2.split(resized))[:: -1 if self._family.preprocessing.bgr else 1]
        height, width = resized.shape[:2]
        values = np.empty((len(planes), *self._graph.size), np.float32)
        for channel, plane, levels in zip(values, planes, self._input_levels, strict=True):
            channel[:height, :width] = cv2.LUT(plane, levels)
            channel[height:] = channel[:height, width:] = levels[_PADDING_LEVEL]
        return self._inputs(values, picture.shape[:2])

    def _inputs_on_gpu(self, picture: Pixels) -> dict[str, Any]:
        """`inputs_for`, with the image left for the GPU to make from an uploaded picture."""
        name, preprocessing = self._graph.image_input, self._family.preprocessing
        image = DeviceInput(
            picture,
            on_host=lambda: self.inputs_for(picture)[name],
            size=self._graph.size,
            resized=self._resized_size(picture),
            padding=_PADDING_LEVEL,
            levels=self._input_levels.astype(self._graph.input_types[name]),
            resampling="antialiased" if preprocessing.antialias else "bilinear",
            bgr=preprocessing.bgr,
        )
        return {name: image, **self._size_input(picture.shape[:2])}

    def _resized_size(self, picture: Pixels) -> Size:
        """The part of the input that is not padding."""
        if not self._family.preprocessing.letterbox:
            return self._graph.size
        scale = min(self._graph.size[0] / picture.shape[0], self._graph.size[1] / picture.shape[1])
        height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
        return height, width

    def _unpadded_size(self, picture: Pixels) -> Size | None:
        """The least input that holds the resized picture, or None if that is the whole input."""
        height, width = (
            min(math.ceil(side / _SIDE_MULTIPLE) * _SIDE_MULTIPLE, whole)
            for side, whole in zip(self._resized_size(picture), self._graph.size, strict=True)
        )
        return None if (height, width) == self._graph.size else (height, width)

    def _resize(self, picture: Pixels) -> Pixels:
        height, width = self._resized_size(picture)
        shrinks = height < picture.shape[0] or width < picture.shape[1]
        if shrinks and self._family.preprocessing.antialias:
            return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))
        return cv2.resize(picture, (width, height))

    def _inputs(self, values: Pixels, frame_size: Size) -> Tensors:
        """The graph's inputs, from CxHxW values."""
        name = self._graph.image_input
        return {name: np.ascontiguousarray(values[None], self._graph.input_types[name]), **self._size_input(frame_size)}

    def _size_input(self, frame_size: Size) -> Tensors:
        """Empty unless the graph takes the frame's width and height."""
        types = self._graph.input_types
        return {SIZE_INPUT: np.array([frame_size[::-1]], types[SIZE_INPUT])} if SIZE_INPUT in types else {}

    def _as_floats(self, outputs: Tensors) -> Outputs:
        return {name: outputs[name].astype(np.float32, copy=False) for name in self._graph.output_names}

    def _people(self, outputs: Tensors) -> Detections:
        graph = self._graph
        if UNPADDED_SIZE in outputs:
            graph = replace(graph, size=tuple(outputs[UNPADDED_SIZE].tolist()))
        boxes, scores, labels = self._family.decode(self._as_floats(outputs), graph)
        if labels is None:
            scores = scores[:, self.person_classes].max(axis=1)
        else:
            scores = np.where(np.isin(labels, self.person_classes), scores, 0)
        kept = (scores >= MIN_SCORE) & np.isfinite(scores) & np.isfinite(boxes).all(axis=1)
        return Detections(boxes[kept].astype(np.float64), scores[kept].astype(np.float64))

    def _agree(self, exact: Tensors, fast: Tensors) -> bool | None:
        """Whether another session's outputs show the same people. None if there is nobody to judge by."""
        try:
            return same_people(self._people(exact), self._people(fast), TOLERANCES[self._graph.precision])
        except WrongLayoutError:  # without the padding, the outputs no longer fit their grid
            return False
