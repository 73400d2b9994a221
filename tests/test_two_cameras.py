"""`TwoCameraTracker`, in a drawn world whose mapping, time offset and people are known."""

import numpy as np
import pytest

from reid_fast import ReidError, TrackerSettings, TwoCameraTracker
from reid_fast.core.types import MODALITIES
from reid_fast.onboard.tracking.two_cameras.registration import Picture, register
from tests.two_cameras import (
    ANN,
    BOB,
    CAT,
    DAN,
    INFRARED_SIZE,
    THREE,
    WIDTH,
    StripeModel,
    World,
    gallery_of,
    ground,
    portrait,
    walking,
)

TWIN = 7  # who looks like Ann
EVERYONE = range(7)
STEP = 0.1


class Flight:
    """Feeds a tracker both cameras' frames at the same times of their own clocks."""

    def __init__(self, world, gallery=None, offset=0.0, **settings):
        self.world, self.offset, self.time = world, offset, 0.0
        self.tracker = TwoCameraTracker(gallery.model if gallery else StripeModel(), gallery, **settings)
        self.wrong_names = self.wrong_joins = 0

    def fly(self, seconds, cameras=MODALITIES, hidden_from=None):
        """The last tracks, by the person whom the infrared camera, or else the visible one, has in them."""
        for _ in range(round(seconds / STEP)):
            shown = dict.fromkeys(MODALITIES, ())
            for modality in cameras:
                time = self.time + self.offset * (modality == "infrared")
                frame, boxes, shown[modality] = self.world.film(modality, time, (hidden_from or {}).get(modality, ()))
                tracks = self.tracker.update(frame, boxes, modality, self.time)
            self.time += STEP
            found = {}
            for track in tracks:
                rows = zip(MODALITIES, (track.row, track.infrared_row), strict=True)
                people = [shown[modality][row] for modality, row in rows if row is not None and shown[modality]]
                self.wrong_joins += len(set(people)) > 1
                self.wrong_names += track.name is not None and bool(people) and ANN not in people
                if people and (track.infrared_box or people[0] not in found):
                    found[people[-1]] = track
        self.tracks = tracks
        return found

    def error(self):
        """The mapping's largest, at the infrared picture's corners, in people's widths."""
        corners = np.array([[0, 0, 1], [*INFRARED_SIZE, 1]])
        return np.abs(corners @ (self.tracker.alignment.matrix - self.world.matrix(self.time)).T).max() / WIDTH


@pytest.fixture
def gallery(tmp_path):
    with gallery_of(tmp_path) as gallery:
        yield gallery


def is_joined(track):
    return track.box is not None and track.infrared_box is not None


@pytest.mark.parametrize("seed", range(6))
def test_the_pictures_edges_give_the_mapping_of_one_scene_and_none_for_two(seed):
    rng = np.random.default_rng(seed)
    scale, shift = rng.uniform(0.8, 1.5), rng.uniform(-20, 20, 2)
    world, nobody = World({}, ground(seed), lambda _: scale, shift), np.empty((0, 4))
    visible = Picture(world.ground["visible"], (240, 320), nobody)
    found = register(visible, Picture(world.film("infrared", 0)[0], (160, 200), nobody), scale * 1.1)
    assert found.scale == pytest.approx(scale, rel=0.02)
    assert found.shift == pytest.approx(world.matrix(0)[:, 2], abs=4)
    world.ground = ground(seed + 100)
    assert register(visible, Picture(world.film("infrared", 0)[0], (160, 200), nobody), scale) is None


@pytest.mark.parametrize(
    ("people", "has_ground", "offset"),
    [
        (THREE, True, 0.5),
        (THREE, False, -0.7),
        ({ANN: walking(160, 90, 70, pace=0.8)}, True, 0.6),
        pytest.param(THREE, True, 4.0, marks=pytest.mark.full),
    ],
    ids=["three", "three on featureless ground", "one", "far apart"],
)
def test_the_mapping_and_the_offset_are_found_and_each_person_is_one_track(people, has_ground, offset):
    flight = Flight(World(people, ground(0) if has_ground else None), offset=offset)
    found = flight.fly(2.5 + 2 * abs(offset))
    assert flight.error() < 0.25
    assert flight.tracker.alignment.time_offset == pytest.approx(offset, abs=0.1)
    assert (len(flight.tracks), all(map(is_joined, found.values())), flight.wrong_joins) == (len(people), True, 0)
    assert set(flight.tracker.views["infrared"].sightings) == {track.id for track in flight.tracks}


def test_people_at_rest_are_joined_and_the_offset_is_unknown():
    flight = Flight(World({ANN: walking(90, 40, 0), BOB: walking(200, 95, 0)}), offset=1.0)
    assert all(map(is_joined, flight.fly(2).values()))
    assert flight.tracker.alignment.time_offset is None


def test_cameras_at_rest_are_aligned_before_anyone_comes():
    flight = Flight(World({}))
    flight.fly(3)
    assert (flight.error() < 0.25, flight.tracker.alignment.time_offset) == (True, None)


def test_an_expected_offset_reaches_clocks_that_are_far_apart():
    world, tracker = World(THREE), TwoCameraTracker(StripeModel(), expected_offset=-1000)
    for time in np.arange(0, 2.5, STEP):
        tracker.update(*world.film("visible", time)[:2], "visible", time)
        tracker.update(*world.film("infrared", time)[:2], "infrared", time + 1000.5)
    assert tracker.alignment.time_offset == pytest.approx(-1000.5, abs=0.1)


@pytest.mark.parametrize("has_ground", [False, True])
def test_one_person_in_each_camera_is_not_taken_for_the_same(gallery, has_ground):
    """Any two boxes fit some mapping, and these two even move alike."""
    flight = Flight(World({ANN: walking(90, 40), BOB: walking(190, 120)}, ground(0) if has_ground else None), gallery)
    found = flight.fly(2, hidden_from={"visible": [BOB], "infrared": [ANN]})
    assert (found[ANN].name, found[BOB].name, flight.wrong_joins, flight.wrong_names) == ("ann", None, 0, 0)
    assert has_ground or flight.tracker.alignment is None


@pytest.mark.parametrize("seconds", [1.0, 1e-6], ids=["smooth", "step"])
def test_a_zoom_is_followed(seconds):
    flight = Flight(World(THREE, scale=lambda time: np.interp(time, [1.45, 1.45 + seconds], [1.5, 1.1])))
    found = flight.fly(3.5)
    assert (flight.error() < 0.25, all(map(is_joined, found.values())), flight.wrong_joins) == (True, True, 0)


def test_a_step_of_zoom_ends_the_trust_at_once_though_the_person_at_its_centre_still_fits():
    flight = Flight(World({ANN: walking(162, 90, 4)}, scale=lambda time: 1.3 if time < 1.45 else 1.1))
    flight.fly(1.5)
    assert flight.tracker.alignment
    for _ in range(10):
        flight.fly(STEP)
        assert flight.tracker.alignment is None or flight.error() < 0.25
    assert flight.tracker.alignment


@pytest.mark.parametrize(("first", "second"), [MODALITIES, MODALITIES[::-1]])
def test_a_name_holds_when_the_camera_that_earned_it_stops(tmp_path, first, second):
    flight = Flight(World(THREE), gallery_of(tmp_path, first))
    before = flight.fly(1.5)[ANN]
    assert (before.name, before.basis, is_joined(before)) == ("ann", f"{first} match", True)
    after = flight.fly(3, cameras=[second])[ANN]
    assert (after.id, after.name, after.basis, is_joined(after)) == (before.id, "ann", "handover", False)
    assert (flight.tracker.is_running(first), flight.wrong_names) == (False, 0)


def test_a_learnt_look_finds_the_person_again_and_no_stranger_and_stays_out_of_the_gallery(gallery):
    stored = gallery.path.read_bytes()
    flight = Flight(World(dict(THREE)), gallery)
    flight.fly(1.5)
    flight.world.people[DAN] = flight.world.people.pop(ANN)  # a stranger takes her very place
    assert flight.fly(3, hidden_from={"visible": EVERYONE})[DAN].name is None
    flight.world.people[ANN] = walking(230, 40, 10)
    back = flight.fly(0.5, hidden_from={"visible": EVERYONE})[ANN]
    assert (back.name, back.basis, back.box) == ("ann", "learnt look", None)
    assert flight.wrong_names <= 1  # it takes two frames to tell a stranger from a bad picture
    assert gallery.path.read_bytes() == stored

    gallery.remove("ann")
    assert flight.fly(STEP, hidden_from={"visible": EVERYONE})[ANN].name is None


def test_a_lookalike_who_was_seen_beside_the_person_never_gets_their_name(tmp_path):
    gallery = gallery_of(tmp_path, cross_modal=True)
    flight = Flight(World({**THREE, TWIN: walking(215, 40, 10)}), gallery)
    flight.fly(1.5, hidden_from=dict.fromkeys(MODALITIES, (TWIN,)))
    flight.fly(0.5, hidden_from={"visible": [TWIN]})
    assert flight.fly(1, hidden_from={"visible": [*EVERYONE, TWIN], "infrared": [ANN]})[TWIN].name is None
    assert flight.wrong_names == 0


def test_a_wrong_join_is_undone_and_what_it_taught_is_forgotten(gallery):
    """Each camera sees only one of two people in one place. Then they part, and both cameras see both."""
    ann = walking(90, 40)
    flight = Flight(World({**THREE, DAN: lambda time: (ann(time)[0] + np.clip(60 * (time - 1.5), 0, 90), 40)}), gallery)
    assert flight.fly(1.5, hidden_from={"visible": [DAN], "infrared": [ANN]})[DAN].name == "ann"
    found = flight.fly(1.5, hidden_from={"infrared": [ANN]})
    assert (found[ANN].name, found[DAN].name) == ("ann", None)
    flight.fly(1, hidden_from=dict.fromkeys(MODALITIES, EVERYONE))
    assert flight.fly(1, hidden_from={"visible": EVERYONE, "infrared": [ANN]})[DAN].name is None


def test_a_frozen_picture_does_not_take_the_name_away(gallery):
    flight = Flight(World(THREE), gallery)
    flight.fly(1.5)
    frozen = flight.world.film("visible", flight.time)[:2]
    for _ in range(20):
        flight.tracker.update(*frozen, "visible", flight.time)
        flight.fly(STEP, cameras=["infrared"])
    assert flight.fly(1, cameras=["infrared"])[ANN].name == "ann"


def test_the_cross_modal_score_names_and_ranks_where_nothing_else_exists(tmp_path):
    found = Flight(World(THREE), gallery_of(tmp_path, cross_modal=True)).fly(1, cameras=["infrared"])
    assert (found[ANN].name, found[ANN].basis) == ("ann", "cross-modal match")
    assert (found[BOB].name, found[BOB].nearest, found[BOB].score) == (None, "ann", pytest.approx(0, abs=0.1))


def test_cameras_of_different_rates_and_a_slow_detector(gallery):
    world, tracker = World(THREE), TwoCameraTracker(gallery.model, gallery)
    frames = [(k / 25, "visible", k % 3 == 0) for k in range(50)] + [(k / 9, "infrared", True) for k in range(27)]
    for time, modality, is_detected in sorted(frames):
        frame, boxes, _ = world.film(modality, time)
        tracks = tracker.update(frame, boxes if is_detected else None, modality, time)
        if 1.5 < time < 2:
            assert [is_joined(track) for track in tracks] == [True] * 3
    assert sorted(str(track.basis) for track in tracks) == ["None", "None", "handover"]


def test_a_guess_at_a_hidden_persons_place_is_left_out_where_the_other_camera_sees_them():
    passing = {ANN: lambda time: (110 + 20 * time, 60), BOB: lambda time: (190 - 20 * time, 64), CAT: THREE[CAT]}
    flight = Flight(World(passing), settings=TrackerSettings(report_hidden=True))
    flight.fly(1.8)
    ann = flight.fly(0.2, hidden_from={"visible": [ANN]})[ANN]
    assert (ann.box, ann.predicted, len(flight.tracks)) == (None, False, 3)


def test_a_join_says_which_id_ended_and_reset_forgets_all():
    world, tracker, merged = World({ANN: THREE[ANN]}), TwoCameraTracker(StripeModel()), {}
    for time in np.arange(0, 1.2, STEP):
        for modality in MODALITIES:
            tracker.update(*world.film(modality, time)[:2], modality, time)
            merged |= tracker.views[modality].merged
    assert merged == {2: 1}
    tracker.reset()
    assert (tracker.update(*world.film("visible", 0)[:2], "visible", 0)[0].infrared_box, tracker.alignment) == (
        None,
        None,
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 12))])
def test_whatever_comes_an_id_and_a_name_are_on_one_track_and_joins_need_a_mapping(gallery, seed):
    rng, world, time = np.random.default_rng(seed), World(THREE), 0.0
    settings = TrackerSettings(memory=rng.choice([0, 2, 120]), max_gap=rng.choice([0, 5]), report_hidden=True)
    tracker = TwoCameraTracker(gallery.model, gallery, settings)
    for _ in range(120):
        time += rng.choice([0, 0.05, 3, 30], p=[0.1, 0.86, 0.03, 0.01])
        modality = MODALITIES[rng.integers(2)]
        frame, boxes, _ = world.film(modality, time, unseen=np.flatnonzero(rng.random(3) < 0.1))
        stray = np.sort(rng.uniform(-50, 350, (rng.poisson(0.2), 2, 2)), axis=1).reshape(-1, 4)
        frame = frame[:: rng.integers(2, 200), :: rng.integers(2, 200)] if rng.random() < 0.02 else frame
        tracks = tracker.update(frame, None if rng.random() < 0.1 else np.vstack([boxes, stray]), modality, time)
        ids, names = [track.id for track in tracks], [track.name for track in tracks if track.name]
        assert (len(set(ids)), len(set(names))) == (len(ids), len(names))
        assert all(track.box or track.infrared_box for track in tracks)
        assert all((track.name is None) == (track.basis is None) for track in tracks)
        assert tracker.alignment or not any(map(is_joined, tracks))


def test_mistakes_are_refused_with_a_remedy():
    model, frame = StripeModel(), portrait(ANN)
    with pytest.raises(ReidError, match="visible or infrared"):
        TwoCameraTracker(model).update(frame, [], None)
    with pytest.raises(ReidError, match="number of seconds"):
        TwoCameraTracker(model, expected_offset=float("nan"))
    model.modalities = ("visible",)
    with pytest.raises(ReidError, match="only visible pictures"):
        TwoCameraTracker(model)
