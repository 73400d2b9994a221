"""Made-up people: drawn figures, and photographed people in other clothes.

Seventy people in mostly dark clothes are too few to learn from: a network tells them apart by accidents.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from scripts.starter.cameras import HEIGHT, LUMA, WIDTH, filled, from_hsv, log_uniform, smooth_noise

ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
PATTERNS = {"plain": 0.68, "hoops": 0.08, "stripes": 0.03, "check": 0.08, "print": 0.07, "band": 0.06}
SKIN, HAIR, TOP, SLEEVE, INNER, BOTTOM, SHOE, BAG, LOGO, SEAM = range(1, 11)  # a figure's parts; 0 is the background


def clothing_colour(rng, trousers=False):
    """Mostly black, grey, white, blue and khaki, as in a street."""
    kind = rng.choice(6, p=[0.36, 0.1, 0.05, 0.27, 0.11, 0.11] if trousers else [0.22, 0.13, 0.13, 0.12, 0.1, 0.3])
    hue, saturation, value = [
        ((0, 360), (0, 0.3), (0.06, 0.2)),  # black
        ((0, 360), (0, 0.12), (0.25, 0.7)),  # grey
        ((0, 360), (0, 0.12), (0.75, 0.95)),  # white
        ((195, 235), (0.25, 0.75), (0.18, 0.7)),  # blue
        ((15, 70), (0.2, 0.55), (0.2, 0.8)),  # brown, khaki and olive
        ((0, 360), (0.25, 0.9), (0.25, 0.9)),
    ][kind]
    return from_hsv(rng.uniform(*hue), rng.uniform(*saturation), rng.uniform(*value))


@dataclass(frozen=True)
class Cloth:
    colour: np.ndarray
    second_colour: np.ndarray
    pattern: str
    period: float  # in pixels
    cover: float  # the second colour's share
    creases: float

    @classmethod
    def random(cls, rng, trousers=False):
        plain = trousers and rng.random() < 0.85
        pattern = "plain" if plain else rng.choice(list(PATTERNS), p=list(PATTERNS.values()))
        colours = clothing_colour(rng, trousers), clothing_colour(rng)
        return cls(*colours, pattern, log_uniform(rng, 3.5, 11), rng.uniform(0.25, 0.55), log_uniform(rng, 0.03, 0.16))

    def spread(self, rng):
        """A picture's worth of it, which lies a little differently each time."""
        picture = filled(self.colour)
        if self.pattern == "plain":
            return picture
        rows = ROWS + 1.2 * smooth_noise(rng, 6, 4)
        hoops = rows / self.period % 1 < self.cover
        stripes = (COLUMNS + 1.2 * smooth_noise(rng, 6, 4)) / self.period % 1 < self.cover
        share = {
            "hoops": hoops,
            "stripes": stripes,
            "check": 0.5 * hoops + 0.5 * stripes,
            "print": smooth_noise(rng, int(2 * HEIGHT / self.period), int(2 * WIDTH / self.period)) > 1 - self.cover,
            "band": np.abs(rows - 80 * self.cover) < self.period,
        }[self.pattern]
        return picture + share.astype(np.float32)[..., None] * (self.second_colour - self.colour)


@dataclass(frozen=True)
class Outfit:
    """New clothes for a photographed person. None leaves their own."""

    top: Cloth | None
    bottom: Cloth | None
    hem: float  # the row at which the top ends

    @classmethod
    def random(cls, rng):
        changed = rng.choice(["top", "bottom", "both"], p=[0.35, 0.15, 0.5])
        top = None if changed == "bottom" else Cloth.random(rng)
        bottom = None if changed == "top" else Cloth.random(rng, trousers=True)
        return cls(top, bottom, rng.uniform(62, 70))

    def worn(self, picture, alpha, rng):
        """The photograph in this outfit. Its folds, straps and prints show through."""
        luma = picture @ LUMA
        hem = self.hem + rng.normal(0, 1.5)
        for cloth, first_row, last_row in ((self.top, 21, hem), (self.bottom, hem, 116)):
            region = alpha * np.clip(np.minimum(ROWS - first_row, last_row - ROWS) / 3 + 0.5, 0, 1)
            if cloth and (region > 0.5).any():
                relief = (luma - np.median(luma[region > 0.5]))[..., None]
                picture = picture + region[..., None] * (cloth.spread(rng) * (1 + relief) + 0.6 * relief - picture)
        return picture


@dataclass(frozen=True)
class Figure:
    """A drawn person, who can be seen walking in any direction. Lengths are in pixels of the crop."""

    top: Cloth
    bottom: Cloth
    colours: np.ndarray  # by part
    warmth: np.ndarray  # by part: its brightness to a thermal camera
    build: float
    hem: float  # the row at which the top ends
    sleeves: float  # the share of the arm that is covered
    legs: float  # and of the leg
    hair: float  # the row down to which it reaches
    bag: str
    bag_size: float
    details: frozenset

    @classmethod
    def random(cls, rng):
        colours = np.float32([clothing_colour(rng) for _ in range(SEAM + 1)])
        colours[SKIN] = from_hsv(rng.uniform(14, 28), rng.uniform(0.25, 0.5), rng.triangular(0.25, 0.8, 0.9))
        colours[HAIR] = from_hsv(rng.uniform(15, 45), rng.uniform(0, 0.6), 0.05 + 0.65 * rng.random() ** 5)
        warmth = rng.uniform(0.45, 1, SEAM + 1).astype(np.float32)
        warmth[[SKIN, TOP, BAG]] = 1.1, rng.uniform(0.2, 0.9), rng.uniform(0.15, 0.45)
        warmth[[SLEEVE, LOGO, SEAM]] = warmth[[TOP, TOP, BOTTOM]]  # colour does not show
        chances = {"open": 0.3, "front logo": 0.25, "back logo": 0.12, "other sleeves": 0.1, "seam": 0.07}
        chances |= {"skirt": 0.1, "hood": 0.15}
        return cls(
            top=Cloth.random(rng),
            bottom=Cloth.random(rng, trousers=True),
            colours=colours,
            warmth=warmth,
            build=rng.uniform(0.82, 1.25),
            hem=rng.uniform(58, 70) if rng.random() < 0.8 else rng.uniform(70, 92),
            sleeves=0.9 if rng.random() < 0.7 else rng.uniform(0.15, 0.55),
            legs=1.0 if rng.random() < 0.82 else rng.uniform(0.2, 0.7),
            hair=rng.uniform(12, 17) if rng.random() < 0.6 else rng.uniform(19, 42),
            bag=rng.choice(["none", "back", "shoulder", "hand"], p=[0.5, 0.25, 0.13, 0.12]),
            bag_size=rng.uniform(0.75, 1.25),
            details=frozenset(name for name, chance in chances.items() if rng.random() < chance),
        )

    def seen(self, rng, thermal=False):
        """A picture and its alpha, in a random pose."""
        parts = _Pose(self, rng).draw()
        if thermal:
            quilting = 0.25 * (parts == TOP) * ((self.top.spread(rng) - self.top.colour) @ LUMA)
            picture = np.float32(self.warmth[parts] + quilting)[..., None].repeat(3, axis=2)
        else:
            picture = self.colours.take(parts, axis=0)
            in_top = (parts == TOP) | ((parts == SLEEVE) & ("other sleeves" not in self.details))
            np.copyto(picture, self.top.spread(rng), where=in_top[..., None])
            np.copyto(picture, self.bottom.spread(rng), where=(parts == BOTTOM)[..., None])
        alpha = (parts > 0).astype(np.float32)
        roundness = cv2.GaussianBlur(alpha, (0, 0), 2.5)
        side_light = rng.normal(0, 1.2) * np.gradient(roundness, axis=1)
        outlines = cv2.morphologyEx(parts, cv2.MORPH_GRADIENT, np.ones((2, 2))) > 0
        creases = self.top.creases * (smooth_noise(rng, 28, 12) + smooth_noise(rng, 9, 7)) * 0.7
        shading = (0.7 + 0.3 * roundness + side_light + creases - 0.12 * outlines).astype(np.float32)[..., None]
        picture = (picture + 0.06) * shading - 0.06
        return cv2.GaussianBlur(picture, (3, 3), 0.6), cv2.GaussianBlur(alpha, (3, 3), 0.6)


class _Pose:
    """Draws a figure's parts, far ones first. A point on the body is (to its side, row, to its front)."""

    def __init__(self, figure, rng):
        self.figure = figure
        heading = rng.uniform(0, 2 * np.pi)
        self.facing, self.sideways = np.cos(heading), np.sin(heading)  # facing is 1 from the front, -1 from behind
        self.stride = rng.uniform(-1, 1)
        self.elbows = {side: rng.uniform(0, 1) ** 3 for side in (-1, 1)}
        self.parts = np.zeros((HEIGHT, WIDTH), np.uint8)

    def draw(self):
        far_side = 1 if self.sideways > 0 else -1
        self._arm(far_side)
        if self.facing > 0:
            self._behind()
        self._leg(far_side)
        self._leg(-far_side)
        self._torso()
        self._head()
        if self.facing <= 0:
            self._behind()
        self._arm(-far_side)
        return self.parts

    def _project(self, point):
        side, row, front = point
        return round(WIDTH / 2 + 1.3 * (side * self.figure.build * self.facing + front * self.sideways)), round(row)

    def _radius(self, wide, deep):
        return 1.3 * self.figure.build * np.hypot(wide * self.facing, deep * self.sideways)

    def _limb(self, part, start, end, radius):
        thickness = max(round(2.6 * radius * self.figure.build), 1)
        cv2.line(self.parts, self._project(start), self._project(end), part, thickness)

    def _oval(self, part, centre, wide, high, deep):
        axes = round(self._radius(wide, deep)), round(high)
        cv2.ellipse(self.parts, self._project(centre), axes, 0, 0, 360, part, -1)

    def _trunk(self, part, sections, front=0):
        """Each section is a row, with half of the width and of the depth there."""
        x = self._project((0, 0, front))[0]
        right = [(x + self._radius(wide, deep), row) for row, wide, deep in sections]
        cv2.fillPoly(self.parts, [np.int32(right + [(2 * x - edge, row) for edge, row in right[::-1]])], part)

    def _clothed_limb(self, part, joints, radii, covered):
        for k, radius in enumerate(radii):
            self._limb(SKIN, joints[k], joints[k + 1], 0.75 * radius)
        for k, radius in enumerate(radii):
            share = min(2 * covered - k, 1)
            if share > 0:
                self._limb(part, joints[k], joints[k] + share * (joints[k + 1] - joints[k]), radius)

    def _leg(self, side):
        figure, swing = self.figure, side * self.stride
        ankle = (4.5 * side, 119 - 3 * abs(swing) + 2 * swing * self.facing, 16 * swing - 2)
        joints = np.array([(5 * side, 66, 0), (4.8 * side, 93, 9 * swing + 2), ankle])
        self._clothed_limb(BOTTOM, joints, (4.7, 3.4), 0 if "skirt" in figure.details else figure.legs)
        if "seam" in figure.details and side * self.sideways < -0.3:
            self._clothed_limb(SEAM, joints, (0.6, 0.6), figure.legs)
        self._oval(SHOE, joints[2] + (0, 4, 2), 3, 3.3, 6)

    def _arm(self, side):
        figure, swing, bend = self.figure, -side * self.stride, self.elbows[side]
        hand = np.array(((14 - 7 * bend) * side, 68 - 22 * bend, 10 * swing + 3 + 9 * bend))
        joints = np.array([(11 * side, 28, 0), (13.5 * side, 48, 5 * swing - 1), hand])
        self._clothed_limb(SLEEVE, joints, (3.2, 2.6), figure.sleeves)
        if side == 1 and figure.bag in ("hand", "shoulder"):
            centre = np.add(hand, (1, 11, 0)) if figure.bag == "hand" else (13, 62, -3)
            self._oval(BAG, centre, 4 * figure.bag_size, 9 * figure.bag_size, 8 * figure.bag_size)

    def _torso(self):
        figure, details = self.figure, self.figure.details
        self._trunk(BOTTOM, [(56, 9.5, 6.5), (72, 10, 7)])
        if "skirt" in details:
            self._trunk(BOTTOM, [(58, 9.5, 6.5), (72 + 30 * figure.legs, 13, 11)])
        flare = max(figure.hem - 62, 0) / 9
        self._trunk(TOP, [(20, 4, 3.5), (25, 11, 6), (38, 11, 8), (55, 10, 7.5), (figure.hem, 10.5 + flare, 8 + flare)])
        if self.facing > 0.15:
            if "open" in details:
                self._trunk(INNER, [(23, 3.5, 0), (figure.hem, 4 * figure.bag_size, 0)], front=6.5)
            elif "front logo" in details:
                self._oval(LOGO, (0, 38, 6), 5.5 * figure.bag_size, 6 * figure.bag_size, 0)
            for side in (-1, 1) if figure.bag == "back" else ():
                self._limb(BAG, (7 * side, 23, 3), (8.5 * side, 46, 4), 1)
        elif self.facing < -0.15 and "back logo" in details:
            self._oval(LOGO, (0, 38, -6), 6 * figure.bag_size, 6 * figure.bag_size, 0)
        if figure.bag == "shoulder":
            self._limb(BAG, (-6, 23, 0), (11, 56, 0), 0.7)

    def _head(self):
        self._limb(SKIN, (0, 14, 0), (0, 20, 0), 2.3)
        self._oval(HAIR, (0, 9.5, 0), 5.5, 7.5, 6.3)
        if self.facing > -0.45:
            self._oval(SKIN, (0, 13.5, 3), 4, 5.5, 3.6)

    def _behind(self):
        figure = self.figure
        if "hood" in figure.details:
            self._oval(INNER if "open" in figure.details else TOP, (0, 24, -5), 7, 6, 4.5)
        if figure.bag == "back":
            self._oval(BAG, (0, 44, -11), 9 * figure.bag_size, 17 * figure.bag_size, 6 * figure.bag_size)
        self._trunk(HAIR, [(8, 5.5, 4), (figure.hair, 5.8, 3)], front=-3.5)
