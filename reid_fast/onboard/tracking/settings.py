"""What a user may change about a tracker."""

import math
from dataclasses import dataclass
from numbers import Real

from reid_fast.core.errors import ReidError

MAX_OFFSET = 15  # seconds by which two cameras' time offset may differ from the expected one


@dataclass(frozen=True)
class TrackerSettings:
    """Times are in seconds, so the same settings serve any frame rate. None of them depends on the model.

    Args:
        min_score: A box below this score may continue a track, but starts none. Lower finds faint people, and
            follows more things that are not people. It is on the detector's own scale.
        memory: How long someone who is out of sight keeps their id. Longer knows people who come back late, and
            gives a newcomer more people to be mistaken for.
        max_remembered: The most people out of sight who are kept. More costs time in every frame.
        max_gap: How long motion carries a track without a box. After that only `return_similarity` can bring it
            back. Longer bridges long occlusions, and lets a track pass to a lookalike nearby.
        confirm_time: How long a new track with boxes at `min_score` goes unreported. One with high scores is reported
            at once, and one that lies on someone else waits longer. Longer hides more false boxes, and shows faint
            people later. With 0, every new track is reported at once.
        motion_noise: A factor on how far people may stray from their predicted path. Raise it for sport or a jerky
            camera, at the price of more swaps between neighbours who look alike.
        appearance_weight: A factor on how much appearance counts against motion from frame to frame. Lower it where
            people look alike, as in uniform. Raise it where frames are far apart.
        return_similarity: How alike a new track and someone out of sight must look to be the same person. 0 is two
            people in this video, and 1 is identical pictures. Lower gives more people their old id, and more
            strangers someone else's.
        return_window: How long a new track may still turn out to be someone who has returned, and change to their
            id. Longer gets more good views of them. With 0, an id that was reported never changes in this way.
        compensate_camera: Whether to estimate the camera's motion from the frames. Turning it off saves a little time
            with a fixed camera, and loses tracks with one that moves.
        report_hidden: Whether someone who is behind another person is reported at their predicted place, for as long
            as that is sure. Such a track is marked as predicted, and has no row and no name.
    """

    min_score: float = 0.5
    memory: float = 120.0
    max_remembered: int = 500
    max_gap: float = 5.0
    confirm_time: float = 0.5
    motion_noise: float = 1.0
    appearance_weight: float = 1.0
    return_similarity: float = 0.41
    return_window: float = 5.0
    compensate_camera: bool = True
    report_hidden: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or math.isnan(value):
                raise ReidError(f"{name} is {value!r}. Give a number.")
            if float(value) < 0 and name != "min_score":
                raise ReidError(f"{name} is {value}. Give 0 or more.")
            if math.isinf(value) and name not in ("min_score", "memory"):
                raise ReidError(f"{name} is {value}. Give a finite number.")
