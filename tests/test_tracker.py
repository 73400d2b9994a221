from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reid_fast
from reid_fast import ReidError, TrackerSettings
from reid_fast.data.preprocess import decode
from reid_fast.onboard.tracking.appearance import Whitening
from reid_fast.onboard.tracking.association import Association
from reid_fast.onboard.tracking.colours import colour_signatures
from reid_fast.onboard.tracking.observations import observe
from tests.doubles import COLOURS, ColourModel
from tests.helpers import SHARED, needs_real_data

GROUND = cv2.resize(np.random.default_rng(0).integers(200, size=(40, 60, 3), dtype=np.uint8), (600, 400))


class Scene:
    """People are coloured patches whose shade flickers, at ten frames a second."""

    def __init__(self, **settings):
        self.model, self.time, self.rng = ColourModel(), 0.0, np.random.default_rng(0)
        self.tracker = reid_fast.Tracker(self.model, **settings)

    def show(self, *people, frames=1, height=40, pan=0):
        for _ in range(frames):
            world = GROUND.copy()
            for colour, x in people:
                world[150 : 150 + height, 100 + x : 120 + x] = COLOURS[colour] + self.rng.integers(-5, 6, 3)
            boxes = [(x - pan, 50, x - pan + 20, 50 + height) for _, x in people]
            self.time += 0.1
            tracks = self.tracker.update(world[100:340, 100 + pan : 420 + pan], boxes, "visible", self.time)
        return tracks

    def ids(self, *people, **settings):
        return [track.id for track in self.show(*people, **settings)]


def test_someone_who_returns_keeps_their_id_until_forgotten():
    scene = Scene(memory=20)
    assert scene.ids(("red", 10), ("green", 100), frames=8) == [1, 2]
    assert scene.ids(frames=100) == []
    assert scene.ids(("blue", 10), ("red", 200), ("pink", 100), frames=3) == [3, 1, 4]
    scene.show(frames=110)
    assert scene.ids(("green", 100), ("red", 10), frames=3) == [5, 1]


def test_people_who_meet_and_turn_back_keep_their_ids():
    scene = Scene()
    for gap in [*range(60, 0, -4), *range(0, 60, 4)]:
        ids = scene.ids(("red", 150 - gap), ("green", 150 + gap)) if gap > 8 else scene.ids()
    assert ids == [1, 2]


def figure_frame(x, shirt=(230, 40, 40), trousers=(20, 20, 20)):
    """A plain frame with one drawn person, and their box."""
    frame = np.full((240, 320, 3), 70, np.uint8)
    frame[60:120, x : x + 40], frame[120:180, x + 4 : x + 36] = shirt, trousers
    return frame, np.array([[x, 60, x + 40, 180]])


def ids_of(model, shots, fps):
    """The ids reported over these frames and boxes, where None is a frame without anyone."""
    tracker, empty = reid_fast.Tracker(model), (np.full((240, 320, 3), 70, np.uint8), [])
    return [t.id for k, shot in enumerate(shots) for t in tracker.update(*(shot or empty), "visible", k / fps)]


@pytest.fixture(params=["colours", "hff", "edge"])
def any_model(request, made):
    if request.param == "colours":
        return ColourModel()
    return reid_fast.load(made.bundle(request.param, "fp32"), "cpu")


def test_one_person_keeps_one_id_however_rare_the_boxes(any_model):
    frame, box = figure_frame(100)
    assert ids_of(any_model, [(frame, box if k % 8 == 0 else []) for k in range(33)], fps=30) == [1] * 5
    assert ids_of(any_model, [figure_frame(40 + 45 * k) for k in range(6)], fps=2) == [1] * 6  # they never overlap


@pytest.mark.parametrize(("seconds", "x"), [(2, 100), (30, 220)])
def test_someone_alone_keeps_their_id_on_return(any_model, seconds, x):
    frame, box = figure_frame(x)
    shots = [figure_frame(100)] * 10 + [None] * 5 * seconds + [(frame, box + 3)] * 5
    assert ids_of(any_model, shots, fps=5) == [1] * 15


@pytest.mark.parametrize("frames_between", [0, 3, 45])
def test_a_stranger_in_the_same_place_gets_a_new_id_at_once(any_model, frames_between):
    stranger = figure_frame(100, shirt=(30, 60, 230), trousers=(240, 240, 240))
    shots = [figure_frame(100)] * 15 + [None] * frames_between + [stranger] * 10
    assert ids_of(any_model, shots, fps=15) == [1] * 15 + [2] * 10


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("fps", "dimension", "shared"), [(30, 64, 0), (5, 256, 5), (2, 600, 20)])
def test_a_crowd_is_followed_at_any_rate_and_on_any_scale_of_similarity(seed, fps, dimension, shared):
    """With a large `shared` part, strangers' raw cosines are above 0.99. A fifth of the boxes are missing."""
    rng, people = np.random.default_rng(seed), 12
    common = shared * rng.normal(size=dimension)

    def embed(looks):
        vectors = common + looks + 0.5 * rng.normal(size=looks.shape)
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    association = Association(TrackerSettings(), embed(rng.normal(size=(16, dimension))))
    looks, pairs = rng.normal(size=(people, dimension)), []
    starts, velocities = rng.uniform((300, 150), (900, 500), (people, 2)), rng.uniform(-1, 1, (people, 2)) * (40, 15)
    for time in np.arange(0, 6, 1 / fps):
        seen = rng.permutation(people)[: 10 if time else people]
        corners = (starts + velocities * time + rng.normal(0, 2, (people, 2)))[seen]
        observations = observe(np.hstack([corners, np.add(corners, (40, 100))]), np.ones(len(seen)), 0.5, (720, 1280))
        association.advance(time, None)
        links = association.match(observations, embed(looks[seen]).__getitem__)
        pairs += zip(seen[links.rows], links.ids, strict=True)
    assert len(set(pairs)) == len({track for _, track in pairs}) == people
    assert len(pairs) > 0.97 * 10 * 6 * fps


@pytest.mark.parametrize(("people", "dimension"), [(1, 256), (1, 8), (6, 256), (6, 8)])
def test_motion_carries_the_tracks_where_embeddings_are_noise(people, dimension):
    rng = np.random.default_rng(0)

    def noise(rows):
        return rng.standard_normal((len(rows), dimension), np.float32)

    association = Association(TrackerSettings(), noise(range(16)))
    for time in np.arange(0, 10, 0.1):
        corners = np.c_[100 + 150 * np.arange(people) + 30 * time, np.full(people, 200)] + rng.normal(0, 2, (people, 2))
        observations = observe(np.hstack([corners, np.add(corners, (40, 100))]), np.ones(people), 0.5, (720, 1280))
        association.advance(time, None)
        assert association.match(observations, noise).ids.tolist() == list(range(1, people + 1))


def test_whitening_shrinks_what_varies_and_keeps_stored_vectors_comparable():
    rng, whiten = np.random.default_rng(0), Whitening(8)
    stored = whiten(np.eye(8, dtype=np.float32))
    for _ in range(100):
        change = whiten.learn(whiten((rng.normal(size=(20, 8)) * [10, 1, 1, 1, 1, 1, 1, 1]).astype(np.float32)))
        stored = stored if change is None else stored @ change
    np.testing.assert_allclose(stored, whiten(np.eye(8, dtype=np.float32)), atol=1e-4)
    assert np.linalg.norm(stored[0]) < 0.45 * np.linalg.norm(stored[1])


def test_frames_that_the_detector_skips_give_predicted_boxes():
    tracker = reid_fast.Tracker(ColourModel())
    assert tracker.update(figure_frame(0)[0], None, "visible", -1) == []
    for k in range(60):
        frame, box = figure_frame(20 + 3 * k)
        detected = k % 7 == 0
        (track,) = tracker.update(frame, box if detected else None, "visible", k / 30, [0.9] if detected else None)
        assert (track.id, track.row, track.confidence) == ((1, 0, 0.9) if detected else (1, None, None))
        assert track.predicted is not detected
        if k > 28:  # standing still since the last box would be off by up to 18 pixels
            np.testing.assert_allclose(track.box, box[0], atol=5)
    assert tracker.update(frame, None, "visible", 8) == []  # too long after the last box


def test_nobody_is_predicted_whom_the_detector_has_missed_or_the_camera_has_left():
    tracker, boxes = reid_fast.Tracker(ColourModel()), [(10, 10, 30, 50), (200, 10, 220, 50), (400, 10, 420, 50)]
    tracker.update(GROUND, boxes, "visible", 0)
    tracker.update(GROUND, boxes[:2], "visible", 0.1)
    (track,) = tracker.update(GROUND, None, "visible", 0.2, camera_motion=[[1, 0, -100], [0, 1, 5]])
    assert (track.id, track.box) == (2, pytest.approx((100, 15, 120, 55), abs=0.5))
    tracker.update(GROUND, [], "visible", 0.3)
    assert tracker.update(GROUND, None, "visible", 0.4) == []


@pytest.mark.parametrize(("settings", "frames_shown"), [({}, range(8, 19)), ({"confirm_time": 0}, [20])])
def test_a_faint_newcomer_waits_and_a_faint_flash_is_never_reported(settings, frames_shown):
    tracker, shown = reid_fast.Tracker(ColourModel(), settings=TrackerSettings(**settings)), []
    boxes, scores = [(10, 10, 30, 50), (200, 10, 220, 50), (400, 300, 420, 340)], [0.9, 0.52, 0.52]
    for k, count in enumerate([1, 1, 3] + [2] * 19):
        shown += [track.row for track in tracker.update(GROUND, boxes[:count], "visible", k / 20, scores[:count])]
    assert shown.count(1) in frames_shown
    assert shown.count(2) == (1 if settings else 0)


def passing_behind(frames=30):
    """At ten frames a second, green walks behind red, who stands still. Gives each frame, its boxes and green's box."""
    for k in range(frames):
        frame, red, green = GROUND.copy(), (200, 100, 270, 260), (100 + 8 * k, 110, 140 + 8 * k, 230)
        for colour, (x1, y1, x2, y2) in (("green", green), ("red", red)):
            frame[y1:y2, x1:x2] = COLOURS[colour]
        yield frame, [red] if 190 < green[0] < 240 else [red, green], green


@pytest.mark.parametrize("report_hidden", [False, True])
def test_someone_behind_another_is_reported_only_if_asked(report_hidden):
    tracker = reid_fast.Tracker(ColourModel(), settings=TrackerSettings(report_hidden=report_hidden))
    for k, (frame, boxes, green) in enumerate(passing_behind()):
        tracks = tracker.update(frame, boxes, "visible", k / 10)
        hidden = [(2, None, True)] if report_hidden else []
        assert [(t.id, t.row, t.predicted) for t in tracks[1:]] == ([(2, 1, False)] if len(boxes) == 2 else hidden)
        for track in tracks[1:]:
            np.testing.assert_allclose(track.box, green, atol=8)


def test_someone_who_vanishes_in_the_open_is_not_reported_as_hidden():
    scene = Scene(settings=TrackerSettings(report_hidden=True))
    scene.show(("red", 10), ("green", 100), frames=10)
    assert scene.ids(("red", 10)) == [1]


def test_a_box_around_two_people_for_a_moment_starts_no_track():
    tracker, pair, both = (
        reid_fast.Tracker(ColourModel()),
        [(100, 50, 140, 170), (145, 50, 185, 170)],
        (100, 50, 185, 170),
    )
    for k in range(20):
        boxes, scores = ([*pair, both], [0.8, 0.8, 0.9]) if 10 <= k < 13 else (pair, [0.8, 0.8])
        assert [(t.id, t.row) for t in tracker.update(GROUND, boxes, "visible", k / 10, scores)] == [(1, 0), (2, 1)]


@pytest.mark.parametrize(("score", "most_left", "least_left"), [(0.8, 0.65, 0), (1, 1, 1), (None, 1, 1)])
def test_a_detectors_boxes_are_steadied_and_labelled_ones_are_not(score, most_left, least_left):
    tracker, truth = reid_fast.Tracker(ColourModel()), np.array([200, 100, 260, 260])
    given = truth + np.random.default_rng(0).normal(0, 4, (60, 1)) * [-1, -1, 1, 1]  # the box swells and shrinks
    reported = [
        tracker.update(GROUND, [box], "visible", k / 30, score and [score])[0].box for k, box in enumerate(given)
    ]
    assert least_left <= np.abs(reported - truth).mean() / np.abs(given - truth).mean() <= most_left


def test_a_weak_box_far_from_every_track_is_not_embedded():
    scene, boxes = Scene(), [(10, 10, 30, 50), (400, 300, 420, 340)]
    scene.tracker.update(GROUND, boxes[:1], "visible", 0)
    before = scene.model.crops
    scene.tracker.update(GROUND, boxes, "visible", 0.1, scores=[0.3, 0.3])
    assert scene.model.crops - before == 1


def test_scores_come_with_the_boxes_and_may_be_on_any_scale():
    for min_score, scores in ((50, [20, 90]), (-0.5, [-1, 0.25]), (0.5, [np.nan, 0.75])):
        found = SimpleNamespace(xyxy=np.array([(10, 10, 30, 50), (90, 10, 110, 50)]), confidence=np.array(scores))
        (track,) = reid_fast.Tracker(ColourModel(), min_score=min_score).update(GROUND, found, "visible")
        assert (track.row, track.confidence) == (1, scores[1])


def test_ids_survive_a_change_of_modality_and_of_resolution():
    tracker, boxes = reid_fast.Tracker(ColourModel()), np.array([(100, 100, 140, 200), (300, 100, 340, 200)])
    for k in range(5):
        tracker.update(GROUND, boxes, "visible", k / 10)
    for k in range(5, 10):
        assert [t.id for t in tracker.update(GROUND[::2, ::2, 0], boxes[::-1] / 2, "infrared", k / 10)] == [2, 1]


def test_reset_starts_another_video():
    scene = Scene()
    scene.show(("red", 10), ("green", 100), frames=5)
    scene.tracker.reset()
    scene.time = 0
    assert scene.ids(("green", 100)) == [1]


def test_only_the_most_recent_people_are_remembered():
    scene = Scene(settings=TrackerSettings(max_remembered=1))
    scene.show(("red", 10), ("green", 100), ("blue", 200), frames=10)
    scene.show(("green", 100), ("blue", 200), frames=10)
    scene.show(("blue", 200), frames=10)
    assert scene.ids(("red", 10), ("green", 100), ("blue", 200), frames=3) == [4, 2, 3]


@pytest.mark.parametrize("bad", [{"memory": -1}, {"min_score": np.nan}, {"max_gap": np.inf}, {"confirm_time": "1"}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ReidError, match=next(iter(bad))):
        TrackerSettings(**bad)


def test_lookalikes_keep_their_ids_under_a_jerking_camera():
    scene = Scene()
    for pan in (0, 0, 0, 25, 0, -20, 5, 30):
        assert scene.ids(("red", 100), ("red", 125), ("red", 150), pan=pan) == [1, 2, 3]


@pytest.mark.parametrize(("step", "seconds", "least"), [(25, 0.1, 3), (0, 6, 12)])
def test_someone_too_fast_for_the_frame_rate_is_still_reported(step, seconds, least):
    tracker = reid_fast.Tracker(ColourModel())
    boxes = [[(step * k, 50, step * k + 30, 120)] for k in range(12)]
    assert sum(len(tracker.update(GROUND, box, "visible", k * seconds)) for k, box in enumerate(boxes)) >= least


def test_a_weak_box_continues_a_track_and_starts_none():
    tracker, boxes = reid_fast.Tracker(ColourModel()), [(10, 10, 30, 50), (90, 10, 110, 50)]
    for scores in ([0.2, 0.9], [0.2, 0.2]):
        assert [(t.id, t.row) for t in tracker.update(GROUND, boxes, "visible", scores=scores)] == [(1, 1)]


coordinates = st.one_of(st.floats(-50, 700), st.sampled_from([np.nan, np.inf, -np.inf, 1e300, 0.25, 0.26]))


@given(st.lists(st.lists(st.tuples(*[coordinates] * 4), max_size=5), min_size=1, max_size=5))
def test_strange_boxes_neither_crash_nor_shift_the_others(frames):
    tracker, good = reid_fast.Tracker(ColourModel()), (200.5, 100.5, 230.0, 180.0)
    tracker.update(GROUND, [good], "visible", 0)
    for number, strange in enumerate(frames):
        boxes = [*strange, good]
        tracks = tracker.update(GROUND, boxes, "visible", number / 10)
        assert tracks[-1].row == len(strange)
        assert all(track.box == boxes[track.row] for track in tracks)
        assert len({track.id for track in tracks}) == len(tracks)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"time": 0.5}, "rising seconds"),
        ({"scores": [1, 1]}, "one score for each"),
        ({"camera_motion": np.eye(3)}, "2x3"),
        ({"time": np.nan}, "rising seconds"),
        ({"time": "noon"}, "read as numbers"),
        ({"scores": ["high"]}, "read as numbers"),
        ({"color": "black-hot"}, "Only infrared"),
        ({"boxes": np.ones((2001, 4))}, "limit is 2,000"),
        ({"modality": None}, "could be either"),
    ],
)
def test_a_bad_call_leaves_the_tracks_as_they_were(arguments, cause):
    tracker, good = reid_fast.Tracker(ColourModel()), {"boxes": [(9, 9, 30, 50)], "modality": "visible", "time": 1}
    before = tracker.update(GROUND, **good)
    with pytest.raises(ReidError, match=cause):
        tracker.update(GROUND, **good | arguments)
    assert tracker.update(GROUND, **good) == before


@needs_real_data
@pytest.mark.parametrize("name", ["people_lab.png", "man_in_water.tiff"])
def test_raw_thermal_frames_match_despite_offset_hot_pixel_and_polarity(bundles, name):
    model, counts, box = (
        reid_fast.load(bundles["fp32"], "cpu"),
        decode(SHARED / "thermal16" / name),
        [(20, 10, 70, 110)],
    )
    spoiled = counts + 3000
    spoiled[50, 40] = 65535
    expected = model.embed_boxes(counts, box)[0]
    assert model.embed_boxes(spoiled, box)[0] @ expected > 0.999
    assert model.embed_boxes(~counts, box, color="black-hot")[0] @ expected > 0.9999
    assert [track.id for track in reid_fast.Tracker(model).update(spoiled, box)] == [1]


class ColourBlind:
    """Sees only the brightness of each quarter of a box, much as a cross-modal model ignores colour."""

    def embed_boxes(self, frame, boxes, modality):
        crops = [frame[y1:y2, x1:x2] for x1, y1, x2, y2 in boxes.astype(int)]
        return [[quarter.mean() for quarter in np.array_split(crop, 4)] for crop in crops]


@pytest.mark.parametrize(("modality", "ids"), [("visible", [1, 2]), ("infrared", [1, 1])])
def test_colour_parts_visible_people_whom_the_model_cannot(modality, ids):
    shots = [figure_frame(100, shirt=(230, 40, 40))] * 15 + [figure_frame(100, shirt=(40, 40, 230))] * 5
    tracker = reid_fast.Tracker(ColourBlind())
    seen = [tracker.update(frame, boxes, modality, k / 15)[0].id for k, (frame, boxes) in enumerate(shots)]
    assert seen == [ids[0]] * 15 + [ids[1]] * 5


def test_colour_signatures_do_not_depend_on_channel_order_or_depth():
    frame, boxes = figure_frame(100)
    expected = colour_signatures(frame, boxes)
    np.testing.assert_allclose(colour_signatures(frame[..., ::-1], boxes, "bgr"), expected, atol=1e-6)
    np.testing.assert_allclose(colour_signatures(frame * np.uint16(257), boxes), expected, atol=1e-6)
    assert colour_signatures(frame, np.empty((0, 4))).shape == (0, 18)


def test_a_weak_box_is_embedded_only_where_its_looks_could_decide():
    scene, frame = Scene(), GROUND[:240, :320].copy()
    frame[50:90, 100:120] = COLOURS["red"]
    person, beside = (100, 50, 120, 90), (102, 50, 122, 90)

    def crops_and_rows(boxes, scores):
        before, scene.time = scene.model.crops, scene.time + 0.1
        tracks = scene.tracker.update(frame, boxes, "visible", scene.time, scores)
        return scene.model.crops - before, [track.row for track in tracks]

    for _ in range(8):
        crops_and_rows([person], [0.9])
    assert crops_and_rows([person, beside], [0.9, 0.3]) == (1, [0])
    assert crops_and_rows([beside], [0.3]) == (1, [0])
