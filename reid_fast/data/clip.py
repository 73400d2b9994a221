"""A generated clip in which people's crops cross a scene, under a swaying camera."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from reid_fast.core.types import Modality, Pixels
from reid_fast.data.preprocess import preprocess

SIZE = (480, 768)
_PERSON = (128, 64)
_SWAY = 24
_FRAMES_PER_PICTURE = 4


def generated_clip(
    people: Sequence[Sequence[Pixels]], modality: Modality, frames: int
) -> Iterator[tuple[Pixels, Pixels, list[int]]]:
    """Each frame, its boxes, and whose they are. Everyone walks to and fro in one of three lanes, out of the
    picture at either end, showing each of their crops in turn."""
    rng, (height, width) = np.random.default_rng(0), SIZE
    full = width + 2 * _SWAY, height + 2 * _SWAY
    ground = sum(cv2.resize(rng.random((n, 2 * n), np.float32), full, interpolation=cv2.INTER_CUBIC) for n in (4, 30))
    tint = (55, 75, 45) if modality == "visible" else (25, 25, 25)
    ground = np.clip(np.multiply.outer(ground + 0.4, tint), 0, 255).astype(np.uint8)
    crops = [[preprocess(crop, _PERSON, modality) for crop in own] for own in people]
    course, speeds = width + 4 * _PERSON[1], rng.uniform(4, 7, len(people))
    starts = rng.uniform(0.15, 0.85, len(people)) + np.arange(len(people)) % 2
    for frame in range(frames):
        left, top = np.rint(_SWAY * (1 + np.sin(frame / np.array([11, 17])))).astype(int)
        scene, boxes, shown = ground.copy(), [], []
        for person, own in enumerate(crops):
            x = round(course * abs((starts[person] + frame * speeds[person] / course) % 2 - 1)) - 2 * _PERSON[1]
            y = 2 * _SWAY + 20 + person % 3 * (_PERSON[0] + 14)
            if left <= x <= left + width - _PERSON[1]:
                scene[y : y + _PERSON[0], x : x + _PERSON[1]] = own[frame // _FRAMES_PER_PICTURE % len(own)]
                boxes.append((x - left, y - top, x - left + _PERSON[1], y - top + _PERSON[0]))
                shown.append(person)
        yield scene[top : top + height, left : left + width].copy(), np.array(boxes, float).reshape(-1, 4), shown
