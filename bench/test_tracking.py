"""The tracker on real clips, and what it costs beyond the network."""

import itertools
import resource
import statistics
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

import reid_fast
from bench import mot
from bench.inputs import PETS_PEOPLE, YOLOX
from bench.peer_trackers import IntelModel, installed_peers
from reid_fast.core.geometry import ious
from reid_fast.data.preprocess import decode
from reid_fast.onboard.detection.detector import Detector
from reid_fast.onboard.detection.mot import MotFile
from reid_fast.onboard.tracking.appearance import drawn_figures
from reid_fast.onboard.video.sources import find_source
from tests.doubles import ColourModel, calibration

CLIPS, THINNED = ("mot16_09", "tud_campus", "pets09"), 5  # frames a second
WAYS = {
    "`track`": {"report_hidden": True},
    "`Tracker`": {},
    "`track --memory 5`": {"report_hidden": True, "memory": 5},
}
INTEL = "intel-0288"


@pytest.fixture
def models(subject, clips):
    """The subject, and after it Intel's model if the folder of clips has it."""
    intel = clips / f"{INTEL}.onnx"
    return {subject.name: subject.engine("int8")} | ({INTEL: IntelModel(intel)} if intel.exists() else {})


def figures_of(model):
    return model.embed(drawn_figures("visible"), "visible")


def cell(scores):
    return "{:.1f} / {:.1f} / {:.0f}".format(*scores)


def test_against_the_peers(models, clips, record):
    pytest.importorskip("trackeval")
    read = {name: mot.read_clip(clips / "video" / name, models, rate=THINNED) for name in CLIPS}
    own, peers_model = next(iter(models)), list(models)[-1]
    figures = {name: figures_of(model) for name, model in models.items()}

    # The cached arrays stand for the whole tracker.
    tracker, shots = reid_fast.Tracker(models[own]), read["tud_campus"][0]
    frames = find_source(str(clips / "video" / "tud_campus" / "video.mp4")).read()
    for frame, shot, (ids, boxes, rows) in zip(frames, shots, mot.follow(shots, own, figures[own]), strict=True):
        tracks = tracker.update(frame.pixels(), shot.boxes, "visible", shot.time, shot.scores)
        assert [(track.id, track.row) for track in tracks] == list(zip(ids, rows, strict=True))
        np.testing.assert_allclose([track.box for track in tracks], boxes, atol=0.01)

    def row(run, shots_by_clip):
        tracks = {name: run(shots) for name, shots in shots_by_clip.items()}
        scores = {name: mot.score(shots, tracks[name]) for name, shots in shots_by_clip.items()}
        hota, idf1, switches = np.sum(list(scores.values()), axis=0)
        overall = {"All": (hota / len(CLIPS), idf1 / len(CLIPS), switches)}
        returns = {"pets09, one id a person": mot.score(shots_by_clip["pets09"], tracks["pets09"], PETS_PEOPLE)}
        return overall | scores | returns

    for index, title in enumerate(("Trackers at full rate", f"Trackers at {THINNED} frames a second")):
        shots_by_clip, rows = {name: both[index] for name, both in read.items()}, {}
        for name, (way, changes) in itertools.product(models, WAYS.items()):
            rows[f"{way}, {name}"] = row(partial(mot.ours, model=name, figures=figures[name], **changes), shots_by_clip)
        for name, runs in installed_peers(peers_model).items():
            results = [row(run, shots_by_clip) for run in runs]
            rows[name] = results[0]
            rows[f"{name}, tuned"] = max(results, key=lambda result: result["All"][0])
        for name, result in rows.items():
            record(title, {"Tracker": name} | {column: cell(scores) for column, scores in result.items()})

    shots = read["mot16_09"][0]
    for every in (1, 3, 7, 15):
        tracks = mot.ours(shots, own, figures[own], every=every, **WAYS["`track`"])
        record("A slow detector", {"Model": own, "`--every`": every, "mot16_09": cell(mot.score(shots, tracks))})


def test_pets09_with_yolox(models, clips, tmp_path, record):
    """The public boxes' scores run to over 100, so the peers cannot tell their weak boxes. These run from 0 to 1."""
    pytest.importorskip("trackeval")
    if not (clips / YOLOX).exists():
        pytest.skip(f"needs {YOLOX} in the folder of clips")
    folder = clips / "video" / "pets09"
    write_detections(Detector(clips / YOLOX, "cpu"), folder / "video.mp4", tmp_path / "det.txt")
    full, thinned = mot.read_clip(folder, models, tmp_path / "det.txt", THINNED)
    runs = {
        f"{way}, {name}": partial(mot.ours, model=name, figures=figures_of(model), **changes)
        for (name, model), (way, changes) in itertools.product(models.items(), WAYS.items())
    }
    runs |= {name: at_defaults for name, (at_defaults, *_) in installed_peers(list(models)[-1]).items()}
    for name, run in runs.items():
        tracks = run(full)
        row = {
            "Full rate": mot.score(full, tracks),
            "One id a person": mot.score(full, tracks, PETS_PEOPLE),
            f"{THINNED} a second": mot.score(thinned, run(thinned)),
        }
        record("PETS09 with YOLOX-nano", {"Tracker": name} | {column: cell(scores) for column, scores in row.items()})


def write_detections(detect, video, path):
    rows = []
    for frame in find_source(str(video)).read():
        for (x1, y1, x2, y2), score in zip(*detect(frame.pixels()), strict=True):
            rows.append((frame.number, -1, x1 + 1, y1 + 1, x2 - x1, y2 - y1, score))
    np.savetxt(path, rows, "%.3f", ",")


def test_a_shaken_camera(subject, clips, record):
    pytest.importorskip("trackeval")
    model = subject.engine("int8")
    _, shots = mot.read_clip(clips / "video" / "mot16_09", {"own": model}, rate=THINNED, shaken=True)
    compensated, not_compensated = (
        mot.score(shots, mot.ours(shots, "own", figures_of(model), compensate_camera=on)) for on in (True, False)
    )
    record("Shaken camera", {"Model": subject.name, "Compensated": cell(compensated), "Not": cell(not_compensated)})
    assert compensated[1] > not_compensated[1]


class Returns:
    """Trials on PETS09's true boxes. A person is in view for `BEFORE` seconds, is hidden, and comes back."""

    BEFORE, AFTER = 4, 2  # seconds

    def __init__(self, shots, model, figures):
        self._model, self._figures = model, figures
        shots = [shot.only(shot.scores > 0) for shot in shots]  # the ground truth marks some boxes to be ignored
        self._shots = [shot._replace(ids=np.array([PETS_PEOPLE.get(k, k) for k in shot.ids])) for shot in shots]
        self._rate = round((len(shots) - 1) / shots[-1].time)
        self._rng = np.random.default_rng(0)

    def trials(self, seconds):
        """A person, and the frames at which they vanish and come back: one such trial every five seconds."""
        before, after, gap = (round(self._rate * each) for each in (self.BEFORE, self.AFTER, seconds))
        for leaves in range(before, len(self._shots) - gap - after, 5 * self._rate):
            needed = [*self._shots[leaves - before : leaves], *self._shots[leaves + gap : leaves + gap + after]]
            for person in sorted(set.intersection(*(set(shot.ids) for shot in needed))):
                yield person, leaves, leaves + gap

    def outcome(self, person, leaves, returns, crowd=False, stranger=False, same_place=False):
        """Whether the one who comes is first reported with the earlier id, ends with it, and ends with another's."""
        earlier = self._shots[leaves - self.BEFORE * self._rate : leaves]
        later = self._shots[returns : returns + self.AFTER * self._rate]
        between = [shot.only(shot.ids != person) for shot in self._shots[leaves:returns]] if crowd else []
        if not crowd:
            earlier, later = ([shot.only(shot.ids == person) for shot in part] for part in (earlier, later))
        if stranger:
            looks = self._someone_else(person, len(later))
            later = [shot._replace(vectors=other.vectors) for shot, other in zip(later, looks, strict=True)]
        if same_place:
            later = [shot._replace(boxes=earlier[-1].boxes) for shot in later]
        shots = [*earlier, *between, *later]
        own, others = [], set()
        followed = mot.follow(shots, self._model, self._figures)
        for number, (shot, (ids, _, rows)) in enumerate(zip(shots, followed, strict=True)):
            is_person = shot.ids[rows] == person
            own.append(ids[is_person].tolist())
            if number < len(shots) - len(later):
                others.update(ids[~is_person].tolist())
        old_id = statistics.mode(itertools.chain(*own[len(earlier) - self._rate : len(earlier)]))
        new_ids = list(itertools.chain(*own[-len(later) :]))
        return new_ids[0] == old_id, new_ids[-1] == old_id, new_ids[-1] != old_id and new_ids[-1] in others

    def _someone_else(self, person, frames):
        while True:
            start = self._rng.integers(len(self._shots) - frames)
            other, shots = self._rng.choice(self._shots[start].ids), self._shots[start : start + frames]
            if other != person and all(other in shot.ids for shot in shots):
                return [shot.only(shot.ids == other) for shot in shots]


def test_returns(models, clips, record):
    shots, _ = mot.read_clip(clips / "video" / "pets09", models, "gt.txt")
    for name, model in models.items():
        returns = Returns(shots, name, figures_of(model))

        def shares(trials, **scene):
            return np.mean([returns.outcome(*trial, **scene) for trial in trials], axis=0)  # noqa: B023

        for seconds in (3, 10, 30, 60):
            trials = list(returns.trials(seconds))
            alone, crowd = shares(trials), shares(trials, crowd=True)
            row = {
                "Alone: own id at once": alone[0],
                "Alone: after 2 s": alone[1],
                "Crowd: own id at once": crowd[0],
                "Crowd: after 2 s": crowd[1],
                "Crowd: another's id": crowd[2],
                "A stranger gets it": shares(trials, stranger=True)[1],
                "A stranger in the same place": shares(trials, stranger=True, same_place=True)[1],
            }
            percentages = {column: f"{share:.0%}" for column, share in row.items()}
            record("Returns", {"Model": name, "Hidden": f"{seconds} s", "Trials": len(trials)} | percentages)


def test_small_people_from_a_drone(clips, tmp_path, record):
    from reid_fast.cli.detector import detector

    detector(out=tmp_path / "detr.onnx")
    truth, recalls = MotFile(clips / "hit_uav" / "boxes.txt"), []
    frames = [decode(path) for path in sorted((clips / "hit_uav").glob("*.jpg"))]
    for tiles in (1, 2, 4):
        find, start = Detector(tmp_path / "detr.onnx", "cpu", tiles), time.perf_counter()
        found = [boxes[scores >= 0.5] for boxes, scores in map(find, frames)]
        seconds = (time.perf_counter() - start) / len(frames)
        overlaps = [ious(truth(number).boxes, boxes) for number, boxes in enumerate(found, 1)]
        best = np.concatenate([each.max(axis=1, initial=0) for each in overlaps])
        row = {"Tiles": tiles, **{f"Recall at IoU {least}": f"{np.mean(best >= least):.0%}" for least in (0.5, 0.25)}}
        false = sum(int((each.max(axis=0, initial=0) < 0.25).sum()) for each in overlaps)
        record("HIT-UAV", row | {"False boxes": false, "Seconds a frame": f"{seconds:.1f}"})
        recalls.append(np.mean(best >= 0.25))
    assert recalls[-1] > recalls[0]


def test_enrolled_by_day_and_found_in_the_thermal_clip(subject, clips, tmp_path, record):
    if len(subject.reference.modalities) < 2:
        pytest.skip("needs a model of both modalities")
    model, folder = subject.engine("int8"), clips / "video" / "m3svd_steps"
    gallery, truth = reid_fast.Gallery(tmp_path / "team.db", model), np.loadtxt(folder / "boxes.txt", delimiter=",")

    def labelled(name):
        for frame in find_source(str(folder / f"{name}.mp4")).read():
            if len(rows := truth[truth[:, 0] == frame.number]):
                yield frame, np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]), [f"{k:.0f}" for k in rows[:, 1]]

    for frame, boxes, names in labelled("visible"):
        for name, vector in zip(names, model.embed_boxes(frame.pixels(), boxes, "visible"), strict=True):
            if sum(entry.visible for entry in gallery.entries() if entry.name == name) < 4:
                gallery.add(name, vector, "visible")
    tracker, right = reid_fast.Tracker(model, gallery), []
    for frame, boxes, names in labelled("infrared"):
        right += [t.nearest == names[t.row] for t in tracker.update(frame.pixels(), boxes, "infrared", frame.time)]
    row = {"Model": subject.name, "People": len(gallery.names()), "Thermal boxes": len(truth)}
    record(
        "M3SVD",
        row | {"Nearest is right": f"{sum(right) / len(truth):.0%}", "By chance": f"{1 / len(gallery.names()):.0%}"},
    )
    assert 0.8 * len(truth) < len(right) <= len(truth)  # a box that is held back counts as wrong


class Instant(ColourModel):
    """Gives prepared embeddings of the edge network's size, without cropping: those are the model's cost."""

    def __init__(self):
        super().__init__(dimension=256)
        self.vector_at = {}

    def embed_boxes(self, frame, boxes, modality, color):
        return np.array([self.vector_at[x, y] for x, y in boxes[:, :2].tolist()], np.float32)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def test_cost_and_memory(tmp_path, timer, record, full):
    """1080p at 30 frames a second under a moving camera. Of the 20 people, a new one replaces an old every second."""
    model, rng, frames = Instant(), np.random.default_rng(0), 100_000 if full else 12_000
    gallery = reid_fast.Gallery(tmp_path / "team.db", model)
    for person in range(100):
        gallery.add(str(person), rng.normal(size=(5, 256)), "visible")
    gallery.set_calibration(calibration())
    world = cv2.resize(rng.integers(256, size=(60, 100, 3), dtype=np.uint8), (2000, 1160))
    trackers = {"Without a gallery": reid_fast.Tracker(model), "100 people enrolled": reid_fast.Tracker(model, gallery)}
    phases, looks = rng.uniform(0, 6.3, 20), rng.normal(size=(20, 256))
    seconds, megabytes = {name: np.ones(frames) for name in trackers}, []
    for number in range(frames):
        if number % 30 == 0:
            newcomer = number // 30 % 20
            phases[newcomer], looks[newcomer] = rng.uniform(0, 6.3), rng.normal(size=256)
        left, top = np.rint(40 + 40 * np.sin(number / np.array([23, 31]))).astype(int)
        corners = np.c_[950 + 800 * np.sin(phases + number / 200) - left, 90 + np.arange(20) * 40 - top].round()
        frame, boxes = world[top : top + 1080, left : left + 1920], np.hstack([corners, corners + np.array([60, 150])])
        vectors = looks + 0.5 * rng.normal(size=looks.shape)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        model.vector_at = dict(zip(map(tuple, corners.tolist()), vectors, strict=True))
        for name, tracker in trackers.items():
            start = time.thread_time()
            tracks = tracker.update(frame, boxes, "visible", number / 30)
            seconds[name][number] = time.thread_time() - start
            assert len(tracks) == 20
        if number in (5000, frames - 1):  # by the first, people are being forgotten as fast as they come
            megabytes.append(resident_megabytes())
    growth = megabytes[1] - megabytes[0]
    for name, durations in seconds.items():
        row = {"Tracker": name, "ms": timer.add(name, durations), "p99": f"{1e3 * np.percentile(durations, 99):.2f}"}
        record("Tracker cost", row | {"Frames": frames, "Memory growth": f"{growth:+.1f} MB"})
    assert growth < 5
