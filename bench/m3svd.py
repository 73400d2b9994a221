"""M3SVD's aligned pairs, made to look like two separate cameras, and scores against labelled people.

m3svd_people.csv is model-labelled: the single-camera tracker's boxes in the untouched thermal clips, whose identities
a vision-language model checked on contact sheets. It has a box every few frames, and none while a person is hidden.
"""

import csv
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import reid_fast
from reid_fast.core.geometry import areas_of, ious
from reid_fast.core.types import MODALITIES

LABELS = Path(__file__).with_name("m3svd_people.csv")
SIZE, THERMAL_SIZE = np.array([640, 480]), np.array([512, 384])
ZOOM, SHIFT, DELAY = 1.25, np.array([55, -25]), 0.4  # of the thermal stream, which also loses every third frame
FADE, ABSENCE = 0.5, 3.0  # seconds
PHOTOS = 4
SAME, OTHER = 0.3, 0.15  # a box is a person's from the first overlap with their label, and not theirs below the second
LONGEST_STEP = 12  # frames between two labelled boxes, beyond which the person was hidden


class Scene(NamedTuple):
    """A part of a clip. Frames count from 1."""

    clip: str
    people: str  # a letter for each who is enrolled
    first: int
    fade: int  # where the visible picture starts to go
    back: int  # where the clip goes on after the absence
    last: int
    side: int = 1  # to which the thermal camera's field of view is shifted: that where the people are


class Shot(NamedTuple):
    """One frame of one camera."""

    modality: str
    time: float  # on its camera's clock
    number: int  # in the clip, or 0 during the absence
    pixels: np.ndarray
    to_visible: np.ndarray  # the true 2x3 mapping


class Labels:
    def __init__(self, clip, file=LABELS):
        rows = defaultdict(list)
        with Path(file).open() as text:
            for row_clip, person, *numbers in csv.reader(text):
                if row_clip == clip:
                    rows[person].append([float(number) for number in numbers])
        self._rows = {person: np.array(own) for person, own in rows.items()}

    def box(self, person, number, if_hidden=False):
        """(1, 4) in the clip's pixels, or None."""
        frames, *sides = self._rows[person].T
        after = frames.searchsorted(number)
        if if_hidden:
            is_there = frames[0] - LONGEST_STEP <= number <= frames[-1] + LONGEST_STEP
        else:
            is_there = number in frames or (
                0 < after < len(frames) and frames[after] - frames[after - 1] <= LONGEST_STEP
            )
        return np.array([[np.interp(number, frames, side) for side in sides]]) if is_there else None


def moved(boxes, matrix):
    return (np.reshape(boxes, (-1, 2)) @ matrix[:, :2].T + matrix[:, 2]).reshape(-1, 4)


def shots(folder, scene, fades=True, absence=False, zoom=lambda time: ZOOM):
    """Both cameras' frames. The thermal one's zoom is a function of time."""
    found = []
    for modality in MODALITIES:
        video = reid_fast.read_video(folder / modality / f"{scene.clip}.mp4")
        frames = [frame for frame in video if scene.first <= frame.number <= scene.last]
        step = frames[1].time - frames[0].time
        dark = scene.fade + round(FADE / step)
        order = [(frame.number, frame.pixels) for frame in frames]
        if absence:  # the cameras look away, and the clip goes on where it would be, if it is that long
            nothing = [(0, np.zeros_like(order[0][1]))] * round(ABSENCE / step)
            order = [s for s in order if s[0] <= dark] + nothing + [s for s in order if s[0] >= scene.back]
        for place, (number, pixels) in enumerate(order):
            time = place * step
            if modality == "visible":
                light = np.clip((dark - number) * step / FADE, 0, 1) if fades else 1
                found.append(Shot(modality, time, number, cv2.convertScaleAbs(pixels, alpha=light), np.eye(2, 3)))
            elif time >= DELAY and place % 3 != 2:
                scale = SIZE[0] / THERMAL_SIZE[0] / zoom(time)
                shift = SIZE / 2 + SHIFT * (scene.side, 1) - scale * THERMAL_SIZE / 2
                matrix = np.column_stack([scale * np.eye(2), shift])
                warped = cv2.warpAffine(pixels, matrix, THERMAL_SIZE, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
                found.append(Shot(modality, time - DELAY, number, warped, matrix))
    return found


def in_step(all_shots, tracker):
    """In the order in which `reid-fast track` reads two files: by their times, and the offset found so far."""
    queues = [deque(shot for shot in all_shots if shot.modality == modality) for modality in MODALITIES]
    while any(queues):
        times = [queue[0].time if queue else np.inf for queue in queues]
        yield queues[int(times[1] + tracker.best_offset < times[0])].popleft()


def enrol(gallery, model, scene, labels, all_shots, detect):
    """Each person with a few visible crops from before the fade, where the detector was sure of them."""
    vectors = defaultdict(list)
    for shot in all_shots:
        if shot.modality == "visible" and 0 < shot.number < scene.fade:
            boxes, scores = detect(shot)
            for person in scene.people:
                label = labels.box(person, shot.number)
                overlaps = ious(label, boxes)[0] * (scores >= 0.5) if label is not None else []
                if np.max(overlaps, initial=0) > 0.5:
                    vectors[person].append((shot.pixels, boxes[[overlaps.argmax()]]))
    for person, seen in vectors.items():
        for place in np.linspace(0, len(seen) - 1, PHOTOS).astype(int):
            gallery.add(person, model.embed_boxes(*seen[place], "visible"), "visible")


def in_thermal(label, shot):
    """The part of a labelled box that the thermal camera sees, in the clip's pixels; None if that is under half."""
    if label is None:
        return None
    x1, y1, x2, y2 = moved([0, 0, *THERMAL_SIZE], shot.to_visible)[0]
    inside = label.clip([x1, y1, x1, y1], [x2, y2, x2, y2])
    return inside if areas_of(inside)[0] > areas_of(label)[0] / 2 else None


@dataclass
class Names:
    """Counts over the thermal frames after the visible picture is gone, with each person counted in each frame."""

    present: int = 0
    boxed: int = 0  # of those present, the ones who have a track
    right: int = 0
    wrong: int = 0
    first_present: dict = field(default_factory=dict)  # by person, the time
    first_right: dict = field(default_factory=dict)

    def add(self, shot, labels, people, named_boxes):
        """`named_boxes` has each thermal track's name, or None, and box."""
        names = [name for name, _ in named_boxes]
        boxes = moved([box for _, box in named_boxes], shot.to_visible)
        for person in people:
            own = boxes[[name == person for name in names]] if names else boxes
            somewhere = labels.box(person, shot.number, if_hidden=True)
            self.wrong += len(own) if somewhere is None else int((ious(somewhere, own) < OTHER).sum())
            label = in_thermal(labels.box(person, shot.number), shot)
            if label is not None:
                self.present += 1
                self.first_present.setdefault(person, shot.time)
                self.boxed += bool((ious(label, boxes) >= SAME).any())
                if (ious(label, own) >= SAME).any():
                    self.right += 1
                    self.first_right.setdefault(person, shot.time)

    def found_within(self, seconds):
        return sum(time - self.first_present[person] <= seconds for person, time in self.first_right.items())


def mapping_errors(shot, labels, people, alignment):
    """For each labelled person in this thermal frame: how far off the mapping puts their centre, in their widths."""
    errors = []
    for person in people:
        label = labels.box(person, shot.number)
        if in_thermal(label, shot) is not None:
            mapped = alignment.to_visible(moved(label, cv2.invertAffineTransform(shot.to_visible)))
            errors.append(np.hypot(*(mapped - label).reshape(2, 2).mean(axis=0)) / (label[0, 2] - label[0, 0]))
    return errors


class Outcome(NamedTuple):
    names: Names
    looks_alone: Names  # the thermal camera by itself, with the same gallery
    best_guess: Names  # the same, where each name goes to the track that scores highest for it
    errors: list  # (time, errors) for each thermal frame with a mapping, up to the fade
    in_view: float | None  # when both cameras had first shown an enrolled person to their detectors
    offset: float | None
    bases: dict


def follow(model, gallery, scene, labels, all_shots, detect, dark):
    """Track the shots with two cameras and with the thermal one alone. Names count after frame `dark`."""
    both, alone = reid_fast.TwoCameraTracker(model, gallery), reid_fast.Tracker(model, gallery)
    names, looks_alone, best_guess = Names(), Names(), Names()
    errors, detected, offset, bases = [], defaultdict(dict), None, defaultdict(int)
    for shot in in_step(all_shots, both):
        boxes, scores = detect(shot)
        tracks = both.update(shot.pixels, boxes, shot.modality, shot.time, scores)
        offset = both.alignment.time_offset if both.alignment else offset
        for person in scene.people:
            label = labels.box(person, shot.number)
            if label is not None and (ious(label, moved(boxes[scores >= 0.5], shot.to_visible)) >= SAME).any():
                detected[person, shot.number][shot.modality] = shot.time
        if shot.modality == "visible":
            continue
        lone_tracks = alone.update(shot.pixels, boxes, "infrared", shot.time, scores)
        if shot.number > dark:
            seen = [track for track in tracks if track.infrared_box]
            names.add(shot, labels, scene.people, [(track.name, track.infrared_box) for track in seen])
            looks_alone.add(shot, labels, scene.people, [(track.name, track.box) for track in lone_tracks])
            best_guess.add(shot, labels, scene.people, _best_guesses(lone_tracks))
            for track in seen:
                bases[track.basis] += 1
        elif both.alignment:
            errors.append((shot.time, mapping_errors(shot, labels, scene.people, both.alignment)))
    in_view = min((max(times.values()) for times in detected.values() if len(times) == 2), default=None)
    return Outcome(names, looks_alone, best_guess, errors, in_view, offset, dict(bases))


def _best_guesses(tracks):
    best = {track.nearest: track for track in sorted(tracks, key=lambda track: track.score or -1)}
    return [(track.nearest if best[track.nearest] is track else None, track.box) for track in tracks]
