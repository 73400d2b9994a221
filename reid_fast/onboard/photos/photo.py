"""One photo: finding the people in it, drawing them numbered, and cutting one out."""

import io
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes, Color, Modality, Pixels
from reid_fast.data.frames import clip_boxes
from reid_fast.data.preprocess import decode, for_display, to_intensity
from reid_fast.data.scaling import scaled, shrunk
from reid_fast.onboard.detection.boxes import Detections

Detect = Callable[[Pixels, Color], Detections]

SURE_SCORE = 0.5
_POSSIBLE_SCORE = 0.3  # lower than a tracker's, so that a clear bystander is not taken for a half-hidden subject
_MIN_SHARE_INSIDE = 0.75  # of a box; one that misses by more was measured on another picture
# Detectors and models resize without smoothing, which turns fine detail into noise, so large photos are shrunk first.
_DETECTION_SIDE, _CROP_SIDE = 1280, 512
_DRAWING_SIDE, _FONT_SIZE, _LINE_WIDTH = 1600, 28, 3
_COLOURS = ("#ffd60a", "#4cc9f0", "#ff70a6", "#70e000", "#ff9e00", "#c8b6ff")
_MAX_STEM_CHARACTERS = 40


class Photo:
    """A picture, upright as a viewer shows it. Boxes are x1, y1, x2 and y2 in its pixels.

    Args:
        path: The file.
        modality: An infrared photo in false colour is read by its palette, which only the whole picture shows.
        color: "black-hot" for a thermal picture in which hot is dark.
    """

    def __init__(self, path: Path, modality: Modality, color: Color = "rgb") -> None:
        self.path, self._color = path, color
        self._original = decode(path)
        try:
            self.pixels = to_intensity(self._original, color) if modality == "infrared" else self._original
        except ReidError as error:
            raise ReidError(f"{path}: {error}") from error

    def find_people(self, detect: Detect, tiles: int = 1) -> Detections:
        """Everyone who may be in it, from left to right. `tiles` is the detector's, and keeps that much more detail."""
        small = shrunk(self.pixels, _DETECTION_SIDE * tiles)
        boxes, scores = detect(small, self._color)
        people = Detections(boxes * _scale(small, self.pixels), scores).select(scores >= _POSSIBLE_SCORE)
        return people.select(np.argsort(people.boxes[:, 0] + people.boxes[:, 2], kind="stable"))

    def crop(self, box: Sequence[float]) -> Pixels:
        """What is in the box, shrunk if it is far larger than any model's input."""
        height, width = self.pixels.shape[:2]
        rects, _ = clip_boxes([box], height, width)
        area = (box[2] - box[0]) * (box[3] - box[1])
        if not len(rects) or float(rects[0, 2]) * rects[0, 3] < _MIN_SHARE_INSIDE * area:
            raise ReidError(
                f"The box {','.join(f'{value:g}' for value in box)} is not within {self.path}, which is {width} pixels "
                f"wide and {height} high. Measure it on the upright picture, from the top left corner."
            )
        x, y, box_width, box_height = rects[0]
        return shrunk(self.pixels[y : y + box_height, x : x + box_width], _CROP_SIDE).copy()

    def draw_people(self, boxes: Boxes) -> Path:
        """Draw the boxes, numbered from 1, into a new temporary JPEG that only this user can read. It has no tags."""
        picture = for_display(scaled(self._original, _DRAWING_SIDE), "rgb")
        encoded = io.BytesIO()
        _numbered(picture, boxes * _scale(self.pixels, picture)).save(encoded, "JPEG", quality=90)
        stem = re.sub(r"\W", "_", self.path.stem[:_MAX_STEM_CHARACTERS])  # so that the path can be pasted into a shell
        descriptor, name = tempfile.mkstemp(".jpg", f"{stem}-people-")
        with os.fdopen(descriptor, "wb") as file:
            file.write(encoded.getvalue())
        return Path(name)


def _scale(source: Pixels, target: Pixels) -> Boxes:
    """The factors that carry a box from one picture to the same at another size."""
    return np.tile([target.shape[1] / source.shape[1], target.shape[0] / source.shape[0]], 2)


def _numbered(picture: Pixels, boxes: Boxes) -> Image.Image:
    """Each number has its box's colour and touches it, at a corner where it hides no other number if there is one."""
    image = Image.fromarray(picture)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(_FONT_SIZE)
    colours = [_COLOURS[row % len(_COLOURS)] for row in range(len(boxes))]
    for box, colour in zip(boxes.tolist(), colours, strict=True):
        pen.rectangle(box, outline=colour, width=_LINE_WIDTH)
    taken = np.zeros(picture.shape[:2], bool)
    for number, ((x1, y1, x2, y2), colour) in enumerate(zip(boxes.astype(int).tolist(), colours, strict=True), 1):
        width, height = round(font.getlength(f" {number} ")), _FONT_SIZE + _LINE_WIDTH
        corners = [
            (max(min(x, image.width - width), 0), max(min(y, image.height - height), 0))
            for y in (y1 - height, y2, y2 - height)
            for x in (x1, x2 - width)
        ]
        x, y = min(corners, key=lambda at: taken[at[1] : at[1] + height, at[0] : at[0] + width].sum())
        taken[y : y + height, x : x + width] = True
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + width / 2, y + height / 2), str(number), "black", font, anchor="mm")
    return image
