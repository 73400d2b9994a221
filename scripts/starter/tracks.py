"""Model-labelled tracks in M3SVD's thermal clips, from the boxes that scripts/thermal_set.py gives once a second."""

import json
from collections import defaultdict
from itertools import islice, pairwise
from typing import NamedTuple

import av
import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

LABEL_STEP, FLOW_STEP = 30, 5  # frames
LINK_IOU = 0.4
LEAST_HEIGHT = 40  # pixels
MOST_OVERLAP = 0.15  # the IoU with anyone else


class Crop(NamedTuple):
    frame: int
    pixels: np.ndarray  # one channel of uint8


def read_tracks(clips, labels):
    """Each track's crops, by a name that starts with its clip's.

    Args:
        clips: M3SVD's folder of thermal clips.
        labels: A COCO file of boxes in some of them.
    """
    coco = json.loads(labels.read_text())
    people = defaultdict(list)
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        if not annotation["iscrowd"]:
            people[annotation["image_id"]].append((x, y, x + width, y + height))
    boxes = defaultdict(dict)
    for image in coco["images"]:
        clip, _, frame = image["file_name"].removesuffix(".png").rpartition("_")
        if int(frame) % LABEL_STEP == 0:
            boxes[clip][int(frame)] = np.float32(people[image["id"]]).reshape(-1, 4)
    return {
        f"{clip}-{number:03}": track
        for clip in sorted(boxes)
        for number, track in enumerate(_tracks_in(clips / f"{clip}.mp4", boxes[clip]))
    }


def _tracks_in(clip, boxes):
    """A box continues a track if optical flow carries that track's last box onto it."""
    with av.open(str(clip)) as video:
        frames = [frame.to_ndarray(format="gray") for frame in islice(video.decode(video=0), 0, None, FLOW_STEP)]
    tracks, open_tracks = [], {}
    for start, end in pairwise(sorted(boxes)):
        continued = {}
        if len(boxes[start]) and len(boxes[end]):
            between = frames[start // FLOW_STEP : end // FLOW_STEP + 1]
            paths = _carried(boxes[start], between)
            overlaps = _iou(paths[-1], boxes[end])
            for old, new in zip(*linear_sum_assignment(-overlaps), strict=True):
                if overlaps[old, new] < LINK_IOU:
                    continue
                if old not in open_tracks:
                    tracks.append([])
                continued[new] = track = open_tracks.get(old, tracks[-1])
                drift = boxes[end][new] - paths[-1, old]
                for step in range(old in open_tracks, len(between)):
                    box = paths[step, old] + drift * step / (len(between) - 1)
                    if _is_clear(box, np.delete(paths[step], old, axis=0), between[step].shape):
                        left, top, right, bottom = np.maximum(box, 0).round().astype(int)
                        pixels = between[step][top:bottom, left:right].copy()
                        track.append(Crop(start + step * FLOW_STEP, pixels))
        open_tracks = continued
    return [track for track in tracks if track]


def _carried(boxes, frames):
    """(frame, box, 4): each box moved by the median flow of a grid on the person's trunk."""
    grid = np.stack(np.meshgrid(np.linspace(0.3, 0.7, 3), np.linspace(0.08, 0.55, 4)), axis=2).reshape(-1, 2)
    path = [boxes]
    for earlier, later in pairwise(frames):
        corner, size = path[-1][:, None, :2], path[-1][:, None, 2:] - path[-1][:, None, :2]
        points = (corner + grid * size).astype(np.float32)
        moved = cv2.calcOpticalFlowPyrLK(earlier, later, points.reshape(-1, 1, 2), None, winSize=(13, 13))[0]
        path.append(path[-1] + np.tile(np.median(moved.reshape(points.shape) - points, axis=1), 2))
    return np.array(path)


def _is_clear(box, others, shape):
    """Large enough, upright, inside the frame and apart from everyone else."""
    width, height = box[2:] - box[:2]
    is_inside = box[0] > 0 and box[2] < shape[1] - 1 and box[1] > -2
    is_apart = _iou(box[None], others).max(initial=0) <= MOST_OVERLAP
    return height >= LEAST_HEIGHT and 1.5 * width < height < 6 * width and is_inside and is_apart


def _iou(first, second):
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    common = np.maximum(sides, 0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return common / (areas[0][:, None] + areas[1] - common)
