"""Sets whose identities are unlinked tracks: the CSV form, validation, scores and calibration."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_fast
from reid_fast import ReidError
from reid_fast.data import runs
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.layouts import read_dataset
from reid_fast.data.tracks import Stretch, seen_together_in, track_protocols
from reid_fast.data.validation import hold_out_tracks
from reid_fast.evaluation import calibration
from reid_fast.evaluation.protocols import require_matchable, samples_of, score
from tests.helpers import RECIPES, each_network
from tests.two_cameras import StripeModel


def write_list(folder, header, *rows):
    for number in range(len(rows)):
        Image.new("RGB", (8, 16)).save(folder / f"{number}.png")
    lines = [header, *(f"{number}.png,{row}" for number, row in enumerate(rows))]
    (folder / "tracks.csv").write_text("\n".join(lines))
    return folder


def test_a_list_of_tracks(tmp_path):
    rows = ["1,visible,gate,mon,0", "1,visible,gate,mon,5", "1,infrared,gate,mon,1", "2,visible,gate,mon,4"]
    rows += ["3,infrared,gate,mon,3", "4,visible,gate,mon,9", "1,visible,gate,tue,4"]
    dataset = read_dataset(write_list(tmp_path, "path,Track ID,modality,camera,recording,time", *rows))
    assert identities_of(dataset.train) == ["mon/0001", "mon/0002", "mon/0003", "mon/0004", "tue/0001"]
    assert dataset.seen_together == {"mon/0001": {"mon/0002"}, "mon/0002": {"mon/0001"}}
    assert [sample.camera for sample in dataset.train] == [0, 0, 1, 0, 1, 0, 0]
    assert not dataset.protocols


def test_each_cameras_tracks_are_its_own_and_an_identity_column_wins(tmp_path):
    dataset = read_dataset(write_list(tmp_path, "path,track,modality,camera", "7,visible,a", "7,visible,b"))
    assert (identities_of(dataset.train), dataset.seen_together) == (["a/0007", "b/0007"], {})
    dataset = read_dataset(
        write_list(tmp_path, "path,track,modality,identity,time", "7,visible,ann,", "8,visible,ann,")
    )
    assert (identities_of(dataset.train), dataset.seen_together) == (["ann"], None)


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("time", ["0", "1:30"], "Line 3 .* has the time '1:30'"),
        ("time", ["0", "nan"], "has the time"),
        ("recording,camera", ["mon,a", "mon,b"], "a second visible camera"),
        ("split", ["train", "query"], "no query split"),
    ],
)
def test_mistakes_in_a_list_of_tracks(tmp_path, columns, cells, message):
    with pytest.raises(ReidError, match=message):
        read_dataset(write_list(tmp_path, f"path,track,modality,{columns}", *(f"1,visible,{cell}" for cell in cells)))


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 1), st.integers(0, 9), st.integers(0, 4))))
def test_seen_together_means_at_one_time_by_one_camera(spans):
    stretches = [Stretch(track, "clip", camera, start, start + length) for track, camera, start, length in spans]
    expected = {
        (a.track, b.track)
        for a, b in itertools.product(stretches, repeat=2)
        if a.track != b.track and a.camera == b.camera and a.start < b.end and b.start < a.end
    }
    assert {(a, b) for a, others in seen_together_in(stretches).items() for b in others} == expected


def passers_by(recordings, count, at_once=3, camera_of=lambda recording: 0):
    """In each recording, a new track begins every two seconds. A picture's path is the number of its track there."""
    samples, stretches = [], []
    for recording, number in itertools.product(range(recordings), range(count)):
        track, times = f"{recording}/{number}", 2.0 * number + np.arange(2 * at_once)
        labels = track, "visible", camera_of(recording), str(recording)
        samples += [Sample(Path(str(number)), *labels, time) for time in times.tolist()]
        stretches.append(Stretch(track, str(recording), camera_of(recording), times[0], times[-1]))
    return samples, seen_together_in(stretches)


@given(st.integers(1, 9), st.integers(2, 20), st.booleans(), st.sampled_from([0.05, 0.3, 0.6]))
def test_no_neighbouring_frames_are_on_both_sides_of_validation(recordings, count, one_camera, share):
    samples, together = passers_by(recordings, count, camera_of=lambda recording: 0 if one_camera else recording)
    training, validation = hold_out_tracks(samples, together, share)
    assert len(identities_of(training)) >= 2
    assert set(identities_of(training)).isdisjoint(identities_of(validation))
    for recording in {sample.recording for sample in validation}:
        trained, held = ([s.time for s in side if s.recording == recording] for side in (training, validation))
        assert min(held) - max(trained, default=-np.inf) >= 2
    assert validation or training == samples


def test_validation_takes_whole_recordings_where_their_cameras_keep_others():
    def recordings_on_both_sides(*footage):
        training, validation = hold_out_tracks(*footage, 0.05)
        assert validation
        return len({sample.recording for sample in training} & {sample.recording for sample in validation})

    assert recordings_on_both_sides(*passers_by(4, 10)) == 0
    assert recordings_on_both_sides(*passers_by(4, 10, camera_of=int)) == 4
    assert recordings_on_both_sides(*passers_by(1, 10)) == 1
    assert not hold_out_tracks(*passers_by(4, 10, at_once=1), 0.05).validation  # nobody is seen with anyone
    assert not hold_out_tracks(*passers_by(4, 10), 0).validation


def test_a_query_ranks_known_strangers_and_its_own_track_two_seconds_away():
    # Track, time, and the angle of the vector. The closest to a's first are its next frame and a possible twin.
    pictures = [("a", 0, 0), ("a", 1, 0.01), ("a", 2, 0.5), ("b", 0, 0.3), ("twin", 9, 0.02), ("twin", 12, 0.03)]
    samples = [Sample(Path(), track, "visible", 0, "clip", time) for track, time, _ in pictures]
    angles = np.array([angle for _, _, angle in pictures], np.float32)
    protocols = track_protocols(samples, {"a": frozenset("b"), "b": frozenset("a")})
    (scores,) = score(protocols, np.column_stack([np.cos(angles), np.sin(angles)]))
    assert (scores.queries, scores.rank1, scores.mean_ap) == (2, 0, 0.5)
    assert "model-labelled" in scores.protocol
    with pytest.raises(ReidError, match="seen together"):
        require_matchable(track_protocols(samples, {}))


@pytest.fixture
def calibrate(monkeypatch):
    """Calibrates on made-up vectors. `person_of` says who is in a sample, and each camera changes everyone's looks."""

    def calibrated(samples, together, person_of):
        rng = np.random.default_rng(0)
        looks = rng.standard_normal((3, 1000, 16), np.float32)

        def embed_samples(model, wanted):
            vectors = np.array([looks[sample.camera, person_of(sample)] for sample in wanted])
            vectors += 0.2 * rng.standard_normal(vectors.shape, np.float32)
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

        monkeypatch.setattr(calibration, "embed_samples", embed_samples)
        monkeypatch.setattr(calibration, "_min_height", lambda *_, **__: 32)
        return calibration.calibrate(StripeModel(), samples, 0.01, together)

    return calibrated


@pytest.mark.parametrize("cameras", [1, 3])
def test_six_people_filed_as_36_tracks_count_as_six(calibrate, cameras):
    samples, together = passers_by(6, 6, at_once=6, camera_of=lambda recording: recording % cameras)
    measured = calibrate(samples, together, lambda sample: int(sample.path.name))
    assert (measured.people, measured.pairs[0].comparisons) == (6, 30)
    assert measured.pairs[0].scores[-1] < 0.9  # nobody was compared with another of their own tracks
    assert "6 held-out people cannot support" in measured.unsupported("visible", {"visible": np.array([1])})["visible"]
    assert "3.4% with one person" in calibration.describe_reach(measured)


def test_many_people_who_pass_a_few_at_a_time_support_a_threshold(calibrate):
    measured = calibrate(*passers_by(1, 120), lambda sample: int(sample.path.name))
    assert 12 < measured.people < 120
    assert not measured.unsupported("visible", {"visible": np.array([1])})


def test_people_who_were_never_seen_together_give_no_calibration(calibrate):
    with pytest.raises(ReidError, match="several people in view at once"):
        calibrate(*passers_by(1, 50, at_once=1), lambda sample: int(sample.path.name))


@pytest.fixture
def listed(data, tmp_path):
    """The generated people as tracks of one pair of cameras: four at a time, and the test people in a later video."""
    dataset, rows = read_dataset(data), ["path,track,modality,camera,recording,time,split"]
    for split, samples in (("train", dataset.train), ("test", samples_of(dataset.protocols))):
        people = identities_of(samples)
        for row, sample in enumerate(samples):
            time = 20 * (people.index(sample.identity) // 4) + 2 * (row % 3)
            rows.append(f"{sample.path},{sample.identity},{sample.modality},rig,{split},{time},{split}")
    (tmp_path / "tracks.csv").write_text("\n".join(rows))
    return tmp_path / "tracks.csv"


@each_network
def test_every_network_trains_and_validates_on_tracks(cli, listed, network):
    result = cli("train", "--recipe", RECIPES[network], "--data", listed, "--steps", 1, "--set", "validation=0.1")
    assert result.ok, result.err
    assert "infrared to visible (model-labelled" in result.err


def test_a_runs_own_list_is_known_without_reading_it_again(listed, monkeypatch):
    run, own = SimpleNamespace(metadata=SimpleNamespace(data=str(listed))), read_dataset(listed)
    header, *rows = listed.read_text().splitlines()
    for kept, is_own in ((rows[:-1], True), (rows[1:], False)):  # less a test image, and less a training image
        listed.with_name("other.csv").write_text("\n".join([header, *kept]))
        assert runs.was_trained_on(run, read_dataset(listed.with_name("other.csv"))) == is_own
    monkeypatch.delattr(runs, "read_dataset")
    assert runs.was_trained_on(run, own)


def test_a_run_is_calibrated_on_its_validation_and_test_tracks(cli, listed):
    options = "--recipe", RECIPES["edge"], "--data", listed, "--steps", 1, "--set", "validation=0.1"
    assert cli("train", *options, "--out", "run").ok
    measured = calibration.calibrate_on_validation(reid_fast.load("run"), 0.01)
    assert 4 <= measured.people <= 8  # two groups of four, who may be the same four
    assert len(measured.pairs) == 4


@pytest.mark.full
@pytest.mark.parametrize("has_times", [True, False])
def test_build_ends_in_a_threshold_or_says_what_is_lacking(cli, listed, has_times):
    if not has_times:
        listed.write_text(listed.read_text().replace("recording,time", "recording,notes"))
    assert cli("train", "--recipe", RECIPES["edge"], "--data", listed, "--steps", 150, "--out", "run").ok
    result = cli("build", "run", "--int8", "--backend", "cpu", "--out", "bundle")
    assert result.ok, result.err
    assert (reid_fast.load("bundle").calibration() is not None) == has_times
    assert ("pairs of strangers support" if has_times else "several people in view at once") in result.err
