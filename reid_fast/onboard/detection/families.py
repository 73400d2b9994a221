"""The families of detectors, and how a file's family and its class for people are found.

To add a family, add an entry to FAMILIES. If its outputs have a new layout, write a function for it in decoders.py.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from reid_fast.core.errors import ReidError
from reid_fast.formats.detector import PERSON_NAMES
from reid_fast.onboard.detection import decoders
from reid_fast.onboard.detection.decoders import Candidates, Decode, Outputs, WrongLayoutError, grid_strides
from reid_fast.onboard.detection.graph import SIZE_INPUT, DetectorGraph
from reid_fast.onboard.detection.rewrites import simplify_yolox

Shape = tuple[int, ...]

# Without names, the number of classes tells: a single class, COCO's 80, or COCO's own ids, which start at 1.
_PERSON_BY_CLASS_COUNT = {1: 0, 80: 0, 91: 1}
_BYTETRACK_SIZES = ((608, 1088), (800, 1440), (896, 1600))


@dataclass(frozen=True)
class Preprocessing:
    """How a frame becomes a detector's input.

    Args:
        letterbox: The frame keeps its proportions, and is padded with grey below or to its right. Otherwise it is
            stretched over the whole input.
        antialias: A frame is smoothed as it shrinks, as Pillow and torchvision do and OpenCV does not.
        bgr: The channels are in OpenCV's order.
        mean: Subtracted from each channel's levels, which run from 0 to 255.
        deviation: What the levels are then divided by.
    """

    letterbox: bool
    antialias: bool = False
    bgr: bool = False
    mean: tuple[float, ...] = (0, 0, 0)
    deviation: tuple[float, ...] = (255, 255, 255)


_IMAGENET_MEAN, _IMAGENET_DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_LETTERBOXED = Preprocessing(letterbox=True)
_STRETCHED = Preprocessing(letterbox=False)
_NORMALISED = Preprocessing(letterbox=False, mean=_IMAGENET_MEAN, deviation=_IMAGENET_DEVIATION)
_SMOOTHED, _SMOOTHED_NORMALISED = replace(_STRETCHED, antialias=True), replace(_NORMALISED, antialias=True)


@dataclass(frozen=True)
class Family:
    """Detectors that take the same input and give the same outputs.

    Args:
        recognises: Whether the metadata and the names are those that this family's exporter writes. It is given the
            shape of the first output too, and is asked only about files that `decode` can read.
        preprocessing: As in its makers' own predictor.
        decode: Reads its outputs.
        simplify: Takes needless work out of its graph, in place. It is given how many of the first classes matter.
    """

    recognises: Callable[[DetectorGraph, Shape], bool]
    preprocessing: Preprocessing
    decode: Decode
    simplify: Callable[[onnx.ModelProto, int], None] | None = None


def _ultralytics_heads(graph: DetectorGraph) -> set[str]:
    """The kinds of head that Ultralytics' metadata allows. The older the exporter, the fewer entries it wrote."""
    metadata = graph.metadata
    if "task" not in metadata:
        return set()
    if metadata.get("head") == "RTDETRDecoder":
        return {"rtdetr"}
    if metadata.get("end2end") == "True" or re.search(r"'nms': True", metadata.get("args", "")):
        return {"end2end"}
    return {"anchors", "end2end"} if "head" in metadata else {"anchors", "end2end", "rtdetr"}


def _is_ultralytics(graph: DetectorGraph, shape: Shape) -> bool:
    has_a_column_per_cell = grid_strides(shape[2], graph.size) is not None
    return "anchors" in _ultralytics_heads(graph) or (graph.output_names[0] == "output0" and has_a_column_per_cell)


def _is_yolov5(graph: DetectorGraph, shape: Shape) -> bool:
    has_its_metadata = "stride" in graph.metadata and "task" not in graph.metadata
    has_three_anchors_per_cell = grid_strides(shape[1] / 3, graph.size) is not None
    return has_its_metadata or (graph.output_names[0] == "output0" and has_three_anchors_per_cell)


def _is_yolov7(graph: DetectorGraph, shape: Shape) -> bool:
    """YOLOX's output has the same name, but one anchor in each cell."""
    has_three_anchors_per_cell = grid_strides(shape[1] / 3, graph.size) is not None
    return graph.output_names[0] == "output" and has_three_anchors_per_cell and "stride" not in graph.metadata


def _may_be_bytetrack(graph: DetectorGraph, shape: Shape) -> bool:
    """Its files differ from YOLOX's only in the input that they expect, so with its sizes and one class we ask."""
    return graph.output_names == ("output",) and graph.size in _BYTETRACK_SIZES and shape[2] == 6


def _outputs_are(*names: str) -> Callable[[DetectorGraph, Shape], bool]:
    return lambda graph, shape: graph.output_names[: len(names)] == names


def _from_transformers(softmax: bool, normalise: bool, coco_logits: int) -> Callable[[DetectorGraph, Shape], bool]:
    """`reid-fast detector` stores its settings. In other exports, only the width of COCO's logits tells them."""

    def recognises(graph: DetectorGraph, shape: Shape) -> bool:
        if graph.settings:
            return (graph.settings.softmax, graph.settings.normalise) == (softmax, normalise)
        return graph.output_names == ("logits", "pred_boxes") and shape[2] == coco_logits

    return recognises


FAMILIES = {
    "ultralytics": Family(_is_ultralytics, _LETTERBOXED, decoders.anchors_in_columns),
    "ultralytics-end2end": Family(
        lambda graph, shape: "end2end" in _ultralytics_heads(graph), _LETTERBOXED, decoders.final_rows
    ),
    "ultralytics-rtdetr": Family(
        lambda graph, shape: "rtdetr" in _ultralytics_heads(graph), _STRETCHED, decoders.query_rows
    ),
    "yolov5": Family(_is_yolov5, _LETTERBOXED, decoders.anchors_in_rows),
    "yolov6": Family(_outputs_are("outputs"), _LETTERBOXED, decoders.anchors_in_rows),
    "yolov6-end2end": Family(
        _outputs_are("num_dets"), _LETTERBOXED, decoders.named_lists("det_boxes", "det_scores", "det_classes")
    ),
    "yolov7": Family(_is_yolov7, _LETTERBOXED, decoders.anchors_in_rows),
    "yolov7-end2end": Family(_outputs_are("output"), _LETTERBOXED, decoders.final_rows_of_batch),
    "yolox": Family(
        lambda graph, shape: graph.output_names == ("output",),
        Preprocessing(letterbox=True, bgr=True, deviation=(1, 1, 1)),
        decoders.yolox_rows,
        simplify_yolox,
    ),
    "yolox-legacy": Family(
        _may_be_bytetrack,
        Preprocessing(letterbox=True, mean=_IMAGENET_MEAN, deviation=_IMAGENET_DEVIATION),
        decoders.yolox_rows,
        simplify_yolox,
    ),
    "rtdetr": Family(
        lambda graph, shape: SIZE_INPUT in graph.input_types,
        _STRETCHED,
        decoders.named_lists("boxes", "scores", "labels"),
    ),
    "rfdetr": Family(_outputs_are("dets", "labels"), _NORMALISED, decoders.sigmoid_queries),
    "detr": Family(
        _from_transformers(softmax=True, normalise=True, coco_logits=92), _SMOOTHED_NORMALISED, decoders.softmax_queries
    ),
    "deformable-detr": Family(
        _from_transformers(softmax=False, normalise=True, coco_logits=91),
        _SMOOTHED_NORMALISED,
        decoders.sigmoid_queries,
    ),
    "rtdetr-logits": Family(
        _from_transformers(softmax=False, normalise=False, coco_logits=80), _SMOOTHED, decoders.sigmoid_queries
    ),
}


def check_family_name(name: str | None) -> None:
    if name is not None and name not in FAMILIES:
        raise ReidError(f"There is no detector family {name!r}. Choose from: {', '.join(FAMILIES)}.")


def find_family(graph: DetectorGraph, outputs: Outputs, chosen: str | None) -> str:
    """The name of a file's family. The outputs can rule a family out, but only metadata and names can select one.

    Args:
        graph: The file's description.
        outputs: For any picture.
        chosen: The family that the user gave, if any.
    """
    fitting = [name for name, family in FAMILIES.items() if _fits(family, graph, outputs)]
    shapes = {name: output.shape for name, output in outputs.items()}
    if not fitting:
        raise ReidError(
            f"The outputs of {graph.path}, {shapes}, fit no known detector. Export it with its makers' own script "
            "(YOLOv7's needs --grid), or get one with: reid-fast detector"
        )
    if chosen is not None and chosen in fitting:
        return chosen
    if chosen is not None:
        raise ReidError(
            f"The outputs of {graph.path}, {shapes}, are not those of {chosen}. "
            f"Give --detector-family one that fits: {', '.join(fitting)}."
        )
    first_shape = shapes[graph.output_names[0]]
    recognised = [name for name in fitting if FAMILIES[name].recognises(graph, first_shape)]
    if len(recognised) != 1:
        raise ReidError(
            f"{graph.path} does not say what kind of detector it is, and a wrong guess finds nobody. Name it with "
            f"--detector-family (family= in Python). These fit its outputs: {', '.join(recognised or fitting)}."
        )
    return recognised[0]


def _fits(family: Family, graph: DetectorGraph, outputs: Outputs) -> bool:
    """Whether the outputs have the family's layout, and read that way give scores, classes and boxes in pixels."""
    try:
        boxes, scores, labels = family.decode(outputs, graph)
    except WrongLayoutError:
        return False
    if ((scores < -0.01) | (scores > 1.01)).any() or (labels is not None and (labels % 1 > 0).any()):
        return False
    boxes = boxes[boxes.any(axis=1) & np.isfinite(boxes).all(axis=1)]  # rows of zeros are padding
    if not len(boxes):
        return True
    reach = np.abs(boxes).max(axis=1) / max(graph.size)  # from the origin, as a share of the input
    are_in_pixels = reach.max() > 1 / 16 and np.median(reach) < 4
    are_corners = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).any()
    return bool(are_in_pixels and are_corners)


def find_person_classes(graph: DetectorGraph, candidates: Candidates, chosen: int | None) -> list[int]:
    """The classes that are people. There may be several, such as VisDrone's "pedestrian" and "people".

    Args:
        graph: The file's description.
        candidates: Its decoded outputs for any picture.
        chosen: The class that the user gave, if any.
    """
    count = candidates.scores.shape[1] if candidates.labels is None else graph.class_count
    if chosen is not None:
        classes = [chosen]
    elif graph.settings:
        classes = [graph.settings.person]
    elif graph.class_names:
        classes = [number for number, name in graph.class_names.items() if name.strip().lower() in PERSON_NAMES]
    elif count is None:
        classes = [0]
    else:
        classes = [_PERSON_BY_CLASS_COUNT[count]] if count in _PERSON_BY_CLASS_COUNT else []

    remedy = "Give the number of its class for people with --person-class (person_class= in Python)."
    if not classes and graph.class_names:
        listed = ", ".join(f"{number} {name}" for number, name in list(graph.class_names.items())[:20])
        raise ReidError(f"{graph.path} has no class named person, but: {listed}. {remedy}")
    if not classes:
        raise ReidError(f"{graph.path} has {count} classes, and does not name them. {remedy}")
    if min(classes) < 0 or (count is not None and max(classes) >= count):
        raise ReidError(f"{graph.path} has no class {max(classes)}. {remedy}")
    return classes
