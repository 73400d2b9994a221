"""Scoring a person detector on labelled frames, by COCO's rules at an IoU of 0.5."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.geometry import areas_of, intersections, ious
from reid_fast.core.progress import progress
from reid_fast.core.types import Boxes, Pixels
from reid_fast.data.labelled_frames import LabelledFrame

Scores = NDArray[np.float64]
Mask = NDArray[np.bool_]

_MATCH_IOU = 0.5
_NEARLY_BEST = 0.98  # as a share of the highest F1


@dataclass(frozen=True)
class DetectionMetrics:
    """The boxes that count, best first.

    Args:
        scores: Each box's score.
        is_person: Whether it is the first match of a labelled person.
        is_in_empty_frame: Whether its frame has no labelled person.
        people: How many are labelled.
        empty_frames: How many frames have none.
    """

    scores: Scores
    is_person: Mask
    is_in_empty_frame: Mask
    people: int
    empty_frames: int

    @property
    def ap50(self) -> float:
        """The mean, over 101 recalls, of the best precision at that recall or a higher one."""
        found = np.cumsum(self.is_person)
        precisions = np.append(found / np.arange(1, len(found) + 1), 0)
        best_from_here = np.maximum.accumulate(precisions[::-1])[::-1]
        return float(best_from_here[np.searchsorted(found / max(self.people, 1), np.linspace(0, 1, 101))].mean())

    def recall(self, min_score: float) -> float:
        return float(self.is_person[self.scores >= min_score].sum() / max(self.people, 1))

    def precision(self, min_score: float) -> float:
        kept = self.is_person[self.scores >= min_score]
        return float(kept.sum() / max(len(kept), 1))

    def false_per_empty_frame(self, min_score: float) -> float:
        return float(self.is_in_empty_frame[self.scores >= min_score].sum() / max(self.empty_frames, 1))

    def best_threshold(self) -> float:
        """The middle of the scores at which F1 is nearly at its highest. There has to be a box."""
        f1 = 2 * np.cumsum(self.is_person) / (np.arange(1, len(self.scores) + 1) + self.people)
        return float(np.median(self.scores[f1 >= _NEARLY_BEST * f1.max()]))

    def __str__(self) -> str:
        return (
            f"AP50 {100 * self.ap50:.1f}. At a score of 0.5 it finds {self.recall(0.5):.0%} of {self.people:,} people, "
            f"and {self.precision(0.5):.0%} of its boxes are people."
        )


def score_detector(
    detect: Callable[[Pixels], tuple[Boxes, Scores]], frames: Sequence[LabelledFrame]
) -> DetectionMetrics:
    """Run a detector on labelled frames.

    Args:
        detect: Gives a picture's boxes and scores, best first, as `Detector` does.
        frames: The pictures and their labels.
    """
    rows = [np.zeros((0, 3))]
    with progress("Scoring the detector", len(frames)) as report:
        for done, frame in enumerate(frames, 1):
            picture, people, ignored = frame.load()
            boxes, scores = detect(picture)
            is_person, counts = match(boxes, people, ignored)
            rows.append(np.column_stack([scores, is_person, np.full(len(scores), not len(people))])[counts])
            report(done, "")
    table = np.vstack(rows)
    scores, is_person, is_in_empty_frame = table[np.argsort(-table[:, 0], kind="stable")].T
    counts_of_people = [len(frame.people) for frame in frames]
    return DetectionMetrics(
        scores, is_person > 0, is_in_empty_frame > 0, sum(counts_of_people), counts_of_people.count(0)
    )


def match(boxes: Boxes, people: Boxes, ignored: Boxes) -> tuple[Mask, Mask]:
    """Which of one frame's `boxes` are people, and which count. Each takes the nearest of the `people` who are left,
    best box first. One that gets nobody does not count if half of it lies in an `ignored` region.
    """
    overlaps = ious(boxes, people)
    is_person = np.zeros(len(boxes), bool)
    for index in np.flatnonzero((overlaps >= _MATCH_IOU).any(axis=1)):
        nearest = overlaps[index].argmax()
        if overlaps[index, nearest] >= _MATCH_IOU:
            is_person[index], overlaps[:, nearest] = True, 0
    is_ignored = (intersections(boxes, ignored) >= _MATCH_IOU * areas_of(boxes)[:, None]).any(axis=1)
    return is_person, is_person | ~is_ignored
