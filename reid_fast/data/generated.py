"""Generated data: a visible/infrared set of drawn people, and a clip in which people's crops cross a scene.

Only shape and texture survive the change of modality. A person keeps their clothes' colours across visible pictures,
which is the easy cue. In infrared every region gets a fresh brightness in every picture.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from reid_fast.core.files import cached_folder, staged
from reid_fast.core.types import MODALITIES, Modality, Pixels
from reid_fast.data.preprocess import preprocess

_HEIGHT, _WIDTH = 128, 64
_PATTERNS = 6

CLIP_SIZE = (480, 768)
_SWAY = 24  # how far the camera moves, in pixels
_FRAMES_PER_PICTURE = 4


@dataclass(frozen=True)
class Appearance:
    """What stays the same in every drawing of one identity. Lengths are in pixels."""

    shoulders: float
    waist: float
    leg_width: float
    skirt: bool
    hat: bool
    bag: bool
    patterns: tuple[int, ...]  # top, bottom
    periods: tuple[float, ...]
    colors: Pixels  # skin, top, bottom, hat and bag

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Appearance":
        return cls(
            shoulders=rng.uniform(12, 22),
            waist=rng.uniform(58, 78),
            leg_width=rng.uniform(8, 14),
            skirt=rng.random() < 0.3,
            hat=rng.random() < 0.5,
            bag=rng.random() < 0.5,
            patterns=tuple(rng.integers(_PATTERNS, size=2)),
            periods=tuple(rng.choice([8.0, 16.0], size=2)),
            colors=rng.uniform(40, 215, (4, 3)),
        )


def draw(person: Appearance, modality: Modality, rng: np.random.Generator) -> Pixels:
    """One 128x64 picture, with its own pose, light, background and noise."""
    scale = rng.uniform(0.92, 1.08)
    rows, columns = np.indices((_HEIGHT, _WIDTH), np.float32)
    y = (rows - _HEIGHT / 2) / scale + _HEIGHT / 2 + rng.uniform(-3, 3)
    x = ((columns - _WIDTH / 2) / scale + rng.uniform(-3, 3)) * rng.choice([-1, 1])

    below = y - person.waist
    legs = np.abs(np.abs(x) - person.leg_width / 2 - 1 - below * rng.uniform(0, 0.12)) < person.leg_width / 2
    skirt = person.skirt & (np.abs(x) < 13 + below * 0.4) & (below < 30)
    head = x**2 + (y - 16) ** 2 < 81
    top = (y >= 25) & (below < 0) & (np.abs(x) < person.shoulders)
    bottom = (below >= 0) & (y < 122) & (legs | skirt)
    hat = person.hat & (np.abs(x) < 15) & (np.abs(y - 9) < 4)
    bag = person.bag & (np.abs(x - person.shoulders - 2) < 7) & (np.abs(below) < 11)

    if modality == "visible":
        colors = person.colors * rng.uniform(0.85, 1.15)
        corners = rng.uniform(30, 225, (4, 2, 3))
    else:
        colors = rng.uniform(110, 215, (4, 1))
        corners = rng.uniform(0, 90, (4, 2, 1))
    canvas = cv2.resize(corners, (_WIDTH, _HEIGHT)).reshape(_HEIGHT, _WIDTH, -1)
    for region, color in zip((head, top, bottom, hat | bag), colors, strict=True):
        canvas[region] = color
    for region, pattern, period in zip((top, bottom), person.patterns, person.periods, strict=True):
        weave = _weave(pattern, x * 2 * np.pi / period, y * 2 * np.pi / period)
        canvas += (weave * (region & ~bag) * rng.uniform(25, 45) * rng.choice([-1, 1]))[..., None]
    blurred = cv2.GaussianBlur(canvas, (0, 0), 0.5 if modality == "visible" else 1.0)
    return np.clip(blurred + rng.normal(0, 6, blurred.shape), 0, 255).astype(np.uint8)


def _weave(pattern: int, x: Pixels, y: Pixels) -> Pixels:
    """Plain, hoops, stripes, checks, chevrons or dots, between -1 and 1. Each is its own mirror image."""
    across, down = np.cos(x), np.cos(y)
    return np.sign((0 * x, down, across, across * down, np.cos(np.abs(x) + y), across + down - 1)[pattern])


def write_generated(root: Path, train: int = 120, test: int = 40, images: int = 8, seed: int = 0) -> Path:
    """Write a generated set in the own-data layout.

    Args:
        root: The folder to make.
        train: The number of training identities.
        test: The number of test identities.
        images: The number of pictures of each identity in each modality.
        seed: The same seed gives the same pictures.
    """
    rng = np.random.default_rng(seed)
    with staged(root) as draft:
        for identity in range(train + test):
            person = Appearance.random(rng)
            for modality in MODALITIES:
                folder = draft / ("train" if identity < train else "test") / modality / f"{identity:04d}"
                folder.mkdir(parents=True)
                for index in range(images):
                    Image.fromarray(draw(person, modality, rng)).save(folder / f"{index}.png", compress_level=1)
    return root


def generated_set() -> Path:
    """The default data set, written to the cache on first use."""
    return cached_folder("generated-1", write_generated)


def generated_clip(
    people: Sequence[Sequence[Pixels]], modality: Modality, frames: int
) -> Iterator[tuple[Pixels, Pixels, list[int]]]:
    """Each frame of a clip under a swaying camera, its boxes, and the index of the person in each box.

    Everyone walks to and fro in one of three lanes, out of the picture at either end, showing their crops in turn.

    Args:
        people: Each person's crops.
        modality: Of the crops.
        frames: The clip's length.
    """
    rng = np.random.default_rng(0)
    height, width = CLIP_SIZE
    full = width + 2 * _SWAY, height + 2 * _SWAY
    ground = sum(cv2.resize(rng.random((n, 2 * n), np.float32), full, interpolation=cv2.INTER_CUBIC) for n in (4, 30))
    tint = (55, 75, 45) if modality == "visible" else (25, 25, 25)
    ground = np.clip(np.multiply.outer(ground + 0.4, tint), 0, 255).astype(np.uint8)
    crops = [[preprocess(crop, (_HEIGHT, _WIDTH), modality) for crop in own] for own in people]
    course, speeds = width + 4 * _WIDTH, rng.uniform(4, 7, len(people))
    starts = rng.uniform(0.15, 0.85, len(people)) + np.arange(len(people)) % 2
    for frame in range(frames):
        left, top = np.rint(_SWAY * (1 + np.sin(frame / np.array([11, 17])))).astype(int)
        scene, boxes, shown = ground.copy(), [], []
        for person, own in enumerate(crops):
            x = round(course * abs((starts[person] + frame * speeds[person] / course) % 2 - 1)) - 2 * _WIDTH
            y = 2 * _SWAY + 20 + person % 3 * (_HEIGHT + 14)
            if left <= x <= left + width - _WIDTH:
                scene[y : y + _HEIGHT, x : x + _WIDTH] = own[frame // _FRAMES_PER_PICTURE % len(own)]
                boxes.append((x - left, y - top, x - left + _WIDTH, y - top + _HEIGHT))
                shown.append(person)
        yield scene[top : top + height, left : left + width].copy(), np.array(boxes, float).reshape(-1, 4), shown
