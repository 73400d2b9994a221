"""`reid-fast harvest`, and reading its folders after they have been corrected by hand."""

import json
import shutil
import signal
import stat
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import reid_fast
from reid_fast import ReidError
from reid_fast.data.dataset import identities_of, modalities_of
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import decode
from reid_fast.evaluation.protocols import samples_of
from reid_fast.formats.harvest import Recording, read_harvest_metadata
from reid_fast.onboard.detection.mot import mot_lines
from reid_fast.onboard.tracking.results import Sighting, Track, View
from reid_fast.onboard.tracking.two_cameras.alignment import Alignment
from tests.helpers import ROOT, python
from tests.two_cameras import PATTERNS, THREE, StripeModel, World, walking

pytest.importorskip("av")

from reid_fast.onboard.harvest import harvester
from reid_fast.onboard.harvest.collector import Collector
from reid_fast.onboard.harvest.folder import HarvestFolder, open_harvest
from reid_fast.onboard.harvest.tracklets import MAX_CROPS
from reid_fast.onboard.video.outputs import FrameResult, PairResult
from tests.videos import encode

RATE = 5
# Two people throughout; a third who leaves for a while; and a poster.
STREET = {
    0: walking(60, 10, pace=2.5),
    1: walking(220, 70, phase=2, pace=2.2),
    2: lambda time: None if 2 < time < 3.5 else walking(120, 130, pace=2.4)(time),
    3: lambda time: (280, 180),
}
STORED = ROOT / "tests" / "stored" / "harvests" / "1.tar.xz"


def film(name, people=STREET, seconds=6, modality="visible", rate=RATE, start=0.0):
    """Write a video and its boxes, and give the video's name."""
    shots = [World(people).film(modality, start + k / rate) for k in range(round(seconds * rate))]
    lines = [mot_lines(k, [(-1, box, 0.9) for box in boxes]) for k, (_, boxes, _) in enumerate(shots, 1)]
    Path(f"{name}.txt").write_text("".join(lines))
    frames = [frame if frame.ndim == 3 else np.dstack([frame] * 3) for frame, _, _ in shots]
    return encode(f"{name}.mp4", frames, rate=rate, options={"preset": "ultrafast"})


@pytest.fixture
def harvest(cli, monkeypatch):
    """Harvests the named films into `set`, with the stripe model."""
    monkeypatch.setattr(reid_fast, "load", lambda *_: StripeModel())

    def harvested(names, *options):
        boxes = [word for name in names.split() for word in ("--detections", f"{name}.txt")]
        videos = (f"{name}.mp4" for name in names.split())
        return cli("harvest", *videos, *boxes, "--modality", "visible", "--out", "set", *options)

    return harvested


def people_by_track(samples):
    """Who is really in each track's pictures, by their stripes."""
    people = defaultdict(set)
    for sample in samples:
        stripes = [part.mean() for part in np.array_split(decode(sample.path), 8)]
        people[sample.identity].add(int((PATTERNS @ stripes).argmax()))
    return dict(people)


def test_tracks_are_pure_cut_at_a_gap_and_know_who_was_seen_with_them(harvest, cli):
    film("street")
    result = harvest("street")
    assert result.ok, result.err
    assert "4 model-labelled tracks" in result.err
    dataset = read_dataset(Path("set"))
    first, second, before, after = (f"street-000{number}" for number in (1, 2, 3, 4))
    assert people_by_track(dataset.train) == {first: {0}, second: {1}, before: {2}, after: {2}}  # and no poster
    assert dataset.seen_together[first] == {second, before, after}
    assert dataset.seen_together[before] == {first, second}
    assert stat.S_IMODE(Path("set").stat().st_mode) == 0o700
    assert decode("set/sheets/train-0001.jpg").std() > 20
    assert json.loads(cli("data", "set", "--json").out)["unlinked_tracks"]["pairs_seen_together"] == 5

    shutil.rmtree(f"set/train/{first}")
    for suffix in ("mp4", "txt"):
        shutil.copy(f"street.{suffix}", f"copy.{suffix}")
    assert "harvested already" in harvest("copy").err
    assert identities_of(read_dataset(Path("set")).train) == [second, before, after]
    assert "already" in harvest("street", "--split", "test").err
    for track in Path("set/train").iterdir():
        shutil.rmtree(track)
    assert cli("harvest", "--out", "set").ok
    assert not list(Path("set/sheets").glob("*.jpg"))


def test_a_pair_gives_each_person_one_track_with_both_modalities(harvest):
    film("v", THREE, 4, rate=10)
    film("t", THREE, 3, "infrared", rate=10, start=0.5)
    pair = "--infrared", "t.mp4", "--infrared-detections", "t.txt"
    assert harvest("v", *pair, "--end", "3.8").ok
    dataset = read_dataset(Path("set"))
    for modality in ("visible", "infrared"):
        own = [sample for sample in dataset.train if sample.modality == modality]
        assert people_by_track(own) == people_by_track(dataset.train)
        assert len({sample.camera for sample in own}) == 1
    assert sorted(map(list, people_by_track(dataset.train).values())) == [[person] for person in sorted(THREE)]
    assert len({sample.camera for sample in dataset.train}) == 2
    assert "another partner" in harvest("v").err

    assert harvest("v", *pair).ok  # what is left lies beyond the thermal video's end
    assert read_harvest_metadata(Path("set")).recordings[0].length == pytest.approx(3.9)


def test_every_fourth_recording_of_a_camera_is_for_testing_and_stays_so(harvest, cli):
    for number in range(5):
        film(f"day{number}", {person: STREET[person] for person in (0, 1)}, 3, start=number)
    assert harvest("day0 day1", "--camera", "gate", "--camera", "yard").ok
    Path("broken.mp4").write_bytes(b"not a video")
    Path("broken.txt").write_text("")
    result = harvest("day2 broken day3 day4", "--camera", "Gate")
    assert "1 of the 4 videos failed" in result.err
    dataset = read_dataset(Path("set"))
    tested = samples_of(dataset.protocols)
    assert {sample.recording for sample in tested} == {"day4"}
    cameras = {sample.recording: sample.camera for sample in (*dataset.train, *tested)}
    assert cameras == {"day0": 0, "day1": 1, "day2": 0, "day3": 0, "day4": 0}
    assert "model-labelled" in cli("evaluate", "starter", "--data", "set").out


class Killed(BaseException):
    pass


@pytest.mark.parametrize("step", ["_next_track", "_move_finished_part"])
def test_a_killed_harvest_resumes_to_the_same_folder(harvest, cli, monkeypatch, step):
    monkeypatch.setattr(harvester, "_LONGEST_PART", 2)
    film("street", {person: STREET[person] for person in (0, 1)})
    assert harvest("street").ok
    Path("set").rename("whole")
    original = getattr(HarvestFolder, step)

    def dies_in_the_second_part(folder, *arguments):
        if (folder.path / "train").exists():
            raise Killed
        return original(folder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(HarvestFolder, step, dies_in_the_second_part)
        with pytest.raises(Killed):
            harvest("street")
    assert len(identities_of(read_dataset(Path("set")).train)) == 2
    assert "Harvesting street.mp4 from" in harvest("street").err
    resumed, whole = (
        {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.j*")}
        for folder in ("set", "whole")
    )
    assert resumed == whole


def test_ctrl_c_keeps_what_was_read(harvest, monkeypatch):
    film("street")
    add = Collector.add

    def interrupted(collector, result):
        add(collector, result)
        if result.number == 10:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Collector, "add", interrupted)
    assert "run the same command again" in harvest("street").err
    (recording,) = read_harvest_metadata(Path("set")).recordings
    assert (recording.tracks, recording.length) == (3, None)
    assert harvest("street").ok
    assert read_harvest_metadata(Path("set")).recordings[0].harvested == [(0, pytest.approx(5.8))]


def test_what_is_left_of_a_recording():
    recording = Recording("a", {}, None, "train", harvested=[(10, 20), (30, 40)])
    assert harvester.unharvested(recording, 0, np.inf) == [(0, 10), (20, 30), (40, np.inf)]
    assert harvester.unharvested(recording, 15, 35) == [(20, 30)]
    recording.length = 40
    assert harvester.unharvested(recording, 30, np.inf) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.mp4 a.mp4 --infrared a.mp4 a.mp4 a.mp4", "The videos number 2, and --infrared has 3"),
        ("a.mp4 missing.mp4 --modality infrared", "There is no file"),
        ("a.mp4 --modality visible", "--detector"),
        ("/dev/null --modality infrared", "Record it"),
        ("", "Give the videos"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(cli, arguments, message):
    Path("a.mp4").touch()
    assert message in cli("harvest", *arguments.split(), "--out", "set").err
    assert not Path("set").exists()


def test_other_folders_and_busy_ones_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ReidError, match="holds other files"), open_harvest(tmp_path):
        pass
    with (
        open_harvest(tmp_path / "set"),
        pytest.raises(ReidError, match="Another process"),
        open_harvest(tmp_path / "set"),
    ):
        pass


NOISE = np.random.default_rng(0).integers(256, size=(100, 400, 3), dtype=np.uint8)


def moment(time, ids, hidden=(), **changes):
    """One walker. `ids` has their id in each camera, and `changes` are made to the visible sighting."""
    x = 10 + int(100 * time) % 300
    box = (x, 20, x + 20, 70)
    sightings = {modality: Sighting(track, box, None, 0, True, True) for modality, track in ids.items()}
    sightings["visible"] = sightings["visible"]._replace(**changes)
    views = {modality: View(NOISE, "rgb", {each.track: each}) for modality, each in sightings.items()}
    tracks = [
        Track(ids["visible"], 0, box, None, None, None, infrared_box=box if len(set(ids.values())) == 1 else None)
    ]
    tracks += [Track(track, None, box, None, None, None, predicted=True) for track in hidden]
    return FrameResult(time, tracks, views, 1, pair=PairResult(1, Alignment(np.eye(2, 3), 0)))


def collected(moments):
    collector = Collector()
    for each in moments:
        collector.add(each)
    return list(collector.tracks())


def test_crops_are_capped_and_spread_over_the_track():
    (pictures,) = collected(moment(time, {"visible": 1}) for time in np.arange(0, 30, 0.25))
    assert len(pictures) == MAX_CROPS
    assert np.diff([0, *(picture.time for picture in pictures), 30]).max() < 3


@pytest.mark.parametrize("doubt", [{"clear": False}, {"occlusion": 0.25}, {"hidden": [2]}, {"box": (0, 20, 20, 70)}])
def test_unclear_crops_are_left_out(doubt):
    times = np.arange(0, 3, 0.25)
    (pictures,) = collected(moment(time, {"visible": 1}, **(doubt if time >= 2 else {})) for time in times)
    assert [picture.time for picture in pictures] == list(times[:8])


def test_one_camera_bridges_the_others_gap_but_both_are_cut_when_they_disagree():
    def ids(time):
        return {"visible": 1, "infrared": 1 if time < 4 else 2}

    tracks = collected(moment(time, ids(time), continuous=time != 2) for time in np.arange(0, 6, 0.25))
    summary = [(modalities_of(own), min(p.time for p in own), max(p.time for p in own)) for own in tracks]
    assert summary == [(["visible", "infrared"], 0, 4), (["infrared"], 4, 5.75), (["visible"], 4.25, 5.75)]


@pytest.fixture
def stored(tmp_path):
    """What format 1 wrote for `film("street")`. Never replace it: add a file for a new format."""
    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "set"


def test_a_stored_harvest_opens(stored):
    dataset = read_dataset(stored)
    assert people_by_track(dataset.train) == {f"street-000{k}": {who} for k, who in enumerate((0, 1, 2, 2), 1)}
    assert dataset.seen_together["street-0004"] == {"street-0001", "street-0002"}
    assert (dataset.train[0].recording, dataset.train[0].time) == ("street", 0)


def test_what_is_known_follows_the_pictures_when_they_are_moved_and_renamed(stored):
    train = stored / "train"
    times = sorted(sample.time for sample in read_dataset(stored).train)
    (train / "street-0004").rename(train / "street-0003" / "again")  # merged by dragging
    (train / "street-0003").rename(train / "Cat")
    (train / "late").mkdir()
    for number, picture in enumerate(sorted((train / "street-0001").iterdir())[-3:]):  # split, and renamed
        picture.rename(train / "late" / f"{number}.JPG")
    shutil.copy(train / "late" / "0.JPG", train / "late" / "0 copy.JPG")
    with min((train / "street-0002").iterdir()).open("ab") as retouched:
        retouched.write(b"\0")
    dataset = read_dataset(stored)
    assert sorted(sample.time for sample in dataset.train) == times
    assert dataset.seen_together["cat"] == {"street-0001", "street-0002", "late"}
    assert dataset.seen_together["late"] == {"street-0002", "cat"}

    (stored / "test").mkdir()
    (train / "street-0002").rename(stored / "test" / "street-0002")
    assert "1 of its recordings also in training" in read_dataset(stored).protocols[0].name
    (train / "late" / "own.jpg").write_bytes((train / "late" / "0.JPG").read_bytes() + b"\0")
    (added,) = [sample for sample in read_dataset(stored).train if sample.recording is None]
    assert (added.identity, added.modality) == ("late", "visible")
    (train / "late" / "0 copy.JPG").rename(train / "Cat" / "0.JPG")
    with pytest.raises(ReidError, match="filed as two people"):
        read_dataset(stored)
    (train / "Cat" / "0.JPG").rename(train / "0.JPG")
    with pytest.raises(ReidError, match="in no track's folder"):
        read_dataset(stored)
    (stored / "harvest.json").unlink()
    with pytest.raises(ReidError, match=r"no harvest\.json"):
        read_dataset(stored)


@pytest.mark.full
def test_starter_harvests_without_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    film("street")
    script = "import sys; sys.modules['torch'] = None; from reid_fast.cli import main; main()"
    options = "--detections", "street.txt", "--modality", "visible", "--out", "set"
    result = python("-c", script, "harvest", "street.mp4", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(len(people) == 1 for people in people_by_track(read_dataset(tmp_path / "set").train).values())
