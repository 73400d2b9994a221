"""Frames with boxes around people, from COCO JSON or YOLO text labels as annotation tools export them."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes, Color, Pixels
from reid_fast.data.folders import Locator, entries, fold_name, images_under
from reid_fast.data.preprocess import decode
from reid_fast.data.text import read_text
from reid_fast.data.thermal import to_grey
from reid_fast.formats.detector import PERSON_NAMES

logger = logging.getLogger(__name__)

MAX_JSON_BYTES = 2**30
_IGNORED_NAMES = {"dontcare", "dont care", "don't care", "ignore", "ignored", "ignored regions", "crowd"}
_SPLIT_WORDS = {"train": "train", "val": "validation", "valid": "validation", "validation": "validation"}
_SPLIT_WORDS |= {"training": "train", "test": "test", "testing": "test"}
_VALIDATION_SHARE = 0.1
_MAX_SHARE = 1.5  # tools let a box stick out of its frame, but a larger coordinate is in pixels


class LabelledFrame(NamedTuple):
    """A picture and its boxes, whose corners are shares of its sides.

    Args:
        path: The picture's file.
        people: A box for each person.
        ignored: Regions that count neither as people nor as background.
        aspect: Its width over its height, if the labels state them.
    """

    path: Path
    people: Boxes
    ignored: Boxes
    aspect: float | None = None

    def load(self, color: Color = "rgb") -> tuple[Pixels, Boxes, Boxes]:
        """The picture as the detector takes it, and both kinds of box in its pixels."""
        pixels = decode(self.path)
        try:
            grey = to_grey(pixels, color)
        except ReidError as error:
            raise ReidError(f"{self.path}: {error}") from error
        if self.aspect and not math.isclose(self.aspect, grey.shape[1] / grey.shape[0], rel_tol=0.02):
            raise ReidError(f"{self.path} has other proportions than its labels state. Export both again, together.")
        sides = np.tile(grey.shape[::-1], 2)
        return grey, self.people * sides, self.ignored * sides


class LabelledFrames(NamedTuple):
    """A data set's splits."""

    train: list[LabelledFrame]
    validation: list[LabelledFrame]
    test: list[LabelledFrame]


class _Labels(NamedTuple):
    """A frame's boxes of every class, as shares of its sides."""

    path: Path
    split: str
    classes: list[tuple[str, str, bool]]  # each box's class number and name, and whether it holds a crowd
    boxes: list[list[float]]
    aspect: float | None = None


def read_labelled_frames(root: Path, person_classes: Collection[str] = ()) -> LabelledFrames:
    """Read a folder. Without a validation split, the last tenth of its training frames becomes one.

    Args:
        root: Holds the pictures and their labels, at any depth.
        person_classes: The names or numbers of the classes that are people. By default, the usual names.
    """
    if not root.is_dir():
        raise ReidError(f"There is no folder {root}. Give a folder of frames with COCO JSON or YOLO text labels.")
    images = images_under(root)
    labelled = list(_read_coco(root, images)) or _read_yolo(root, images)
    wanted = {fold_name(name) for name in person_classes} or PERSON_NAMES
    splits: dict[str, list[LabelledFrame]] = {name: [] for name in LabelledFrames._fields}
    for path, split, classes, rows, aspect in labelled:
        boxes = np.array(rows, np.float64).reshape(-1, 4).clip(0, 1)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        is_wanted = np.array([bool(wanted & {number, name}) for number, name, _ in classes], bool)
        is_crowd = np.array([crowd for *_, crowd in classes], bool)
        is_ignored = np.array([name in _IGNORED_NAMES for _, name, _ in classes], bool) | (is_wanted & is_crowd)
        is_person = is_wanted & ~is_ignored
        splits[split].append(LabelledFrame(path, boxes[is_person & has_area], boxes[is_ignored & has_area], aspect))

    train, validation, test = splits.values()
    if not validation:  # neighbouring frames are alike, so they are kept together
        count = int(len(train) * _VALIDATION_SHARE)
        train, validation = train[: len(train) - count], train[len(train) - count :]
    if not any(len(frame.people) for frame in train):
        found = sorted({f"{number} {name}".strip() for labels in labelled for number, name, _ in labels.classes})
        raise ReidError(
            f"No training frame in {root} has a person. Its classes are: {', '.join(found[:20]) or 'none'}. "
            "Name those that are people, as in --set people=hiker,swimmer, or add a training split."
        )
    return LabelledFrames(train, validation, test)


def _split_of(*names: str) -> str:
    """The split that the last of these folder or file names ends in, as train2017 and instances_val.json do."""
    words = [word for name in names for word in re.findall("[a-z]+", name.lower().removesuffix(".json"))[-1:]]
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), "train")


def _files_near_top(folder: Path, depth: int = 3) -> Iterator[Path]:
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif depth:
            yield from _files_near_top(path, depth - 1)


def _read_coco(root: Path, images: list[Path]) -> Iterator[_Labels]:
    by_name = defaultdict(list)
    for image in images:
        by_name[fold_name(image.name)].append(image)
    seen = set()
    for file in _files_near_top(root):
        if file.suffix.lower() != ".json" or not (coco := _open_coco(file)):
            continue
        try:
            for labels in _coco_frames(coco, file, root, by_name):
                if labels.path not in seen:  # as in COCO's own files of instances and of keypoints
                    seen.add(labels.path)
                    yield labels
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise ReidError(f"{file} has an entry that is not COCO's ({error!r}). Export it again.") from error


def _open_coco(file: Path) -> dict[str, Any] | None:
    """None for JSON of another kind."""
    if file.stat().st_size > MAX_JSON_BYTES:
        raise ReidError(f"{file} has more than {MAX_JSON_BYTES:,} bytes. Split it into several files.")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ReidError(f"{file} is not valid JSON ({error}). Export it again, or remove it.") from error
    return content if isinstance(content, dict) and {"images", "categories"} <= content.keys() else None


def _coco_frames(coco: dict[str, Any], file: Path, root: Path, by_name: dict[str, list[Path]]) -> Iterator[_Labels]:
    """HIT-UAV writes `annotation` and `filename` for COCO's `annotations` and `file_name`."""
    names = {str(category["id"]): fold_name(category["name"]) for category in coco["categories"]}
    annotations = defaultdict(list)
    for annotation in coco["annotation" if "annotation" in coco else "annotations"]:
        annotations[str(annotation["image_id"])].append(annotation)
    split = _split_of(*file.relative_to(root).parts)
    for image in coco["images"]:
        path = _find_image(image.get("filename") or image["file_name"], file, root, by_name)
        size = (image["height"], image["width"]) if image.get("width") else decode(path).shape[:2]
        height, width = map(float, size)
        labels = _Labels(path, split, [], [], width / height)
        for annotation in annotations[str(image["id"])]:
            number = str(annotation["category_id"])
            x, y, box_width, box_height = map(float, annotation["bbox"])
            labels.classes.append((number, names[number], annotation.get("iscrowd") in (1, "1")))
            labels.boxes.append([x / width, y / height, (x + box_width) / width, (y + box_height) / height])
        yield labels


def _find_image(name: str, file: Path, root: Path, by_name: dict[str, list[Path]]) -> Path:
    """Tools write a path from the JSON file, from the pictures' folder, or on the machine that ran them."""
    parts = [fold_name(part) for part in re.split(r"[\\/]", name)]
    split = _split_of(*file.relative_to(root).parts)

    def fit(path: Path) -> tuple[int, int, bool]:
        endings = zip(reversed(parts), map(fold_name, reversed(path.parts)), strict=False)
        shared_folders = sum(folder in path.parents for folder in file.parents)
        has_its_split = _split_of(*path.parent.relative_to(root).parts) == split
        return sum(named == found for named, found in endings), shared_folders, has_its_split

    found = sorted(by_name.get(parts[-1], []), key=fit, reverse=True)
    if not found:
        raise ReidError(f"{root} has no {name}, which {file.name} names. Export the labels with their pictures.")
    if len(found) > 1 and fit(found[0]) == fit(found[1]):
        raise ReidError(f"{name} in {file} may be {found[0]} or {found[1]}. Put each JSON file beside its pictures.")
    return found[0]


def _read_yolo(root: Path, images: list[Path]) -> list[_Labels]:
    """A picture without a file of labels shows nobody, as in Ultralytics and Darknet."""
    locator = Locator(root)
    files = [_label_file(image.relative_to(root), locator) for image in images]
    if not any(files):
        raise ReidError(
            f"{root} has no labelled frames. Give a folder of pictures with a COCO JSON file, or with YOLO text "
            "files beside them or in labels/ next to images/."
        )
    if missing := files.count(None):
        logger.warning(f"{missing:,} of {len(files):,} pictures have no file of labels, and count as showing nobody.")
    names, has_keypoints = _yolo_classes(root)
    listed = {  # splits may also be lists of pictures, such as val.txt
        fold_name(re.split(r"[\\/]", line)[-1]): _split_of(file.stem)
        for file in entries(root)
        if file.suffix.lower() == ".txt" and file.stem.lower() in _SPLIT_WORDS
        for line in read_text(file).splitlines()
    }
    frames = []
    for image, file in zip(images, files, strict=True):
        folders = image.parent.relative_to(root).parts
        labels = _Labels(image, _split_of(listed.get(fold_name(image.name), ""), *folders), [], [])
        for number, box in _yolo_rows(file, has_keypoints) if file else ():
            labels.classes.append((number, names.get(number, ""), False))
            labels.boxes.append(box)
        frames.append(labels)
    has_one_unnamed_class = {kind for labels in frames for kind in labels.classes} == {("0", "", False)}
    if has_one_unnamed_class:
        return [labels._replace(classes=[("0", "person", False)] * len(labels.boxes)) for labels in frames]
    return frames


def _label_file(image: Path, locator: Locator) -> Path | None:
    beside = image.with_suffix(".txt").as_posix()
    in_labels = re.sub(r"(?i)^(.*/|)images/", r"\1labels/", beside)
    return locator.find(in_labels) or locator.find(beside)


def _yolo_classes(root: Path) -> tuple[dict[str, str], bool]:
    """The classes' names by number, if a file gives them, and whether the rows end in keypoints."""
    import yaml

    for file in _files_near_top(root):
        if file.suffix.lower() in (".yaml", ".yml"):
            try:
                settings = yaml.safe_load(read_text(file))
            except yaml.YAMLError as error:
                raise ReidError(f"{file} is not valid YAML ({error}). Correct it.") from error
            if isinstance(settings, dict) and isinstance(names := settings.get("names"), list | dict):
                pairs = enumerate(names) if isinstance(names, list) else names.items()
                return {str(number): fold_name(str(name)) for number, name in pairs}, "kpt_shape" in settings
    for file in _files_near_top(root):
        if file.name.lower() in ("classes.txt", "labels.txt") or file.suffix.lower() in (".names", ".labels"):
            lines = read_text(file).strip().splitlines()
            return {str(number): fold_name(name) for number, name in enumerate(lines)}, False
    return {}, False


def _yolo_rows(file: Path, has_keypoints: bool) -> Iterator[tuple[str, list[float]]]:
    """A row is a class, and then a centre and a size with an optional score, or else a polygon's points."""
    for place, line in enumerate(read_text(file).splitlines(), 1):
        cells = line.partition("#")[0].replace(",", ".").split()
        if not cells:
            continue
        try:
            number, *values = map(float, cells)
            if has_keypoints or len(values) <= 5:
                x, y, width, height = values[:4]
                points = np.array([[x - width / 2, y - height / 2], [x + width / 2, y + height / 2]])
            else:
                points = np.reshape(values[: len(values) // 2 * 2], (-1, 2))
            if not (number.is_integer() and (np.abs(points) <= _MAX_SHARE).all()):
                raise ValueError
        except ValueError as error:
            raise ReidError(
                f"Line {place} of {file} is not a YOLO label: a class number, and then the centre's x and y, the "
                "width and the height as shares of the picture, from 0 to 1. Correct it."
            ) from error
        yield str(int(number)), [*points.min(axis=0), *points.max(axis=0)]
