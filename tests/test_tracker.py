import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reid_fast
from reid_fast import ReidError
from reid_fast.data.preprocess import decode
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
