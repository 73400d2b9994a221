"""Writing a record, searching it and enrolling from it.

tests/stored/record-<format>.sql is `SEARCH` of flights.py as that format wrote it. Never edit one: add another.
"""

import json
import signal
import sqlite3
import stat
import tracemalloc
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_fast
from reid_fast import Gallery, ReidError, Tracker
from reid_fast.formats.record import DATABASE, Fix
from reid_fast.onboard.record.crops import CROPS_KEPT, from_jpeg, least_useful
from reid_fast.onboard.record.reader import Record
from reid_fast.onboard.record.recorder import Recorder
from reid_fast.onboard.record.review import write_review
from reid_fast.onboard.record.search import search_record
from reid_fast.onboard.tracking.results import Sighting, View
from tests.doubles import COLOURS, ColourModel, patch
from tests.flights import SEARCH, Walk, fly, frame_of, video_with_telemetry, write_flight
from tests.helpers import ROOT, python


@pytest.fixture
def flight(tmp_path):
    return write_flight(tmp_path / "flight", SEARCH, video=video_with_telemetry(tmp_path))


@pytest.fixture
def photo(tmp_path, monkeypatch):
    """Of someone in pink. For the commands, a model's name is that of its weights."""
    monkeypatch.setattr(reid_fast, "load", lambda path, backend: ColourModel(Path(path).name))
    Image.fromarray(patch("pink")).save(tmp_path / "pink.png")
    return tmp_path / "pink.png"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def check_search_flight(folder):
    with Record(folder) as record:
        assert record.about == ("colours", ColourModel().checksum, 3, "DJI_0001.MP4", True)
        assert (record.legs()[0].start, record.legs()[-1].end) == (0, 5.8)
        named = [interval for interval in record.intervals().values() if interval.name == "ana"]
        assert named[0][:8] == (1, 2, 2, "ana", "visible match", "ana", 0.95, None)
        assert named[0].fix == Fix("2024-05-07T00:00:00.000", 47.002, -8.5)
        assert (named[-1].end, named[-1].basis) == (5.8, "handover")
        assert named[-1].boxes == {"infrared": pytest.approx((1 / 4, 1 / 6, 3 / 4, 5 / 6))}
        for crop in record.crops(1):
            expected = patch("red") if crop.modality == "visible" else np.full((40, 20), 200)
            np.testing.assert_allclose(from_jpeg(crop.jpeg), expected, atol=3)
        assert {(crop.modality, crop.name) for crop in record.crops(1)} == {
            (modality, name) for modality in ("visible", "infrared") for name in ("ana", None)
        }
        queries = ColourModel().embed([patch(colour) for colour in ("red", "green", "pink", "blue")], "visible")
        found = search_record(record, queries, ["visible"], top=1)
        assert [(match.track, round(match.score, 2)) for (match,) in found] == [(1, 1), (2, 1), (3, 1), (7, 1)]


def test_a_record_holds_times_places_vectors_and_crops(flight):
    check_search_flight(flight)


def test_a_stored_record_of_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / DATABASE)) as db:
        db.executescript((ROOT / "tests" / "stored" / "record-1.sql").read_text())
    check_search_flight(tmp_path)
    assert "47.00200°N 8.50000°W" in write_review(tmp_path)[0].read_text()


@pytest.mark.parametrize(
    ("pixels", "modality", "color", "expected"),
    [
        (patch((10, 10, 250), (900, 900)), "visible", "bgr", COLOURS["red"]),
        (np.full((900, 900), 55, np.uint8), "infrared", "black-hot", 200),
        (np.arange(30000, 30900, dtype=np.uint16).repeat(900).reshape(900, 900), "infrared", "rgb", 128),
    ],
    ids=["bgr", "black-hot", "16-bit"],
)
def test_a_tracker_s_crops_are_stored_small_as_rgb_or_white_hot(tmp_path, pixels, modality, color, expected):
    tracker = Tracker(ColourModel())
    with Recorder(tmp_path, tracker.model) as recorder:
        tracks = tracker.update(pixels, [[100, 100, 356, 612]], modality, time=0, color=color)
        recorder.update(0, tracks, tracker.views, unix_time=86400.5)
        pixels[:] = 0  # as a camera's driver does with its buffer
        recorder.update(0.1, tracker.update(pixels, None, modality, time=0.1, color=color), tracker.views)
    with Record(tmp_path) as record:
        (crop,), (interval,) = record.crops(tracks[0].id), record.intervals().values()
    assert from_jpeg(crop.jpeg).shape[:2] == (256, 128)
    np.testing.assert_allclose(from_jpeg(crop.jpeg).mean(axis=(0, 1)), expected, atol=3)
    assert (interval.end, interval.fix) == (0, Fix("1970-01-02T00:00:00.500+00:00"))


def test_the_crops_kept_are_the_clear_ones_from_across_the_track(tmp_path):
    lit = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)
    tracks, _ = frame_of([Walk(1, 0, 40)], ColourModel())
    with Recorder(tmp_path, ColourModel()) as recorder:
        for time in range(40):
            box = (0, 10, 20, 90) if time < 5 else (10, 10, 30, 50)
            sighting = Sighting(1, box, np.ones(3, np.float32), 0, True, clear=time % 2 == 0)
            recorder.update(time, tracks, {"visible": View(lit // 50 if time >= 30 else lit, "rgb", {1: sighting})})
    with Record(tmp_path) as record:
        times = [crop.time for crop in record.crops(1)]
    assert len(times) == CROPS_KEPT
    assert set(times) <= set(range(6, 30, 2))
    assert times[-1] - times[0] >= 15


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0.01, 16)), min_size=2, max_size=6))
def test_the_best_crop_is_never_dropped(crops):
    times, qualities = zip(*crops, strict=True)
    dropped = least_useful(times, qualities)
    assert max(np.delete(qualities, dropped)) == max(qualities)


def test_a_short_track_becomes_part_of_the_one_that_it_turns_out_to_be(tmp_path):
    walks = [Walk(1, 0, 9), Walk(2, 1, 8, "green"), Walk(3, 6, 8, "pink"), Walk(4, 7, 8, None, heat=200)]
    with Recorder(tmp_path, ColourModel()) as recorder:
        fly(recorder, walks, 8)
        tracks, views = frame_of(walks[:1], ColourModel())
        recorder.update(8, tracks, {"visible": views["visible"]._replace(merged={4: 3, 3: 1, 2: 1})})
    with Record(tmp_path) as record:
        assert {interval.track for interval in record.intervals().values()} == {1, 2}
        assert Counter(crop.modality for crop in record.crops(1)) == {"visible": CROPS_KEPT, "infrared": 2}
        assert record.crops(4) == record.crops(3) == record.crops(1)


def test_memory_does_not_grow_with_the_number_of_tracks(tmp_path):
    walks = [Walk(k, k // 10, k // 10 + 1) for k in range(400)]
    model, sizes = ColourModel(), []
    frames = [frame_of(walks[k : k + 10], model) for k in range(0, len(walks), 10)]
    tracemalloc.start()
    with Recorder(tmp_path, model) as recorder:
        for time, frame in enumerate(frames):
            recorder.update(time, *frame)
            if time in (9, 39):
                recorder._wait_until(0)
                sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000  # 300 crops would be 720 kB


def test_a_record_and_its_review_are_private(tmp_path):
    (tmp_path / "open").mkdir(0o755)
    folder = write_flight(tmp_path / "open", SEARCH, video=video_with_telemetry(tmp_path))
    files = [folder / DATABASE, *write_review(folder), *write_review(folder, tmp_path / "elsewhere.html")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *files)] == [0o700] + [0o600] * 5


_SCRIPT = """
import os, resource, signal, sys
from tests.flights import *
recorder, walks = Recorder(sys.argv[1], ColourModel()), [Walk(k, k, k + 1) for k in range(60)]
"""


def test_a_kill_costs_only_the_last_seconds(tmp_path, caplog):
    killed = python("-c", _SCRIPT + "fly(recorder, walks, 20); os.kill(os.getpid(), signal.SIGKILL)", tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with Record(tmp_path) as record:
        assert {interval.track for interval in record.intervals().values()} >= set(range(15))
        assert all(record.crops(track) for track in range(15))
    assert "incomplete" in caplog.text
    assert "This record is incomplete" in write_review(tmp_path)[0].read_text()


def test_a_full_disk_leaves_a_gap_and_is_reported_at_the_end(tmp_path):
    script = """
def limit_files(size):
    recorder._wait_until(0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
fly(recorder, walks, 3)
limit_files(1)
fly(recorder, walks, 9, start=3)
limit_files(resource.RLIM_INFINITY)
fly(recorder, walks, 12, start=9)
recorder.close()
"""
    assert "lacks about 6 s" in python("-c", _SCRIPT + script, tmp_path).stderr
    with Record(tmp_path) as record:
        assert {interval.track for interval in record.intervals().values()} == {0, 1, 2, 8, 9, 10, 11}
        assert not record.about.complete


@pytest.mark.parametrize("name", ["notes.txt", DATABASE, "review.html"])
def test_someone_s_own_folder_or_file_is_never_used(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for target in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(ReidError, match=r"not a record|is a file"):
            Recorder(target, ColourModel(), overwrite=True)
    assert contents(tmp_path) == {name: b"mine"}


def test_an_earlier_record_goes_only_with_overwrite_and_only_at_the_first_frame(flight):
    write_review(flight)
    (flight / "notes.txt").write_text("mine")
    before = contents(flight)
    with pytest.raises(ReidError, match="--overwrite"):
        Recorder(flight, ColourModel())
    Recorder(flight, ColourModel(), overwrite=True).close()
    assert contents(flight) == before
    with Recorder(flight, ColourModel(), overwrite=True) as recorder:
        fly(recorder, [Walk(9, 0, 1)], 1)
    assert sorted(contents(flight)) == ["notes.txt", DATABASE]
    with Record(flight) as record:
        assert {interval.track for interval in record.intervals().values()} == {9}


def test_two_runs_never_share_a_record(tmp_path):
    first, second, third = (Recorder(tmp_path, ColourModel(), overwrite=flag) for flag in (False, True, False))
    with first:
        fly(first, SEARCH, 1)
        with pytest.raises(ReidError, match="Another run"), second:
            fly(second, SEARCH, 1)
        with pytest.raises(ReidError, match="time went"):
            fly(first, SEARCH, 1)
    with pytest.raises(ReidError, match="exists already"), third:
        fly(third, SEARCH, 1)
    with Record(tmp_path) as record:
        assert record.about.complete


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:60] + (2).to_bytes(4, "big") + data[64:], "has format 2"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "is empty"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(cli, flight, change, message):
    (flight / DATABASE).write_bytes(change((flight / DATABASE).read_bytes()))
    assert message in cli("review", flight).err
    assert "is not a record" in cli("review", flight.parent).err


def test_search_ranks_each_camera_s_tracks_with_when_and_where(cli, flight, photo):
    command = "search", "colours", photo, "--gallery", flight, "--modality", "visible"
    (result,) = json.loads(cli(*command, "--json", "--top", "2").out)
    assert [match["modality"] for match in result["matches"]] == ["visible", "visible", "infrared"]
    assert result["matches"][0] == {
        "track": 3,
        "modality": "visible",
        "score": pytest.approx(1, abs=1e-3),
        "name": None,
        "time": 3.0,
        "clock": "2024-05-07T00:00:01.000",
        "drone_latitude": 47.003,
        "drone_longitude": -8.5,
        "first_seen": 3.0,
        "last_seen": 4.8,
    }
    lines = cli(*command, "--sheet", "sheet.png").out.splitlines()
    assert lines[1].endswith("track 3     0:03.0  2024-05-07 00:00:01  drone at 47.00300°N 8.50000°W")
    assert Image.open("sheet.png").getpixel((180, 100)) == pytest.approx(COLOURS["pink"], abs=4)
    assert stat.S_IMODE(Path("sheet.png").stat().st_mode) == 0o600
    assert "visible camera" not in cli(*command, "--gallery-modality", "infrared").out


def test_search_cuts_the_person_out_of_a_photo(cli, flight, photo):
    scene = patch("green", (480, 640))
    scene[100:300, 100:200] = COLOURS["blue"]
    Image.fromarray(scene).save("scene.png")
    command = "search", "colours", "scene.png", "--modality", "visible", "--json"
    assert "looks like a scene" in cli(*command, "--gallery", flight).err
    command += "--box", "100,100,200,300"
    assert json.loads(cli(*command, "--gallery", flight).out)[0]["matches"][0]["track"] == 7
    in_folder = json.loads(cli(*command, "--gallery", photo, "--gallery-modality", "visible").out)
    assert in_folder[0]["matches"][0]["score"] == pytest.approx(0.735, abs=0.002)  # blue against pink


def test_a_track_is_enrolled_in_both_modalities_without_a_model(cli, flight):
    result = cli("gallery", "add", "team.db", "bo", "--record", flight, "--track", 1, "--keep-crops")
    assert result.out == "Added 3 visible and 4 infrared pictures of bo to team.db.\n"
    assert cli("gallery", "add", "team.db", "cy", "--record", flight, "--track", 2, "--track", 7).ok
    with Gallery("team.db", ColourModel()) as gallery:
        found = gallery.search(gallery.model.embed([patch("red"), patch("blue"), patch("green")], "visible"), "visible")
        assert [(matches[0].name, round(matches[0].score, 3)) for matches in found] == [("bo", 1), ("cy", 1), ("cy", 1)]
        gallery.remove("cy")
        gallery.migrate(ColourModel("newer"))
        assert gallery.search(gallery.model.embed(patch("red"), "visible"), "visible")[0][0].score > 0.999


def test_of_a_track_that_changed_people_only_the_named_part_is_enrolled(cli, tmp_path):
    walks = [Walk(1, 0, 2, "red", "ana"), Walk(1, 2, 4, "green"), Walk(1, 4, 6, "blue", "bo")]
    source = "--record", write_flight(tmp_path / "flight", walks), "--track", 1
    assert "may show several people" in cli("gallery", "add", "team.db", "cy", *source).err
    assert cli("gallery", "add", "team.db", "bo", *source).ok
    with Gallery("team.db", ColourModel()) as gallery:
        found = gallery.search(gallery.model.embed([patch("red"), patch("green"), patch("blue")], "visible"), "visible")
    assert [matches[0].score > 0.9 for matches in found] == [False, False, True]


def test_vectors_of_other_weights_are_refused(cli, flight, photo):
    assert cli("gallery", "add", "other.db", "ana", photo, "--model", "other", "--modality", "visible").ok
    before, source = Path("other.db").read_bytes(), ("--record", flight, "--track", 1)
    for result in (
        cli("search", "other", photo, "--gallery", flight, "--modality", "visible"),
        cli("gallery", "add", "other.db", "ana", *source),
        cli("gallery", "add", "new.db", "ana", *source, "--model", "other"),
    ):
        assert not result.ok
        assert all(word in result.err for word in ("cannot be compared", "colours", "other"))
    assert Path("other.db").read_bytes() == before
    assert not Path("new.db").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--record", "flight"], "go together"),
        (["--track", "1"], "go together"),
        (["--record", "flight", "--track", "1", "--track", "9" * 30], "has no track 999"),
        (["--record", "flight", "--track", "2", "--modality", "infrared"], "no infrared crops"),
        (["--record", "flight", "--track", "1", "photo.png"], "Leave out the pictures"),
        (["photo.png"], "--model"),
        ([], "Give pictures"),
    ],
)
def test_a_mistaken_enrolment_creates_nothing(cli, flight, arguments, message):
    assert message in cli("gallery", "add", "team.db", "ana", *arguments).err
    assert not Path("team.db").exists()
