import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from reid_fast import Gallery, ReidError, Tracker
from reid_fast.onboard.tracking.naming import Namer
from reid_fast.onboard.tracking.results import Sighting
from tests.doubles import ColourModel, calibration, patch

WIDTH = 64
AXES = np.eye(WIDTH, dtype=np.float32)
ANN, BOB, STRANGER, OTHER = AXES[:4]
BOX, SMALL_BOX = (0, 0, 20, 50), (0, 0, 12, 29)


def like(person, score, apart=9):
    """A vector with this score against `person`. Each `apart` is a direction of its own."""
    return score * person + np.sqrt(1 - score**2) * AXES[apart]


@pytest.fixture
def gallery(tmp_path):
    """Ann and Bob, with a threshold of 0.8 and a minimum height of 30."""
    with Gallery(tmp_path / "team.db", ColourModel(dimension=WIDTH)) as gallery:
        gallery.add("ann", ANN, "visible")
        gallery.add("bob", BOB, "visible")
        gallery.set_calibration(calibration(threshold=0.8))
        yield gallery


class Video:
    """Ten frames a second. A track's id is its place in the call, and None there leaves it out of the frame."""

    def __init__(self, gallery):
        self.namer, self.time, self.rng = Namer(gallery, gallery.model), 0.0, np.random.default_rng(0)

    def show(self, *people, frames=1, modality="visible", box=BOX, occlusion=0.0, continuous=True, embedded=True):
        for _ in range(frames):
            noisy = {k: v + self.rng.normal(0, 0.01, WIDTH) for k, v in enumerate(people) if v is not None}
            vectors = {k: (v / np.linalg.norm(v)).astype(np.float32) if embedded else None for k, v in noisy.items()}
            self.time += 0.1
            sightings = [Sighting(k, box, vector, occlusion, continuous) for k, vector in vectors.items()]
            namings = self.namer.update(sightings, modality, self.time)
        return namings

    def names(self, *people, **settings):
        return [naming.name for naming in self.show(*people, **settings)]

    def drift(self, start, end):
        """Ann's track, whose score moves slowly. Gives its name in each frame."""
        return [self.names(like(ANN, np.cos(angle)))[0] for angle in np.linspace(*np.arccos([start, end]), 30)]


@pytest.mark.parametrize(
    ("people", "settings", "score", "reason"),
    [
        ([ANN], {"frames": 2}, 1, "too few sightings"),
        ([ANN], {"box": SMALL_BOX}, 1, "too small"),
        ([ANN], {"box": (0, 0, 7, 50)}, 1, "too small"),
        ([ANN], {"occlusion": 0.6}, 1, "hidden"),
        ([like(ANN, 0.7)], {}, 0.7, "below threshold"),
        ([like(ANN, 0.93), like(ANN, 0.93, apart=10), *AXES[20:30]], {}, 0.93, "ambiguous"),
    ],
)
def test_a_box_with_no_name_has_its_score_and_a_reason(gallery, people, settings, score, reason):
    naming = Video(gallery).show(*people, **{"frames": 5} | settings)[0]
    assert naming == (None, "ann", pytest.approx(score, abs=0.02), reason, None)


def test_without_a_threshold_or_people_there_is_no_name(tmp_path):
    gallery = Gallery(tmp_path / "team.db", ColourModel(dimension=WIDTH))
    video = Video(gallery)
    assert video.show(ANN) == [(None, None, None, "nobody enrolled", None)]
    gallery.add("ann", ANN, "visible")
    assert video.show(ANN, frames=5) == [(None, "ann", pytest.approx(1, abs=0.01), "no threshold", None)]
    gallery.set_calibration(calibration())
    assert video.show(ANN) == [("ann", "ann", pytest.approx(1, abs=0.01), None, "visible match")]
    gallery.remove("ann")
    gallery.add("bob", BOB, "visible")
    assert video.show(ANN)[0][:2] == (None, "bob")


def test_a_name_is_held_below_the_threshold_until_the_score_is_a_strangers(gallery):
    video = Video(gallery)
    assert set(video.drift(0.5, 0.85)) == {None}
    assert video.drift(0.85, 0.95)[-1] == "ann"
    assert set(video.drift(0.95, 0.5)) == {"ann"}
    assert video.drift(0.5, 0.1)[-1] is None
    assert set(video.drift(0.1, 0.8)) == {None}


@pytest.mark.parametrize("score", [0, 0.5, 0.8])
@pytest.mark.parametrize(("continuous", "frames_allowed"), [(True, 2), (False, 0)])
def test_a_stranger_who_takes_the_box_does_not_keep_the_name(gallery, score, continuous, frames_allowed):
    video, stranger = Video(gallery), like(ANN, score)
    assert video.names(ANN, frames=20) == ["ann"]
    names = video.names(stranger, continuous=continuous) + [video.names(stranger)[0] for _ in range(50)]
    assert set(names[frames_allowed:]) == {None}


def test_a_name_held_on_weak_evidence_outlasts_one_bad_frame_and_returns_after_cover(gallery):
    video, weak = Video(gallery), like(ANN, 0.6)
    video.drift(1, 0.6)
    assert video.names(STRANGER) == video.names(weak) == ["ann"]
    assert video.show(STRANGER, frames=15, occlusion=0.9)[0][::3] == (None, "hidden")
    assert video.names(weak, frames=2) == ["ann"]
    video.show(frames=610)
    assert video.names(weak, continuous=False) == video.names(weak, frames=5) == [None]


def test_a_name_is_regained_by_a_view_that_was_seen_while_it_was_held(gallery):
    video, side = Video(gallery), like(ANN, 0.6)
    video.drift(1, 0.6)
    video.drift(0.6, 1)
    video.show(frames=300)
    assert video.names(side, continuous=False) == [None]
    assert video.names(side) == ["ann"]
    unseen_side = like(ANN, 0.6, apart=10)
    assert video.names(unseen_side, continuous=False) == video.names(unseen_side, frames=20) == [None]


@pytest.mark.parametrize(("seen_beside", "name"), [(True, None), (False, "ann")])
def test_a_name_is_not_regained_by_someone_who_was_seen_beside_its_holder(gallery, seen_beside, name):
    video, lookalike, crowd = Video(gallery), like(ANN, 0.87), AXES[20:30]
    assert video.names(ANN, lookalike if seen_beside else None, *crowd, frames=10)[0] == "ann"
    video.show(frames=10)
    video.show(lookalike, None, *crowd, continuous=False)
    assert video.names(lookalike, None, *crowd, frames=5)[0] == name


def test_names_follow_two_people_whose_tracks_are_swapped(gallery):
    video = Video(gallery)
    assert video.names(ANN, BOB, STRANGER, frames=10) == ["ann", "bob", None]
    assert video.names(STRANGER, ANN, BOB, frames=2) == [None, None, None]
    assert video.names(STRANGER, ANN, BOB, frames=2) == [None, "ann", "bob"]


def test_a_lookalike_seen_beside_the_named_person_does_not_get_the_name_when_they_leave(gallery):
    video, lookalike, crowd = Video(gallery), like(ANN, 0.93), AXES[20:30]
    assert video.names(ANN, lookalike, *crowd, frames=10)[:2] == ["ann", None]
    assert video.show(None, lookalike, *crowd, frames=150)[0][::3] == (None, "ambiguous")
    assert Video(gallery).names(lookalike, *crowd, frames=5)[0] == "ann"


@pytest.mark.parametrize("calibrated_pairs", [1, 4])
@pytest.mark.parametrize(("continuous", "name"), [(True, "ann"), (False, None)])
def test_a_name_survives_a_change_of_modality_on_an_unbroken_track(gallery, calibrated_pairs, continuous, name):
    gallery.set_calibration(replace(gallery.calibration, pairs=gallery.calibration.pairs[:calibrated_pairs]))
    video = Video(gallery)
    video.show(ANN, frames=5)
    assert video.names(OTHER, modality="infrared", continuous=continuous) == [name]
    assert video.names(OTHER, modality="infrared", frames=150) == [name]
    assert video.names(STRANGER, modality="infrared", frames=2) == [None]


def test_a_name_lasts_two_seconds_on_boxes_that_are_not_embedded(gallery):
    video = Video(gallery)
    assert video.show(ANN, embedded=False) == [(None, None, None, "too few sightings", None)]
    video.show(ANN, frames=5)
    assert video.names(ANN, frames=19, embedded=False) == ["ann"]
    assert video.names(ANN, frames=2, embedded=False) == [None]
    assert video.names(ANN) == ["ann"]


def test_a_camera_to_which_everyone_looks_alike_names_no_stranger(gallery):
    """Any two of its people score 0.9, above the calibrated threshold."""
    cy, *strangers = (like(OTHER, np.sqrt(0.9), apart) for apart in range(20, 26))
    gallery.add("cy", cy, "visible")
    video = Video(gallery)
    assert set(video.names(*strangers, frames=20)) == {None}
    assert video.show(strangers[0], frames=20)[0][1::2] == ("cy", "unfamiliar camera")
    assert video.names(*strangers, cy, frames=5) == [None] * 5 + ["cy"]
    video.namer.reset()
    assert video.names(strangers[0], frames=5) == ["cy"]  # with no scene to go by, the calibration is believed


def test_lookalikes_in_one_modality_do_not_tighten_matches_with_the_other(gallery):
    twins = (like(OTHER, 0.99, apart) for apart in (20, 21))
    assert Video(gallery).names(like(ANN, 0.93), *twins, frames=5, modality="infrared") == ["ann", None, None]


people = st.sampled_from([ANN, BOB, STRANGER, like(ANN, 0.95), None])
settings = st.fixed_dictionaries(
    {
        "frames": st.sampled_from([1, 4]),
        "modality": st.sampled_from(["visible", "visible", "infrared"]),
        "box": st.sampled_from([BOX, BOX, SMALL_BOX]),
        "occlusion": st.sampled_from([0, 0, 1]),
        "continuous": st.sampled_from([True, True, False]),
        "embedded": st.sampled_from([True, True, False]),
    }
)


@given(shots=st.lists(st.tuples(st.lists(people, max_size=4), settings), min_size=5, max_size=20))
def test_a_name_is_on_one_track_at_most_and_every_other_track_has_a_reason(tmp_path_factory, shots):
    with Gallery(tmp_path_factory.mktemp("names") / "team.db", ColourModel(dimension=WIDTH)) as gallery:
        gallery.add("ann", ANN, "visible")
        gallery.add("bob", BOB, "infrared")
        gallery.set_calibration(calibration(threshold=0.8))
        video = Video(gallery)
        for cast, shot in shots:
            namings = video.show(*cast, **shot)
            names = [naming.name for naming in namings if naming.name]
            assert len(names) == len(set(names))
            assert all((naming.name is None) != (naming.reason is None) for naming in namings)


def test_a_writer_does_not_hold_up_the_frames(gallery):
    video = Video(gallery)
    with closing(sqlite3.connect(gallery.path, isolation_level=None)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert video.names(ANN, frames=5) == ["ann"]


def test_other_weights_than_the_gallerys_are_refused(gallery):
    with pytest.raises(ReidError, match="Give both the same model"):
        Namer(gallery, ColourModel("retrained", dimension=WIDTH))


def test_names_through_the_tracker(tmp_path):
    model = ColourModel()
    gallery = Gallery(tmp_path / "team.db", model)
    gallery.add("walker", model.embed(patch("red"), "visible"), "visible")
    gallery.set_calibration(calibration())
    tracker, frame, names = Tracker(model, gallery), np.zeros((100, 100, 3), np.uint8), []
    for number, colour in enumerate(["red"] * 10 + ["blue"] * 10):
        frame[20:60, 10:30], frame[20:60, 28:48] = patch(colour), patch("green")  # side by side, and overlapping
        tracks = tracker.update(frame, [(10, 20, 30, 60), (28, 20, 48, 60)], "visible", number / 10)
        names.append({track.row: track.name for track in tracks if track.name})
    assert names[4:10] == [{0: "walker"}] * 6
    assert names[12:] == [{}] * 8
