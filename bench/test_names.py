"""Whether names are right: in real clips with true boxes, and for single crops from cameras that were not calibrated.

Every box is embedded once. The tracker then gets those vectors back, so that many galleries can be tried.
"""

import copy
import time
from collections import Counter
from dataclasses import dataclass

import av
import numpy as np
import pytest

import reid_fast
from reid_fast.data.frames import clip_boxes
from reid_fast.data.layouts import read_dataset
from reid_fast.evaluation.calibration import Embedded, calibrate, calibrate_vectors
from reid_fast.evaluation.protocols import embed_samples, samples_of
from reid_fast.onboard.tracking.naming import Namer, Sighting
from tests.doubles import ColourModel

RATE, ENROLLED, PICTURES, DRAWS = 0.01, 3, 4, 12
MIN_HEIGHT = 48  # pixels: a lower box is not clear, and calibrations made here name none
STILL = np.eye(2, 3)
# PETS09's ground truth gives a new number to someone who returns. These are model-labelled as the same person.
PETS_RETURNS = {19: 1, 13: 2, 11: 3, 12: 4, 9: 5, 10: 6, 14: 8, 15: 8, 18: 8}
CLIPS = {  # the video, its true boxes, its frames a second and its modality
    "mot16_09": ("mot16_09/video.mp4", "mot16_09/gt.txt", 30, "visible"),
    "pets09": ("pets09/video.mp4", "pets09/gt.txt", 7, "visible"),
    "m3svd_steps, visible": ("m3svd_steps/visible.mp4", "m3svd_steps/boxes.txt", 30, "visible"),
    "m3svd_steps, thermal": ("m3svd_steps/infrared.mp4", "m3svd_steps/boxes.txt", 30, "infrared"),
}


@dataclass
class Clip:
    """The arrays have a row for each true box, in order of time."""

    modality: str
    blank: np.ndarray  # a frame of the video's size
    times: np.ndarray
    people: np.ndarray
    boxes: np.ndarray
    vectors: np.ndarray
    clear: np.ndarray  # at least MIN_HEIGHT high, no sliver, and at most 15% behind anyone or 30% behind anything

    def frames(self):
        return np.split(np.arange(len(self.times)), np.flatnonzero(np.diff(self.times)) + 1)


def read_clip(folder, name, model):
    video, labels, fps, modality = CLIPS[name]
    truth = np.loadtxt(folder / labels, delimiter=",")
    truth, rows = truth[truth[:, 6] > 0], []
    with av.open(folder / video) as container:
        for number, frame in enumerate(container.decode(video=0), 1):
            own, pixels = truth[truth[:, 0] == number], frame.to_ndarray(format="rgb24")
            rects, inside = clip_boxes(np.hstack([own[:, 2:4], own[:, 2:4] + own[:, 4:6]]), *pixels.shape[:2])
            own, boxes = own[inside], np.hstack([rects[:, :2], rects[:, :2] + rects[:, 2:]]).astype(float)
            clear = (rects[:, 3] >= MIN_HEIGHT) & (5 * rects[:, 2] > rects[:, 3]) & (covered(boxes) <= 0.15)
            clear &= own[:, 8] >= 0.7 if name.startswith("mot16") else True
            people = [PETS_RETURNS.get(k, k) if name == "pets09" else k for k in own[:, 1].astype(int)]
            vectors = model.embed_boxes(pixels, boxes, modality)
            rows += zip([number / fps] * len(own), people, boxes, vectors, clear, strict=True)
    return Clip(modality, np.zeros_like(pixels), *map(np.array, zip(*rows, strict=True)))


def covered(boxes):
    """The share of each box that is behind those which reach lower in the picture."""
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    in_front = (boxes[:, 3] >= boxes[:, 3, None]) & ~np.eye(len(boxes), dtype=bool)
    return (sides.clip(0).prod(axis=2) * in_front).sum(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


class Replay:
    """Stands in for a model, and gives each box of a frame the vector that `step` was handed for it."""

    def __init__(self, model):
        self.model, self.vectors = model, {}

    def __getattr__(self, name):
        return getattr(self.model, name)

    def embed_boxes(self, frame, boxes, *settings):
        return np.array([self.vectors[box.tobytes()] for box in boxes], np.float32).reshape(-1, self.dimension)

    def step(self, tracker, clip, rows, vectors):
        """The name on each of a frame's boxes, as a number, or -1."""
        self.vectors = {box.tobytes(): vector for box, vector in zip(clip.boxes[rows], vectors, strict=True)}
        tracks = tracker.update(clip.blank, clip.boxes[rows], clip.modality, clip.times[rows[0]], camera_motion=STILL)
        names = np.full(len(rows), -1)
        names[[track.row for track in tracks]] = [int(track.name or -1) for track in tracks]
        return names


def calibration_from(clip, enrolled, rng):
    """From 16 boxes each of the clip's other people."""
    rows = [np.flatnonzero(clip.people == person) for person in np.setdiff1d(clip.people, enrolled)]
    vectors = np.array([clip.vectors[rng.choice(own, 16, replace=False)] for own in rows if len(own) >= 16])
    embedded = Embedded(clip.modality, np.arange(len(vectors)), vectors)
    return calibrate_vectors([embedded], RATE, {clip.modality: MIN_HEIGHT})


def frames_on_a_stranger(tracker, clip, upcoming, person, stranger_rows):
    """For how many of the next frames `person`'s box keeps its name, when it shows the stranger from now on."""
    replay, kept = tracker.model, 0
    tracker = copy.deepcopy(
        tracker, {id(shared): shared for shared in (replay, tracker.gallery, tracker.gallery.snapshot())}
    )
    for rows, stranger in zip(upcoming, stranger_rows, strict=False):
        taken = clip.people[rows] == person
        vectors = np.where(taken[:, None], clip.vectors[stranger], clip.vectors[rows])
        kept += (replay.step(tracker, clip, rows, vectors)[taken] == person).sum()
    return kept


def track_with_names(gallery, clip, enrolled, rng):
    """Counts of one pass through a clip. Now and then, in a copy of the tracker, a stranger takes a named box."""
    replay, frames, counts = Replay(gallery.model), clip.frames(), Counter()
    tracker, names = reid_fast.Tracker(replay, gallery), np.full(len(clip.people), -1)
    known, trials = np.isin(clip.people, enrolled), rng.integers(len(frames) - 5, size=15)
    for number, rows in enumerate(frames):
        names[rows] = replay.step(tracker, clip, rows, clip.vectors[rows])
        named = rows[(names[rows] == clip.people[rows]) & clip.clear[rows]]
        if number in trials and len(named):
            first = rng.choice(np.flatnonzero(clip.clear & ~known))
            stranger_rows = first + np.flatnonzero(clip.people[first:] == clip.people[first])
            upcoming, person = frames[number + 1 : number + 16], clip.people[rng.choice(named)]
            counts.update(taken=1, kept=int(frames_on_a_stranger(tracker, clip, upcoming, person, stranger_rows) > 2))
    is_named, is_right = names >= 0, names == clip.people
    counts.update(named=is_named.sum(), wrong=(is_named & ~is_right).sum())
    counts.update(clear=(known & clip.clear).sum(), found=(is_right & clip.clear).sum())
    counts.update(strangers=(~known).sum(), false=(is_named & ~known).sum())
    return counts


def names_in_clip(model, clip, calibration, enrolment, folder, draws=DRAWS, candidates=None):
    """A table's cells. With no `calibration`, each gallery gets one from the clip's other people."""
    rng, counts = np.random.default_rng(0), Counter()
    often_clear = [
        p for p, count in Counter(clip.people[clip.clear]).items() if count >= min(40, len(clip.frames()) / 4)
    ]
    for draw in range(draws):
        enrolled = rng.choice(candidates or often_clear, ENROLLED, replace=False)
        with reid_fast.Gallery(folder / f"{enrolment}-{bool(calibration)}-{draw}.db", model) as gallery:
            for person in enrolled:
                own = np.flatnonzero((clip.people == person) & clip.clear)
                pool = own if enrolment == "any time" else own[clip.times[own] <= clip.times[own[0]] + 1]
                gallery.add(str(person), clip.vectors[rng.permutation(pool)[:PICTURES]], clip.modality)
            gallery.set_calibration(calibration or calibration_from(clip, enrolled, rng))
            counts.update(track_with_names(gallery, clip, enrolled, rng))
    return {
        "Names wrong": f"{counts['wrong'] / max(counts['named'], 1):.1%}",
        "Clear boxes named": f"{counts['found'] / counts['clear']:.0%}",
        "Strangers' boxes named": f"{counts['false'] / counts['strangers']:.2%}",
        "Name kept over 2 frames by a stranger": f"{counts['kept']} of {counts['taken']}",
    }


def home_calibration(subject, model):
    """From the test people of the model's own data set."""
    calibration = calibrate(model, samples_of(subject.dataset.protocols), RATE)
    if len(model.modalities) > len(calibration.min_height) or RATE * calibration.pairs[0].comparisons < ENROLLED:
        pytest.skip("needs a data set with 18 test people or more")
    return calibration


@pytest.mark.parametrize("name", CLIPS)
def test_names_in_clips(subject, clips, tmp_path, record, name):
    model = subject.engine("int8")
    if CLIPS[name][3] not in model.modalities:
        pytest.skip("needs a model of that modality")
    clip = read_clip(clips / "video", name, model)
    calibrations = {"other cameras": home_calibration(subject, model)} | ({"the clip": None} if "mot16" in name else {})
    for source, calibration in calibrations.items():
        for enrolment in ("first second", "any time"):
            row = {"Model": subject.name, "Clip": name, "Calibrated on": source, "Enrolled from": enrolment}
            record("Names in clips", row | names_in_clip(model, clip, calibration, enrolment, tmp_path))


def accepted_crops(model, calibration, vectors, people, modalities, enrolled_in, asked_in, folder, draws=40):
    """A table's cells: half of the galleries have one person, and half have three."""
    rng, false, uncautious, true = np.random.default_rng(0), [], [], []
    for draw in range(draws):
        enrolled, asked = rng.choice(np.unique(people), (1, ENROLLED)[draw % 2], replace=False), modalities == asked_in
        with reid_fast.Gallery(folder / f"{enrolled_in}-{asked_in}-{draw}.db", model) as gallery:
            for person in enrolled:
                rows = rng.permutation(np.flatnonzero((people == person) & (modalities == enrolled_in)))[:PICTURES]
                gallery.add(person, vectors[rows], enrolled_in)
                asked[rows] = False
            gallery.set_calibration(calibration)
            found = zip((best for (best,) in gallery.search(vectors[asked], asked_in, k=1)), people[asked], strict=True)
        for match, person in found:
            if person in enrolled:
                true.append(match.accepted and match.name == person)
            else:
                false.append(match.accepted)
                uncautious.append(match.reason != "below threshold")
    return {
        "Strangers accepted": f"{np.mean(false):.1%}",
        "By the threshold alone": f"{np.mean(uncautious):.1%}",
        "Enrolled people accepted": f"{np.mean(true):.0%}",
    }


@pytest.mark.parametrize("data", ["pku", "m3svd"])
def test_crops_from_other_cameras(subject, clips, tmp_path, record, data):
    model, dataset = subject.engine("int8"), read_dataset(clips / data)
    samples = [s for s in (*dataset.train, *samples_of(dataset.protocols)) if s.modality in model.modalities]
    people, modalities = np.array([s.identity for s in samples]), np.array([s.modality for s in samples])
    vectors, calibration = embed_samples(model, samples), home_calibration(subject, model)
    for enrolled_in, asked_in in (("visible", "visible"), ("infrared", "infrared"), ("visible", "infrared")):
        if asked_in in modalities:
            cells = accepted_crops(model, calibration, vectors, people, modalities, enrolled_in, asked_in, tmp_path)
            row = {"Model": subject.name, "Crops": data, "Queries": asked_in, "Enrolled": enrolled_in}
            record("Unseen cameras", row | cells)
            assert float(cells["Strangers accepted"].rstrip("%")) <= 200 * RATE


def test_cost(tmp_path, record):
    """CPU time for 20 people, of whom 10 are among the 100 enrolled, with 5 vectors of 256 values each."""
    rng, model = np.random.default_rng(0), ColourModel(dimension=256)

    def pictures(people, count):
        vectors = people[:, None] + 0.5 * rng.standard_normal((len(people), count, 256), np.float32)
        return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)

    people, gallery = rng.standard_normal((230, 256), np.float32), reid_fast.Gallery(tmp_path / "team.db", model)
    for number, vectors in enumerate(pictures(people[:100], 5)):
        gallery.add(str(number), vectors, "visible")
    gallery.set_calibration(
        calibrate_vectors([Embedded("visible", np.arange(120), pictures(people[110:], 4))], RATE, {})
    )
    namer, frames = Namer(gallery, model), pictures(people[90:110], 2000).swapaxes(0, 1).copy()
    frames = [[Sighting(k, (0, 0, 40, 100), vector, 0.0, True) for k, vector in enumerate(each)] for each in frames]
    start = time.process_time()
    for number, sightings in enumerate(frames):
        namings = namer.update(sightings, "visible", number / 30)
    record("Naming cost", {"People": 20, "CPU ms a frame": f"{1e3 * (time.process_time() - start) / len(frames):.2f}"})
    assert [naming.name for naming in namings] == [*map(str, range(90, 100)), *[None] * 10]
