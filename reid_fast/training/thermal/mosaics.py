"""Training pictures for the detector: mosaics of four tiles, each cut from a frame and varied in scale and tone."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Boxes, Pixels, Size
from reid_fast.data.labelled_frames import LabelledFrame
from reid_fast.formats.thermal import LARGEST_PERSON, POINT_SPACING

SIDE = 288
_SEAMS = np.arange(96, SIDE - 95, POINT_SPACING)  # where a mosaic may be divided
_CACHE_BYTES = 2**31

# The chances of each kind of tile. A close-up teaches that the head or the hand of someone large is not a person.
_AROUND_A_MISTAKE, _AROUND_A_PERSON, _CLOSE_UP = 0.22, 0.7, 0.15
_ON_ITS_SIDE, _BLURRED, _NOISY, _SATURATED = 0.06, 0.2, 0.4, 0.15

_SMALLEST_PERSON = 7
_TOO_LARGE = 1.4 * LARGEST_PERSON  # up to here a person counts neither way, and beyond it as background
_LEAST_VISIBLE = 0.4  # of a person who is cut by the tile's edge
_SPREAD = 0.12  # the deviation of a person's Gaussian, as a share of their width and height
_LEAST_SPREAD = 2.0  # in pixels
_LEARNS_BOX = 0.15  # the heat from which a point learns its person's box

Floats = NDArray[np.float32]


class Mistake(NamedTuple):
    """Where a network saw a person in a frame that has none."""

    frame: int
    x: float
    y: float
    score: float


class Batch(NamedTuple):
    """(N, 1, SIDE, SIDE) pictures, and the other arguments of `detection_loss`."""

    pictures: Pixels
    heat: Floats
    counts: Floats
    targets: Floats


class Mosaics:
    """Makes batches. The same generator state gives the same batch.

    Args:
        frames: At least one has a person.
        inverted: The share of tiles in which hot is dark.
        mistakes: Places to show more often, the more so the higher their scores.
    """

    def __init__(self, frames: Sequence[LabelledFrame], inverted: float = 0, mistakes: Sequence[Mistake] = ()) -> None:
        self._count, self._inverted, self._mistakes = len(frames), inverted, mistakes
        self._cumulative_scores = np.cumsum([mistake.score**2 for mistake in mistakes])
        # By the root of their number, so that crowds do not push out the frames with one person.
        weights = np.sqrt([len(frame.people) for frame in frames])
        self._cumulative_chances = np.cumsum(weights) / weights.sum()
        frames_that_fit = _CACHE_BYTES // frames[0].load()[0].size
        self._load = functools.lru_cache(frames_that_fit)(lambda index: frames[index].load())
        self._noise = np.random.default_rng(0).standard_normal((2 * SIDE, 2 * SIDE), np.float32)

    def batch(self, count: int, rng: np.random.Generator, background_draws: int = 1) -> Batch:
        """`count` mosaics, drawn with `rng`. A background is the most cluttered of `background_draws` places."""
        pictures = np.empty((count, 1, SIDE, SIDE), np.uint8)
        heat, counts = np.zeros((2, count, SIDE // POINT_SPACING, SIDE // POINT_SPACING), np.float32)
        targets = []
        for index in range(count):
            x, y = rng.choice(_SEAMS, 2)
            people, ignored = [], []
            for left, top, right, bottom in ((0, 0, x, y), (x, 0, SIDE, y), (0, y, x, SIDE), (x, y, SIDE, SIDE)):
                tile, tile_people, tile_ignored = self._tile((bottom - top, right - left), rng, background_draws)
                pictures[index, 0, top:bottom, left:right] = self._vary_tone(tile, rng)
                people.append(tile_people + np.array([left, top, left, top]))
                ignored.append(tile_ignored + np.array([left, top, left, top]))
            heat[index], counts[index], rows = point_targets(np.vstack(people), np.vstack(ignored), (SIDE, SIDE))
            targets.append(np.insert(rows, 0, index, axis=1))
        return Batch(pictures, heat, counts, np.vstack(targets))

    def _tile(self, size: Size, rng: np.random.Generator, background_draws: int) -> tuple[Pixels, Boxes, Boxes]:
        """A part of a frame, with its people and the regions to ignore."""
        tile_sides = np.array(size[::-1])
        if self._mistakes and rng.random() < _AROUND_A_MISTAKE:
            drawn = np.searchsorted(self._cumulative_scores, rng.random() * self._cumulative_scores[-1])
            mistake, scale = self._mistakes[drawn], _log_uniform(0.75, 1.35, rng)
            picture, people, ignored = self._load(mistake.frame)
            centre = np.array([mistake.x, mistake.y]) + rng.uniform(-0.35, 0.35, 2) * tile_sides / scale
        elif rng.random() < _AROUND_A_PERSON:
            picture, people, ignored = self._load(int(np.searchsorted(self._cumulative_chances, rng.random(), "right")))
            person_sides = (people[:, 2:] - people[:, :2]).max(axis=1)
            chosen = rng.choice(len(people), p=person_sides / person_sides.sum())
            scale = _scale_for(person_sides[chosen], rng)
            leeway = np.maximum(tile_sides - 0.7 * scale * person_sides[chosen], 0.3 * scale * person_sides[chosen])
            centre = (people[chosen, :2] + people[chosen, 2:]) / 2 + rng.uniform(-0.5, 0.5, 2) * leeway / scale
        else:
            places = [self._any_place(rng) for _ in range(background_draws)]
            picture, people, ignored, scale, centre = max(places, key=lambda place: _clutter(place[0], place[-1]))

        is_on_its_side = rng.random() < _ON_ITS_SIDE
        cut_sides = tile_sides[::-1] if is_on_its_side else tile_sides
        stretch = _log_uniform(0.87, 1.15, rng)
        tile, boxes = _cut(picture, np.vstack([people, ignored]), centre, scale * np.array([stretch, 1]), cut_sides)
        if is_on_its_side:
            tile, boxes = tile.T, boxes[:, [1, 0, 3, 2]]
        if rng.random() < 0.5:
            tile, boxes = tile[:, ::-1], boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (size[1], 0, size[1], 0)

        clipped = boxes.clip(0, np.tile(tile_sides, 2))
        sides = boxes[:, 2:] - boxes[:, :2]
        visible = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1) / sides.prod(axis=1)
        longer = sides.max(axis=1)
        is_labelled = np.arange(len(boxes)) < len(people)
        is_learnt = is_labelled & (visible >= _LEAST_VISIBLE) & (longer >= _SMALLEST_PERSON)
        is_learnt &= longer <= 1.1 * LARGEST_PERSON
        is_background = (visible == 0) | (is_labelled & (longer > _TOO_LARGE))
        return tile, clipped[is_learnt], clipped[~is_learnt & ~is_background]

    def _any_place(self, rng: np.random.Generator) -> tuple[Pixels, Boxes, Boxes, float, NDArray[np.float64]]:
        """A frame with its labels, a scale and a centre."""
        picture, people, ignored = self._load(int(rng.integers(self._count)))
        scale = _log_uniform(0.7, 1.5, rng) if rng.random() < 0.75 else _log_uniform(0.15, 2, rng)
        return picture, people, ignored, scale, rng.random(2) * picture.shape[::-1]

    def _vary_tone(self, tile: Pixels, rng: np.random.Generator) -> Pixels:
        """As other cameras, gain settings and weather would show it."""
        tile = np.ascontiguousarray(tile)
        if rng.random() < _BLURRED:
            tile = cv2.GaussianBlur(tile, (5, 5), rng.uniform(0.5, 1.3))
        levels = np.linspace(0, 1, 256) ** _log_uniform(0.55, 1.7, rng)
        mean = levels[int(cv2.mean(tile)[0])]
        gain = _log_uniform(1.3, 3.5, rng) if rng.random() < _SATURATED else _log_uniform(0.5, 1.4, rng)
        levels = (levels - mean) * gain + np.clip(mean + rng.uniform(-0.2, 0.25), 0.05, 0.8)
        if rng.random() < self._inverted:
            levels = 1 - levels
        values = cv2.LUT(tile, (255 * levels).astype(np.float32))
        if rng.random() < _NOISY:
            top, left = rng.integers(SIDE, size=2)
            noise = self._noise[top : top + tile.shape[0], left : left + tile.shape[1]]
            column_stripes = noise[0] * np.float32(rng.random() / 2)
            values += (noise + column_stripes) * np.float32(_log_uniform(1, 8, rng))
        return values.clip(0, 255).astype(np.uint8)


def _clutter(picture: Pixels, centre: NDArray[np.float64]) -> float:
    """How much detail of a distant person's size lies around `centre`. False boxes come from such places."""
    left, top = (centre - SIDE / 4).clip(0).astype(int)
    coarse = picture[top : top + SIDE // 2 : 4, left : left + SIDE // 2 : 4]
    return float(cv2.Laplacian(coarse, cv2.CV_32F).std())


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(low * (high / low) ** rng.random())


def _scale_for(person_side: float, rng: np.random.Generator) -> float:
    """Small people stay near their own size. Large ones take any size that the network learns."""
    shows_detail = person_side >= LARGEST_PERSON / 2
    if shows_detail and rng.random() < _CLOSE_UP:
        return _log_uniform(1.5, 4, rng) * min(1, LARGEST_PERSON / person_side)
    smallest = np.clip(0.65 * person_side, 9, 26)
    largest = np.clip(1.5 * person_side, 12, LARGEST_PERSON)
    return _log_uniform(smallest, largest, rng) / person_side


def _cut(
    picture: Pixels, boxes: Boxes, centre: NDArray[np.float64], scales: NDArray[np.float64], sides: NDArray[np.intp]
) -> tuple[Pixels, Boxes]:
    """The part around `centre`, scaled, as a tile with these `sides`. Each of the three is given as x and y."""
    frame_sides = np.array(picture.shape[::-1])
    part_sides = np.rint(sides / scales).clip(1, frame_sides).astype(int)
    left, top = start = np.rint(centre - part_sides / 2).clip(0, frame_sides - part_sides).astype(int)
    part = picture[top : top + part_sides[1], left : left + part_sides[0]]
    width, height = np.where(part_sides < frame_sides, sides, np.rint(part_sides * scales).clip(1, sides)).astype(int)
    part = cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA if scales[1] < 0.6 else cv2.INTER_LINEAR)
    tile = cv2.copyMakeBorder(
        part, 0, sides[1] - height, 0, sides[0] - width, cv2.BORDER_CONSTANT, value=cv2.mean(part)
    )
    return tile, (boxes - np.tile(start, 2)) * np.tile((width, height) / part_sides, 2)


def point_targets(people: Boxes, ignored: Boxes, size: Size) -> tuple[Floats, Floats, Floats]:
    """One picture's `heat`, `counts` and `targets` for `detection_loss`, without the targets' first column.

    Args:
        people: The boxes to learn.
        ignored: The regions that count neither way.
        size: The picture's height and width.
    """
    ys, xs = ((np.arange(side // POINT_SPACING, dtype=np.float32) + 0.5) * POINT_SPACING for side in size)
    counts = np.ones((len(ys), len(xs)), np.float32)
    for left, top, right, bottom in ignored / POINT_SPACING:
        counts[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = 0
    if not len(people):
        return np.zeros_like(counts), counts, np.zeros((0, 7), np.float32)

    def bells(points: Floats, starts: Boxes, ends: Boxes) -> Floats:
        """Along one axis. Each is 1 at the point nearest to the centre."""
        spreads = np.maximum(_SPREAD * (ends - starts), _LEAST_SPREAD)[:, None]
        distances = np.square((points - (starts + ends)[:, None] / 2) / spreads)
        exponents = (distances.min(axis=1, keepdims=True) - distances) / 2
        return np.where(exponents > -8, np.exp(exponents), 0).astype(np.float32)

    each = bells(ys, people[:, 1], people[:, 3])[:, :, None] * bells(xs, people[:, 0], people[:, 2])[:, None]
    heat = each.max(axis=0)
    counts[heat > 0.01] = 1
    rows, columns = np.nonzero(heat >= _LEARNS_BOX)
    owners, weights = each[:, rows, columns].argmax(axis=0), heat[rows, columns]
    weights = weights / np.bincount(owners, weights)[owners]
    return heat, counts, np.column_stack([rows, columns, people[owners], weights]).astype(np.float32)
