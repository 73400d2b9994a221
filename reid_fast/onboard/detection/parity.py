"""Whether a detector in fp16 or int8 finds the people that it finds in fp32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.formats.bundle import Precision
from reid_fast.onboard.detection.boxes import TOLERANCES, Detections, confident_people, twin_overlaps

MIN_PEOPLE = 8
MIN_SHARE_WITH_TWINS = 0.95


class DetectorParity(NamedTuple):
    """The outcome of a comparison.

    Args:
        precision: The one that was compared with fp32.
        frames: How many were looked at.
        people: How many fp32 is confident of.
        lost: Those of them who have no twin in the lower precision.
        added: Those whom the lower precision is confident of, and who have no twin in fp32.
        mean_iou: Of fp32's people with their twins.
    """

    precision: Precision
    frames: int
    people: int
    lost: int
    added: int
    mean_iou: float

    @property
    def passed(self) -> bool:
        return self.lost + self.added <= (1 - MIN_SHARE_WITH_TWINS) * self.people

    def __str__(self) -> str:
        return (
            f"{self.precision} finds {self.people - self.lost} of fp32's {self.people} people in {self.frames} frames, "
            f"with a mean IoU of {self.mean_iou:.3f}, and {self.added} others"
        )


def require_people(exact: Sequence[Detections], precision: Precision) -> None:
    """Raises unless these frames show enough people to judge a precision by."""
    count = sum(len(confident_people(found, TOLERANCES[precision]).scores) for found in exact)
    if count < MIN_PEOPLE:
        raise ReidError(
            f"The detector finds {count} people in the {len(exact)} frames that are to check {precision}, and it takes "
            f"{MIN_PEOPLE}. Give --data footage in which people are in view most of the time."
        )


def require_same_people(
    exact: Sequence[Detections], fast: Sequence[Detections], precision: Precision
) -> DetectorParity:
    """Raises if too many people are lost or added.

    Args:
        exact: Each frame's boxes in fp32, before suppression.
        fast: The same in `precision`.
        precision: It decides how near a twin has to be.
    """
    require_people(exact, precision)
    tolerance, frames = TOLERANCES[precision], list(zip(exact, fast, strict=True))
    of_exact = np.concatenate([twin_overlaps(one, other, tolerance) for one, other in frames])
    of_fast = np.concatenate([twin_overlaps(other, one, tolerance) for one, other in frames])
    lost, added = (int((overlaps < tolerance.iou).sum()) for overlaps in (of_exact, of_fast))
    twins = of_exact[of_exact >= tolerance.iou]
    mean_iou = float(twins.mean()) if len(twins) else 0.0
    parity = DetectorParity(precision, len(frames), len(of_exact), lost, added, mean_iou)
    if not parity.passed:
        remedy = "Try --fp16" if precision == "int8" else "Leave out --fp16"
        raise ReidError(
            f"Parity failed: {parity}. At most {1 - MIN_SHARE_WITH_TWINS:.0%} may be lost or added. {remedy}."
        )
    return parity
