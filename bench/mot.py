"""Tracking a clip, with and without re-identification, and scoring it with TrackEval."""

from collections import Counter

import cv2
import numpy as np

import reid_fast
from reid_fast.onboard.detection.mot import MotFile
from reid_fast.onboard.tracking.motion import Association, CameraMotion
from reid_fast.onboard.video.sources import find_source


def overlaps(a, b):
    """Intersection over union, of every box in `a` with every box in `b`."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clip(0).prod(axis=2)
    return shared / ((a[:, 2:] - a[:, :2]).prod(axis=1)[:, None] + (b[:, 2:] - b[:, :2]).prod(axis=1) - shared)


def read_clip(folder, fps, shaken):
    """Per frame: time, pixels, detections, their scores, and the true boxes that count with their identities.

    Shaken, the picture pans by up to 60 pixels, turns by 3 degrees, zooms by 8% and jitters by 8 pixels a frame.
    """
    detections, truth = MotFile(folder / "det.txt"), np.loadtxt(folder / "gt.txt", delimiter=",")
    truth[:, 2:4] -= 1  # the format counts pixels from 1
    rng, frames = np.random.default_rng(0), []
    for frame in find_source(str(folder / "video.mp4"), fps).read():
        pixels, (boxes, scores), own = frame.pixels(), detections(frame.number), truth[truth[:, 0] == frame.number]
        true_boxes, (height, width) = np.hstack([own[:, 2:4], own[:, 2:4] + own[:, 4:6]]), pixels.shape[:2]
        if shaken:
            waves = np.sin(frame.time * np.array([0.9, 0.6, 0.7, 0.4]))
            motion = cv2.getRotationMatrix2D((width / 2, height / 2), 3 * waves[2], 1 + 0.08 * waves[3])
            motion[:, 2] += (60, 30) * waves[:2] + rng.normal(0, 8, 2)
            pixels = cv2.warpAffine(pixels, motion, (width, height))
            boxes, true_boxes = _moved(boxes, motion), _moved(true_boxes, motion)
        seen, true_seen = (_in_view(x, width, height) for x in (boxes, true_boxes))
        counted = own[true_seen, 6] > 0
        frames.append(
            (frame.time, pixels, boxes[seen], scores[seen], true_boxes[true_seen][counted], own[true_seen, 1][counted])
        )
    return frames


def _moved(boxes, motion):
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ motion[:, :2].T + motion[:, 2]
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2 * np.hypot(*motion[0, :2])
    return np.hstack([centres - halves, centres + halves])


def _in_view(boxes, width, height):
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((centres >= 0) & (centres < (width, height))).all(axis=1)


def with_appearance(frames, model, min_score, **settings):
    """Per frame, each tracked row's id."""
    tracker, modality = reid_fast.Tracker(model, min_score=min_score, **settings), model.modalities[0]
    return [{t.row: t.id for t in tracker.update(f[1], f[2], modality, f[0], f[3])} for f in frames]


def by_motion(frames, min_score, compensated=True, frames_kept=30, min_overlap=0.05, wait=2):
    """The tracker's own first two stages, with the settings that suit them alone. A tracklet is reported once it has
    lasted for more than `wait` frames."""
    camera, association, ages, tracks = CameraMotion(), Association(frames_kept, min_overlap), Counter(), []
    for _, pixels, boxes, scores, *_ in frames:
        found = association.update(boxes, scores >= min_score, camera.update(pixels, boxes) if compensated else None)
        ages.update(found.values())
        tracks.append({row: tracklet for row, tracklet in found.items() if ages[tracklet] > wait})
    return tracks


def score(frames, tracks):
    """IDF1, identity switches and MOTA."""
    from trackeval.metrics import CLEAR, Identity

    data = {"num_timesteps": len(frames)}
    for side, ids in (("gt", [f[5] for f in frames]), ("tracker", [list(t.values()) for t in tracks])):
        every = np.concatenate(ids)
        data |= {f"{side}_ids": [np.searchsorted(np.unique(every), x) for x in ids]}
        data |= {f"num_{side}_ids": len(np.unique(every)), f"num_{side}_dets": len(every)}
    data["similarity_scores"] = [overlaps(f[4], f[2][list(t)]) for f, t in zip(frames, tracks, strict=True)]
    clear, identity = (metric({"PRINT_CONFIG": False}).eval_sequence(data) for metric in (CLEAR, Identity))
    return {
        "IDF1": round(100 * identity["IDF1"], 1),
        "Switches": int(clear["IDSW"]),
        "MOTA": round(100 * clear["MOTA"], 1),
    }
