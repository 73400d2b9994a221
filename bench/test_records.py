"""Records: what writing one costs, the commands that read one, its page in a browser, and how well a search finds."""

import itertools
import json
import math
import time
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image

import reid_fast
from bench.inputs import PETS_PEOPLE
from bench.test_interfaces import reid_fast_command
from reid_fast.core.geometry import ious
from reid_fast.core.types import MODALITIES
from reid_fast.formats.record import DATABASE, PAGE
from reid_fast.onboard.detection.mot import MotFile
from reid_fast.onboard.record.reader import Record
from reid_fast.onboard.record.recorder import Recorder
from reid_fast.onboard.record.search import search_record
from reid_fast.onboard.tracking.results import Sighting, Track, View
from tests.browser import CHROMIUM, browser
from tests.flights import video_with_telemetry

FPS, IN_VIEW, TRACK_SECONDS = 10, 10, 10
HEIGHT, WIDTH = 160, 64  # of each person


def textured_views(rng):
    """Both cameras' pictures. Blurred noise takes about as many bytes of JPEG as a sharp crop of a person does."""
    noise = rng.normal(128, 150, (HEIGHT + 20, (WIDTH + 10) * (IN_VIEW + 1), 3))
    visible = cv2.GaussianBlur(noise, (0, 0), 1.5).clip(0, 255).astype(np.uint8)
    return {"visible": visible, "infrared": visible[..., 0].copy()}


def write_long_flight(folder, model, tracks, wanted):
    """Ten people at a time pass both cameras. The last track looks like `wanted`. Returns each update's seconds."""
    rng, seconds, durations = np.random.default_rng(0), tracks // IN_VIEW * TRACK_SECONDS, []
    video = video_with_telemetry(folder.parent, seconds, lambda k: (47 + k / 2e5, 8 + math.sin(k / 60) / 200))
    looks = rng.standard_normal((tracks + 1, model.dimension), np.float32)
    looks[-1] = wanted
    looks /= np.linalg.norm(looks, axis=1, keepdims=True)
    with Recorder(folder, model, video) as recorder:
        for number in range(seconds * FPS):
            first, within = divmod(number, TRACK_SECONDS * FPS)
            if within == 0:
                pictures = textured_views(rng)
            sightings, shown = {}, []
            for place, track in enumerate(range(first * IN_VIEW + 1, (first + 1) * IN_VIEW + 1)):
                box = (10 + place * (WIDTH + 10), 10, (place + 1) * (WIDTH + 10), 10 + HEIGHT)
                sightings[track] = Sighting(track, box, looks[track], 0, True, True)
                nearest = f"walker-{track % 3}"
                name, basis = (nearest, "handover") if track % 200 == 1 else (None, None)
                shown.append(Track(track, place, box, name, nearest, float(looks[track, 0]), basis=basis))
            views = {modality: View(pictures[modality], "rgb", sightings) for modality in MODALITIES}
            began = time.perf_counter()
            recorder.update(number / FPS, shown, views)
            durations.append(time.perf_counter() - began)
    return durations


@pytest.mark.parametrize("tracks", [20, 2000])
def test_a_flight(tracks, tmp_path, timer, record):
    model, folder, photo = reid_fast.load("starter"), tmp_path / "flight", tmp_path / "photo.png"
    Image.fromarray(textured_views(np.random.default_rng(1))["visible"][:HEIGHT, :WIDTH]).save(photo)
    updates = write_long_flight(folder, model, tracks, model.embed(photo, "visible")[0])
    search = reid_fast_command("search", "starter", photo, "--modality", "visible", "--gallery", folder, "--json")
    assert json.loads(search())[0]["matches"][0]["track"] == tracks
    commands = {
        "`review`": reid_fast_command("review", folder, "--overwrite"),
        "`search`": search,
        "`gallery add`": reid_fast_command("gallery", "add", tmp_path / "a.db", "a", "--record", folder, "--track", 7),
    }
    row = {"Tracks": tracks, "A frame": timer.add("update", updates), **timer.race(commands)}
    if CHROMIUM:
        with browser() as tab:

            def open_page():
                tab.open(folder / PAGE)
                tab.wait_until_drawn()

            def jump(places):
                tab.evaluate(f"scrollTo(0, {next(places)} * document.body.scrollHeight)")
                tab.wait_until_drawn()

            row |= timer.race({"Page loaded": open_page}, "load")
            first_paint = "performance.getEntriesByName('first-contentful-paint')[0].startTime"
            row["First screen"] = round(tab.evaluate(first_paint))
            places = (step * 0.618 % 1 for step in itertools.count())
            row |= timer.race({"A jump": partial(jump, places)}, "scroll")
            assert tab.evaluate("document.querySelectorAll('article').length") == tracks
    sizes = {f"{title}, MB": (folder / name).stat().st_size for title, name in (("Record", DATABASE), ("Page", PAGE))}
    record("Records", row | {title: f"{size / 1e6:.1f}" for title, size in sizes.items()})


def test_finding_people_in_pets09(clips, tmp_path, record):
    """The queries are labelled boxes from the first 50 s, and the record is of the clip from 60 s on."""
    folder, model = clips / "video" / "pets09", reid_fast.load("starter")
    truth = np.loadtxt(folder / "gt.txt", delimiter=",")
    people = np.array([PETS_PEOPLE.get(int(track), int(track)) for track in truth[:, 1]])
    boxes = np.hstack([truth[:, 2:4], truth[:, 2:4] + truth[:, 4:6]])
    detections, tracker = MotFile(folder / "det.txt"), reid_fast.Tracker(model)
    queries, wanted, who = [], [], {}  # `who` is by track and time
    with Recorder(tmp_path, model) as recorder:
        for frame in reid_fast.read_video(folder / "video.mp4"):
            rows = np.flatnonzero(truth[:, 0] == frame.number)
            if frame.time < 50 and frame.number % 7 == 0:
                apart = rows[(ious(boxes[rows], boxes[rows]) > 0).sum(axis=1) == 1]
                queries.extend(model.embed_boxes(frame, boxes[apart], "visible"))
                wanted.extend(people[apart])
            elif frame.time >= 60:
                found, scores = detections(frame.number)
                tracks = tracker.update(frame, found, "visible", frame.time, scores)
                recorder.update(frame.time, tracks, tracker.views)
                if merged := tracker.views["visible"].merged:
                    who = {(merged.get(track, track), time): person for (track, time), person in who.items()}
                for track in tracks:
                    overlaps = ious(np.array([track.box]), boxes[rows])[0]
                    who[track.id, frame.time] = people[rows[overlaps.argmax()]] if overlaps.max() > 0.4 else None
    with Record(tmp_path) as flight:
        results = search_record(flight, np.array(queries), ["visible"], top=5)
    hits = [
        [who[match.track, match.time] == person for match in matches]
        for person, matches in zip(wanted, results, strict=True)
        if person in who.values()
    ]
    row = {"Clip": "pets09", "Queries": len(hits), "Tracks": len({track for track, _ in who})}
    shares = {f"Rank-{rank}": f"{100 * np.mean([any(own[:rank]) for own in hits]):.0f}" for rank in (1, 5)}
    record("Searching a record", row | shares)
