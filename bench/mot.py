"""MOTChallenge clips as arrays, our tracker on them, and TrackEval's scores.

A clip is decoded and embedded once. Every tracker then gets the same boxes and embeddings.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from reid_fast import TrackerSettings
from reid_fast.core.geometry import ious
from reid_fast.onboard.tracking.appearance import drawn_figures
from reid_fast.onboard.tracking.association import Association
from reid_fast.onboard.tracking.camera_motion import CameraMotion
from reid_fast.onboard.tracking.colours import Descriptor, colour_signatures
from reid_fast.onboard.tracking.observations import UsualScore, observe, steadied
from reid_fast.onboard.tracking.tracker import within_frame
from reid_fast.onboard.video.sources import find_source

COLOURS = "colour signatures"
DISTRACTORS = (2, 7, 8, 12)  # MOT16's classes that count neither way, such as reflections


class Truth(NamedTuple):
    boxes: np.ndarray
    ids: np.ndarray
    counted: np.ndarray
    distractor: np.ndarray


class Shot(NamedTuple):
    """One frame of a clip."""

    time: float
    size: tuple
    camera_motion: np.ndarray | None
    boxes: np.ndarray
    scores: np.ndarray
    ids: np.ndarray  # of the boxes, where they are the true ones
    vectors: dict  # by the name of the model, and under COLOURS
    truth: Truth

    def only(self, rows):
        vectors = {name: values[rows] for name, values in self.vectors.items()}
        return self._replace(boxes=self.boxes[rows], scores=self.scores[rows], ids=self.ids[rows], vectors=vectors)


def _read_table(path):
    table = np.loadtxt(path, delimiter=",")
    table[:, 2:4] -= 1  # the format counts pixels from 1
    return table


def _corners(rows):
    return np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])


def read_truth(path, scale=1):
    """A function from a frame's number to its `Truth`, for the video at `scale` times its size."""
    table = _read_table(path)
    has_classes = table.shape[1] == 9

    def truth_of(number):
        rows = table[table[:, 0] == number]
        classes = rows[:, 7] if has_classes else np.ones(len(rows))
        counted = (rows[:, 6] > 0) & (classes == 1)
        return Truth(scale * _corners(rows), rows[:, 1], counted, np.isin(classes, DISTRACTORS))

    return truth_of


def read_clip(folder, models, boxes_file="det.txt", rate=None, shaken=False, start=0.0):
    """The shots of a clip at its own rate, and thinned to `rate` frames a second. Shaken, only the second are made.

    Frames before `start`, in seconds, are left out.
    """
    detections, truths = _read_table(folder / boxes_file), read_truth(folder / "gt.txt")
    full, thinned, cameras, rng = [], [], (CameraMotion(), CameraMotion()), np.random.default_rng(0)
    for frame in find_source(str(folder / "video.mp4")).read():
        is_due = rate is not None and frame.time - start >= len(thinned) / rate - 1e-3
        if frame.time < start or (shaken and not is_due):
            continue
        pixels = frame.pixels()
        size = pixels.shape[:2]
        found, truth = detections[detections[:, 0] == frame.number], truths(frame.number)
        boxes = _corners(found)
        if shaken:
            motion = _shake(frame.time, size, rng)
            pixels = cv2.warpAffine(pixels, motion, size[::-1])
            boxes, truth = _moved(boxes, motion), truth._replace(boxes=_moved(truth.boxes, motion))
        rows, clipped = within_frame(boxes, size)
        vectors = {name: model.embed_boxes(pixels, clipped, "visible") for name, model in models.items()}
        vectors[COLOURS] = colour_signatures(pixels, clipped)
        shot = Shot(frame.time, size, None, boxes[rows], found[rows, 6], found[rows, 1], vectors, truth)
        if not shaken:
            full.append(shot._replace(camera_motion=cameras[0].update(pixels, clipped)))
        if is_due:
            thinned.append(shot._replace(camera_motion=cameras[1].update(pixels, clipped)))
    return full, thinned


def _shake(time, size, rng):
    """A pan of up to 60 pixels, a turn of 3 degrees, a zoom of 8% and a jitter of 8 pixels."""
    waves = np.sin(time * np.array([0.9, 0.6, 0.7, 0.4]))
    motion = cv2.getRotationMatrix2D((size[1] / 2, size[0] / 2), 3 * waves[2], 1 + 0.08 * waves[3])
    motion[:, 2] += (60, 30) * waves[:2] + rng.normal(0, 8, 2)
    return motion


def _moved(boxes, motion):
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ motion[:, :2].T + motion[:, 2]
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2 * np.hypot(*motion[0, :2])
    return np.hstack([centres - halves, centres + halves])


def follow(shots, model, figures, every=1, **changes):
    """What `Tracker` does with these shots and the vectors of the named `model`: each shot's ids, boxes and rows.

    The detector runs on one shot in `every`. Predicted boxes come last, and have no rows.
    """
    settings = TrackerSettings(**changes)
    descriptor = Descriptor(drawn_figures("visible"), figures)
    association, usual_score = Association(settings, descriptor.figures), UsualScore(settings.min_score)
    for number, shot in enumerate(shots):
        association.advance(shot.time, shot.camera_motion if settings.compensate_camera else None)
        if number % every:
            (ids, boxes), rows = association.predictions(), np.empty(0, int)
        else:
            clipped = within_frame(shot.boxes, shot.size)[1]
            observations = observe(clipped, shot.scores, settings.min_score, shot.size, usual_score.update(shot.scores))
            described = descriptor(shot.vectors[model], shot.vectors[COLOURS])
            ids, rows, estimates, *_ = association.match(observations, described.__getitem__)
            boxes = steadied(shot.boxes[rows], estimates, observations, rows)
        if settings.report_hidden:
            ids, boxes = map(np.concatenate, zip((ids, boxes), association.hidden(), strict=True))
        yield ids, boxes, rows


def ours(shots, model, figures, **changes):
    """Each shot's ids and boxes."""
    return [(ids, boxes) for ids, boxes, _ in follow(shots, model, figures, **changes)]


def score(shots, tracks, same_person=None):
    return score_against([shot.truth for shot in shots], tracks, same_person)


def score_against(truths, tracks, same_person=None):
    """HOTA, IDF1 and identity switches. `same_person` maps true ids to the id under which they are to be scored."""
    from trackeval.metrics import CLEAR, HOTA, Identity

    true_ids, ids, similarities = [], [], []
    for truth, (track_ids, boxes) in zip(truths, tracks, strict=True):
        similarity = ious(truth.boxes, boxes)
        # As in TrackEval's MotChallenge2DBox, a box that is matched to a distractor is taken out.
        close = np.where(similarity >= 0.5, similarity, 0)
        rows, columns = linear_sum_assignment(close, maximize=True)
        excused = columns[(close[rows, columns] > 0) & truth.distractor[rows]]
        true_ids.append([(same_person or {}).get(each, each) for each in truth.ids[truth.counted]])
        ids.append(np.delete(track_ids, excused))
        similarities.append(np.delete(similarity[truth.counted], excused, axis=1))

    data = {"num_timesteps": len(truths), "similarity_scores": similarities}
    for side, per_shot in (("gt", true_ids), ("tracker", ids)):
        every = np.concatenate(per_shot)
        distinct = np.unique(every)
        data[f"{side}_ids"] = [np.searchsorted(distinct, each) for each in per_shot]
        data |= {f"num_{side}_ids": len(distinct), f"num_{side}_dets": len(every)}
    clear, identity = (metric({"PRINT_CONFIG": False}).eval_sequence(data) for metric in (CLEAR, Identity))
    return np.array([100 * HOTA().eval_sequence(data)["HOTA"].mean(), 100 * identity["IDF1"], clear["IDSW"]])
