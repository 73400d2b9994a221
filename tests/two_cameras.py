"""A drawn world that a visible and an infrared camera film, and a model whose embeddings of its people are known."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from scipy.linalg import hadamard

from reid_fast import Gallery
from reid_fast.core.types import MODALITIES
from reid_fast.embedder import Embedder
from tests.doubles import calibration

SIZE, INFRARED_SIZE = (320, 240), (200, 160)  # width and height
WIDTH, HEIGHT = 20, 48  # of a person
ANN, BOB, CAT, DAN = range(4)
PATTERNS = hadamard(8)[1:]  # each person's eight stripes, which have a cosine of 0 with anyone else's


class StripeModel(Embedder):
    """A crop's eight stripes. Unless it is `cross_modal`, a visible and an infrared picture have nothing in common."""

    backend, checksum = "test", "stripes".ljust(64, "0")

    def __init__(self, cross_modal=False):
        super().__init__((16, 8), 16, MODALITIES, max_batch=64)
        self.folder, self._cross_modal = Path("stripes"), cross_modal

    def _forward(self, pixels, codes):
        stripes = pixels.reshape(len(pixels), 8, -1).mean(axis=2, dtype=np.float32)
        stripes += 1e-3 - stripes.mean(axis=1, keepdims=True)
        is_apart = (codes == 1)[:, None] & (not self._cross_modal)
        vectors = np.hstack([stripes * ~is_apart, stripes * is_apart])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def portrait(person):
    stripes = np.repeat(130 + 90 * PATTERNS[person % len(PATTERNS)], HEIGHT // 8).astype(np.uint8)
    return np.tile(stripes[:, None, None], (1, WIDTH, 3))


def walking(x, y, reach=25.0, phase=0.0, pace=1.7):
    """To and fro about a place, as a function of time."""
    return lambda time: (x + reach * np.sin(pace * time + phase), y)


THREE = {ANN: walking(90, 40), BOB: walking(200, 95, phase=2, pace=1.2), CAT: walking(140, 150, -35, 1, 0.9)}


def gallery_of(folder, modality="visible", cross_modal=False):
    gallery = Gallery(folder / "team.db", StripeModel(cross_modal))
    gallery.model.calibration = calibration
    gallery.add("ann", gallery.model.embed([portrait(ANN)], modality), modality)
    return gallery


def ground(seed):
    """The same rectangles in both modalities, each with an unrelated brightness."""
    rng, pictures = np.random.default_rng(seed), np.full((2, *SIZE[::-1]), 100, np.uint8)
    for x, y, width, height in rng.integers((-20, -20, 10, 10), (*SIZE, 70, 70), (60, 4)):
        pictures[:, max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)] = rng.integers(30, 200, (2, 1, 1))
    return dict(zip(MODALITIES, pictures, strict=True))


@dataclass
class World:
    """Times are the visible camera's."""

    people: dict  # by the number of their pattern, a function from the time to their top left corner, or to None
    ground: dict | None = field(default_factory=lambda: ground(0))  # None is featureless
    scale: object = lambda time: 1.3  # visible pixels for each infrared one
    shift: tuple = (12, -6)  # of the infrared picture's centre from the visible one's

    def matrix(self, time):
        scale = self.scale(time)
        corner = np.divide(SIZE, 2) + self.shift - scale * np.divide(INFRARED_SIZE, 2)
        return np.column_stack([scale * np.eye(2), corner])

    def film(self, modality, time, unseen=()):
        """The frame, its boxes, and who is in each. The people who are `unseen` are left out."""
        grey = self.ground[modality] if self.ground else np.full(SIZE[::-1], 100, np.uint8)
        frame, boxes = np.dstack([grey] * 3), {}
        for person, place in self.people.items():
            if person not in unseen and (corner := place(time)):
                x, y = map(round, corner)
                frame[y : y + HEIGHT, x : x + WIDTH] = portrait(person)
                boxes[person] = np.array([x, y, x + WIDTH, y + HEIGHT], float)
        if modality == "infrared":
            back = cv2.invertAffineTransform(self.matrix(time))
            frame = cv2.warpAffine(frame[..., 0], back, INFRARED_SIZE)
            boxes = {person: (box.reshape(2, 2) @ back[:, :2] + back[:, 2]).ravel() for person, box in boxes.items()}
            boxes = {
                person: box for person, box in boxes.items() if (box > 0).all() and (box[2:] < INFRARED_SIZE).all()
            }
        return frame, np.array(list(boxes.values())).reshape(-1, 4), list(boxes)
