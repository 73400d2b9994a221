"""What naming learns from the video itself: how alike its strangers are, and how each track's person looks.

Distances are cosine distances: one minus the score.
"""

import math
from collections import deque
from itertools import chain

import numpy as np

from reid_fast.core.types import Vectors
from reid_fast.formats.adaptation import CLOSEST_SHARE
from reid_fast.formats.calibration import Pair

_SCENE_SECONDS = 60.0  # over which a scene's statistics fade
_BIN_EDGES = np.geomspace(1e-3, 2, 256)  # of distances, 3% apart
_PAIRS_FOR_HALF_TRUST = 3

_LOOK_SECONDS = 0.1  # over which a track's sightings are averaged
_STEPS_AVERAGED = 10
_SMALLEST_STEP = 0.05  # of the distance between strangers: someone who stood still may start to move
_JUMP = 0.85  # of the geometric mean of a track's usual step and the distance between strangers
_MISFITS_FOR_A_BREAK = 2

_VIEW_SECONDS, _MAX_VIEWS = 0.3, 24  # how often a named track's look is sampled, and how many are kept
_NEW_VIEW = 0.1  # a look is kept if it lies this share of the distance between strangers from every view
_BYSTANDER_SECONDS, _BYSTANDER_SAMPLES = 0.9, 30  # likewise, for the looks of everyone else in the frame


class Scene:
    """The strangers of one camera. People who are in one frame together are surely different."""

    def __init__(self) -> None:
        self.median_distance: float | None = None  # between two people, once two were seen together
        self.closest_distance: float | None = None  # within which lie the closest 5% of those pairs
        self.novelty = 0.0  # the mean of the clear sightings', as `Subspace.novelty` gives it
        self._histogram = np.zeros(len(_BIN_EDGES) + 1)
        self._sightings = 0.0
        self._most_pairs = 0
        self._time = -math.inf

    def add(self, vectors: Vectors, novelties: Vectors, time: float) -> None:
        """Take in the clear sightings of one frame, which are at least one."""
        fading, self._time = math.exp(min(self._time - time, 0) / _SCENE_SECONDS), time
        self._sightings = fading * self._sightings + len(vectors)
        self.novelty += (float(novelties.sum()) - len(vectors) * self.novelty) / self._sightings
        self._histogram *= fading
        if len(vectors) > 1:
            distances = 1 - (vectors @ vectors.T)[np.tri(len(vectors), k=-1, dtype=bool)]
            self._histogram += np.bincount(_BIN_EDGES.searchsorted(distances), minlength=len(self._histogram))
            self._most_pairs = max(self._most_pairs, len(distances))
            below = self._histogram[:-1].cumsum()
            bins = below.searchsorted([CLOSEST_SHARE * below[-1], 0.5 * below[-1]])
            self.closest_distance, self.median_distance = _BIN_EDGES[bins].tolist()

    def caution(self, pair: Pair | None, by_novelty: float) -> float:
        """The share of a threshold's distance that is safe here: less than 1 if strangers are closer than calibrated.

        Args:
            pair: The calibration's strangers, with both sides in this camera's modality.
            by_novelty: The caution that single pictures call for. It counts less as more people are seen together.
        """
        if pair is None or self.closest_distance is None:
            return by_novelty
        closeness = self.closest_distance / max(1 - pair.score_exceeded_by(CLOSEST_SHARE), _BIN_EDGES[0])
        distrust = _PAIRS_FOR_HALF_TRUST / (_PAIRS_FOR_HALF_TRUST + self._most_pairs)
        return min(closeness, 1) * (1 - distrust * (1 - by_novelty))


class Look:
    """One track's appearance since its last break: a point after which it may show someone else."""

    def __init__(self) -> None:
        self.vector: Vectors | None = None  # the recent clear sightings' mean, of unit length
        self.sightings = 0  # clear ones
        self.misfits = 0  # the latest sightings that, one after another, were too far from `vector`
        self._time = -math.inf  # of the last clear sighting
        self._step, self._steps = 0.0, 0  # a sighting's usual distance from `vector`, and how many were averaged

    @property
    def is_broken(self) -> bool:
        return self.misfits >= _MISFITS_FOR_A_BREAK

    def restart(self) -> None:
        """Forget the appearance. How much it changes from frame to frame is kept."""
        self.vector, self.sightings, self.misfits = None, 0, 0

    def reach(self, stranger_distance: float) -> float:
        """How far a sighting may lie from the look and still show the same person."""
        if not self._steps:
            return stranger_distance
        return _JUMP * math.sqrt(max(self._step, _SMALLEST_STEP * stranger_distance) * stranger_distance)

    def check(self, vector: Vectors, is_clear: bool, stranger_distance: float) -> None:
        """Compare a sighting with the look, and count it if it is a misfit."""
        if self.vector is None:
            return
        distance, reach = 1 - float(vector @ self.vector), self.reach(stranger_distance)
        self.misfits = self.misfits + 1 if distance > reach else 0
        if is_clear:
            self._steps += 1
            self._step += (min(distance, reach) - self._step) / min(self._steps, _STEPS_AVERAGED)

    def add(self, vector: Vectors, time: float) -> None:
        """Take in a clear sighting. However rare the frames are, it makes at most half of the look."""
        self.sightings += 1
        if self.vector is not None:
            by_time = 1 - math.exp(min(self._time - time, 0) / _LOOK_SECONDS)
            weight = min(max(by_time, 1 / self.sightings), 0.5)
            vector = (1 - weight) * self.vector + weight * vector
        self.vector, self._time = vector / max(math.sqrt(vector @ vector), 1e-9), time


class Views:
    """How a named person has looked, as from the front and the side, and how the people beside them have."""

    def __init__(self) -> None:
        self._own: deque[Vectors] = deque(maxlen=_MAX_VIEWS)
        self._bystanders: deque[list[Vectors]] = deque(maxlen=_BYSTANDER_SAMPLES)  # a frame's looks each
        self._time = self._bystanders_time = -math.inf  # when each was last sampled

    def is_due(self, time: float) -> bool:
        """Whether it is time to `add` another frame."""
        return time - self._time >= _VIEW_SECONDS

    def add(self, look: Vectors, bystanders: list[Vectors], stranger_distance: float, time: float) -> None:
        """Take in one frame. The look is kept only if it shows something new. The oldest make room."""
        self._time = time
        if self.distance(look) > _NEW_VIEW * stranger_distance:
            self._own.append(look)
        if time - self._bystanders_time >= _BYSTANDER_SECONDS:
            self._bystanders.append(bystanders)
            self._bystanders_time = time

    def distance(self, look: Vectors) -> float:
        """To the person's closest view."""
        return _closest(list(self._own), look)

    def bystander_distance(self, look: Vectors) -> float:
        """To the closest look of anyone who was seen beside them, and so is surely someone else."""
        return _closest(list(chain.from_iterable(self._bystanders)), look)


def _closest(vectors: list[Vectors], look: Vectors) -> float:
    return 1 - float((np.array(vectors) @ look).max()) if vectors else math.inf
