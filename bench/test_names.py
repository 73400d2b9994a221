"""Whether names are right: in real clips, and for single crops from cameras that were not calibrated.

Every box is embedded once. The tracker then gets those vectors back, so that many galleries can be tried.
The settings were chosen on the odd-numbered people of mot16_09 and pets09, so only even-numbered ones are enrolled.
"""

import copy
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import reid_fast
from bench.inputs import PETS_PEOPLE
from reid_fast.core.geometry import ious
from reid_fast.data.frames import clip_boxes
from reid_fast.data.layouts import read_dataset
from reid_fast.embedder import Embedder
from reid_fast.evaluation.calibration import Embedded, calibrate_on_dataset, calibrate_vectors
from reid_fast.evaluation.protocols import embed_samples, samples_of
from reid_fast.onboard.tracking.naming import Namer
from reid_fast.onboard.tracking.results import Sighting
from tests.doubles import ColourModel

RATE, ENROLLED, PICTURES, DRAWS = 0.01, 3, 4, 8
MIN_HEIGHT = 48  # pixels: a lower box is not clear, and calibrations made here name none
STILL = np.eye(2, 3)
NOBODY = -2  # the person of a detection that fits no true box: its name counts neither way
CLIPS = {  # the video, its true boxes, its frames a second and its modality
    "mot16_09": ("mot16_09/video.mp4", "mot16_09/gt.txt", 30, "visible"),
    "mot16_09, detected": ("mot16_09/video.mp4", "mot16_09/gt.txt", 30, "visible"),
    "pets09": ("pets09/video.mp4", "pets09/gt.txt", 7, "visible"),
    "tud_campus": ("tud_campus/video.mp4", "tud_campus/gt.txt", 25, "visible"),
    "m3svd_steps, visible": ("m3svd_steps/visible.mp4", "m3svd_steps/boxes.txt", 30, "visible"),
    "m3svd_steps, thermal": ("m3svd_steps/infrared.mp4", "m3svd_steps/boxes.txt", 30, "infrared"),
}


@dataclass
class Clip:
    """The arrays have a row for each box, in order of time."""

    modality: str
    blank: np.ndarray  # a grey frame of the video's size, so the tracker has no colours to help it
    times: np.ndarray
    people: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    vectors: np.ndarray
    clear: np.ndarray  # at least MIN_HEIGHT high, no sliver, and at most 15% behind anyone or 30% behind anything

    def frames(self):
        return np.split(np.arange(len(self.times)), np.flatnonzero(np.diff(self.times)) + 1)


@cache
def read_clip(folder, name, model):
    video, labels, fps, modality = CLIPS[name]
    truth = np.loadtxt(folder / labels, delimiter=",")
    truth, rows = interpolated(truth) if name.startswith("m3svd") else truth[truth[:, 6] > 0], []
    detections = np.loadtxt((folder / labels).with_name("det.txt"), delimiter=",") if "detected" in name else None
    with av.open(folder / video) as container:
        for number, frame in enumerate(container.decode(video=0), 1):
            pixels = frame.to_ndarray(format="rgb24")
            own, boxes = in_frame(truth, number, pixels)
            widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
            clear = (heights >= MIN_HEIGHT) & (5 * widths > heights) & (covered(boxes) <= 0.15)
            clear &= own[:, 8] >= 0.7 if name.startswith("mot16") else True
            people = np.array([PETS_PEOPLE.get(k, k) if name == "pets09" else k for k in own[:, 1].astype(int)])
            if detections is not None:
                true_boxes, visibilities = boxes, own[:, 8]
                own, boxes = in_frame(detections, number, pixels)
                true_rows = matched_rows(boxes, true_boxes, visibilities)
                people, clear = np.append(people, NOBODY)[true_rows], np.append(clear, False)[true_rows]
            vectors = model.embed_boxes(pixels, boxes, modality)
            rows += zip([number / fps] * len(own), people, boxes, own[:, 6], vectors, clear, strict=True)
    return Clip(modality, np.zeros(pixels.shape[:2], np.uint8), *map(np.array, zip(*rows, strict=True)))


def interpolated(table):
    """A MOT table with a row for every frame between each person's first and last."""
    rows = []
    for person in np.unique(table[:, 1]):
        own = table[table[:, 1] == person]
        frames = np.arange(own[0, 0], own[-1, 0] + 1)
        rows.append(np.column_stack([np.interp(frames, own[:, 0], column) for column in own.T]).round())
    return np.concatenate(rows)


def in_frame(table, number, pixels):
    """The rows of a MOT table that touch this frame, and their clipped boxes."""
    own = table[table[:, 0] == number]
    rects, inside = clip_boxes(np.hstack([own[:, 2:4], own[:, 2:4] + own[:, 4:6]]), *pixels.shape[:2])
    return own[inside], np.hstack([rects[:, :2], rects[:, :2] + rects[:, 2:]]).astype(float)


def matched_rows(boxes, true_boxes, visibilities):
    """For each box, the true one that it overlaps by a half or more, or -1. Of two, it shows the more visible."""
    overlap, rows = ious(boxes, true_boxes), np.full(len(boxes), -1)
    found, true = linear_sum_assignment((overlap >= 0.5) * overlap * (visibilities + 0.01), maximize=True)
    rows[found] = np.where(overlap[found, true] >= 0.5, true, -1)
    return rows


def covered(boxes):
    """The share of each box that is behind those which reach lower in the picture."""
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    in_front = (boxes[:, 3] >= boxes[:, 3, None]) & ~np.eye(len(boxes), dtype=bool)
    return (sides.clip(0).prod(axis=2) * in_front).sum(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


class Replay(Embedder):
    """Stands in for a model, and gives each box of a clip's frame the vector that `step` was handed for it."""

    def __init__(self, model):
        super().__init__(model.size, model.dimension, model.modalities, model.max_batch)
        self.model, self.folder, self.frame, self.vectors = model, model.folder, None, {}

    @property
    def checksum(self):
        return self.model.checksum

    def _forward(self, pixels, codes):
        return self.model.embed_pixels(pixels, codes)

    def checked_frame(self, frame, modality, color):
        return frame, modality, color

    def embed_boxes(self, frame, boxes, *settings):
        if frame is not self.frame:  # the tracker's own drawn figures
            return self.model.embed_boxes(frame, boxes, *settings)
        return np.array([self.vectors[box.tobytes()] for box in boxes], np.float32).reshape(-1, self.dimension)

    def step(self, tracker, clip, rows, vectors):
        """The name on each of a frame's boxes, as a number, or -1."""
        self.vectors = {box.tobytes(): vector for box, vector in zip(clip.boxes[rows], vectors, strict=True)}
        self.frame, boxes, seconds, scores = clip.blank, clip.boxes[rows], clip.times[rows[0]], clip.scores[rows]
        tracks = tracker.update(clip.blank, boxes, clip.modality, seconds, scores, camera_motion=STILL)
        names, tracks = np.full(len(rows), -1), [track for track in tracks if track.row is not None]
        names[[track.row for track in tracks]] = [int(track.name or -1) for track in tracks]
        return names


def calibration_from(clip, enrolled, rng):
    """From 16 boxes each of the clip's other people."""
    rows = [np.flatnonzero(clip.people == person) for person in np.setdiff1d(clip.people, [*enrolled, NOBODY])]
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
    is_someone = clip.people != NOBODY
    is_named, is_right = (names >= 0) & is_someone, names == clip.people
    counts.update(named=is_named.sum(), wrong=(is_named & ~is_right).sum())
    counts.update(clear=(known & clip.clear).sum(), found=(is_right & clip.clear).sum())
    counts.update(strangers=(is_someone & ~known).sum(), false=(is_named & ~known).sum())
    return counts


def people_to_enrol(name, clip):
    """Those who are clear for long enough, and whom no setting was chosen on."""
    counts, needed = Counter(clip.people[clip.clear]), min(40, len(clip.frames()) / 4)
    was_tuned_on = name.startswith(("mot16", "pets"))
    return [person for person, count in counts.items() if count >= needed and not (was_tuned_on and person % 2)]


def enrol(gallery, clip, people, rng, seconds=np.inf):
    """A few clear boxes of each person, from the first `seconds` in which they are clear."""
    for person in people:
        own = np.flatnonzero((clip.people == person) & clip.clear)
        pool = own[clip.times[own] <= clip.times[own[0]] + seconds]
        gallery.add(str(person), clip.vectors[rng.permutation(pool)[:PICTURES]], clip.modality)


def names_in_clip(model, name, clip, calibration, folder):
    """A table's cells. With no `calibration`, each gallery gets one from the clip's other people.

    Half of the galleries have pictures from each person's first second, and half have pictures from any time.
    """
    rng, counts = np.random.default_rng(0), Counter()
    for draw in range(DRAWS):
        enrolled = rng.choice(people_to_enrol(name, clip), ENROLLED, replace=False)
        with reid_fast.Gallery(folder / f"{bool(calibration)}-{draw}.db", model) as gallery:
            enrol(gallery, clip, enrolled, rng, (1, np.inf)[draw % 2])
            gallery.set_calibration(calibration or calibration_from(clip, enrolled, rng))
            counts.update(track_with_names(gallery, clip, enrolled, rng))
    return {
        "Names wrong": f"{counts['wrong'] / max(counts['named'], 1):.1%}",
        "Clear boxes named": f"{counts['found'] / counts['clear']:.0%}",
        "Strangers' boxes named": f"{counts['false'] / counts['strangers']:.2%}",
        "Name kept over 2 frames by a stranger": f"{counts['kept']} of {counts['taken']}",
    }


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        metafunc.parametrize(
            "model", metafunc.config.getoption("reid_bundles"), ids=lambda b: Path(b).name, indirect=True
        )


@pytest.fixture(scope="module")
def model(request):
    """A test that takes this runs once for each --bundle."""
    return reid_fast.load(request.param, "cpu")


@cache
def home_calibration(model, clips):
    """The bundle's own, if that has enough people. Otherwise from ward's test people, whom no clip shows."""
    own = model.calibration()
    if own and RATE * min(pair.comparisons for pair in own.pairs) >= ENROLLED:
        return own
    return calibrate_on_dataset(model, clips / ("ward_sim" if "infrared" in model.modalities else "ward"), RATE)


@pytest.mark.parametrize("name", CLIPS)
def test_names_in_clips(model, clips, tmp_path, record, name):
    if CLIPS[name][3] not in model.modalities:
        pytest.skip("needs a model of that modality")
    clip = read_clip(clips / "video", name, model)
    calibrations = {"other cameras": home_calibration(model, clips)} | (
        {"the clip": None} if name == "mot16_09" else {}
    )
    for source, calibration in calibrations.items():
        row = {"Model": model.folder.name, "Clip": name, "Calibrated on": source}
        record("Names in clips", row | names_in_clip(model, name, clip, calibration, tmp_path))


def test_names_through_a_change_of_modality(model, clips, tmp_path, record):
    """People are enrolled in visible pictures alone, and the video turns thermal part of the way through."""
    if len(model.modalities) < 2:
        pytest.skip("needs a model of both modalities")
    day, night = (read_clip(clips / "video", f"m3svd_steps, {kind}", model) for kind in ("visible", "thermal"))
    rng, replay, frames, counts = np.random.default_rng(0), Replay(model), day.frames(), Counter()
    for draw in range(DRAWS):
        with reid_fast.Gallery(tmp_path / f"{draw}.db", model) as gallery:
            enrol(gallery, day, rng.choice(people_to_enrol("m3svd", day), ENROLLED, replace=False), rng)
            gallery.set_calibration(home_calibration(model, clips))
            tracker, names, change = (
                reid_fast.Tracker(replay, gallery),
                np.full(len(day.people), -1),
                rng.integers(20, 100),
            )
            for number, rows in enumerate(frames):
                clip = day if number < change else night
                names[rows] = replay.step(tracker, clip, rows, clip.vectors[rows])
        last, later = frames[change - 1], np.concatenate(frames[change:])
        carried = np.isin(day.people[later], day.people[last][names[last] == day.people[last]]) & day.clear[later]
        is_named, is_right = names[later] >= 0, names[later] == day.people[later]
        counts.update(carried=carried.sum(), kept=(carried & is_right).sum())
        counts.update(named=is_named.sum(), wrong=(is_named & ~is_right).sum())
    row = {
        "Model": model.folder.name,
        "Thermal boxes that keep their name": f"{counts['kept']} of {counts['carried']}",
        "Names wrong": f"{counts['wrong'] / max(counts['named'], 1):.1%}",
    }
    record("Names through a change of modality", row)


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


@pytest.mark.parametrize("data", ["pku", "m3svd", "m3svd, test people"])
def test_crops_from_other_cameras(model, clips, tmp_path, record, data):
    """Five of m3svd's six test people are in one scene, which makes them far more alike than the set as a whole."""
    dataset = read_dataset(clips / data.partition(",")[0])
    offered = (*(() if "test" in data else dataset.train), *samples_of(dataset.protocols))
    samples = [sample for sample in offered if sample.modality in model.modalities]
    people, modalities = np.array([s.identity for s in samples]), np.array([s.modality for s in samples])
    vectors, calibration = embed_samples(model, samples), home_calibration(model, clips)
    for enrolled_in, asked_in in (("visible", "visible"), ("infrared", "infrared"), ("visible", "infrared")):
        if asked_in in modalities:
            cells = accepted_crops(model, calibration, vectors, people, modalities, enrolled_in, asked_in, tmp_path)
            row = {"Model": model.folder.name, "Crops": data, "Queries": asked_in, "Enrolled": enrolled_in}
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
