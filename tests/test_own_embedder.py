"""`Tracker` with a user's own model, which has nothing but `embed_boxes`."""

import numpy as np
import pytest

import reid_fast
from reid_fast import ReidError
from tests.doubles import ColourModel

RED, BLUE, GREEN = (230, 40, 40), (30, 60, 230), (40, 200, 60)


class MeanColour:
    """Its rows are neither float32 nor of unit length. It notes what it is given."""

    def __init__(self):
        self.calls = []

    def embed_boxes(self, frame, boxes, modality):
        self.calls.append((frame, boxes, modality))
        pixels = np.atleast_3d(frame)
        return [[*pixels[y1:y2, x1:x2].mean(axis=(0, 1)), 50] for x1, y1, x2, y2 in boxes.astype(int)]


class Answers:
    """Gives `answer(number of boxes)` for the video's frames, once that is set."""

    answer = None

    def embed_boxes(self, frame, boxes, modality):
        return MeanColour().embed_boxes(frame, boxes, modality) if self.answer is None else self.answer(len(boxes))


def scene(*people):
    frame = np.full((240, 320, 3), 70, np.uint8)
    for colour, x in people:
        frame[60:180, x : x + 40] = colour
    return frame, [(x, 60, x + 40, 180) for _, x in people]


def test_its_embeddings_tell_who_has_returned():
    tracker = reid_fast.Tracker(MeanColour())
    for k in range(10):
        assert [t.id for t in tracker.update(*scene((RED, 20), (BLUE, 200)), time=k / 10)] == [1, 2]
    assert tracker.update(*scene(), time=2) == []
    for k in range(5):
        tracks = tracker.update(*scene((BLUE, 20), (GREEN, 110), (RED, 200)), time=20 + k / 10)
    assert [track.id for track in tracks] == [2, 3, 1]


@pytest.mark.parametrize(
    ("shape", "dtype", "modality"), [((240, 320, 3), np.uint8, "visible"), ((240, 320), np.uint16, "infrared")]
)
def test_it_is_given_what_the_protocol_promises(shape, dtype, modality):
    model, frame = MeanColour(), np.full(shape, 70, dtype)
    tracker = reid_fast.Tracker(model)
    boxes = [(-5.5, 10.2, 30.7, 80), (400, 0, 420, 50), (np.nan, 0, 20, 50)]
    assert [track.row for track in tracker.update(frame, boxes, time=0)] == [0]
    tracker.update(frame, [(200, 100, 240, 200)], time=0.1, scores=[0.1])  # too weak and too far to be embedded
    tracker.update(frame, [], time=0.2)

    (figures, _, _), (given_frame, given_boxes, given_modality) = model.calls
    assert (figures.shape[2:], figures.dtype) == (shape[2:], dtype)
    np.testing.assert_array_equal(given_frame, frame)
    assert (given_boxes.tolist(), given_modality) == ([[0, 10, 31, 80]], modality)


def test_it_may_return_a_torch_tensor():
    torch, model = pytest.importorskip("torch"), Answers()
    model.answer = lambda count: torch.ones(count, 4, dtype=torch.float16, requires_grad=True)
    assert [track.id for track in reid_fast.Tracker(model).update(*scene((RED, 20)), time=0)] == [1]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda count: None, "cannot be read as numbers"),
        (lambda count: np.ones(4), r"shape \(4,\) for 1 boxes. Return \(1, 4\)"),
        (lambda count: np.ones((count + 1, 4)), r"Return \(1, 4\)"),
        (lambda count: np.ones((count, 5)), r"Return \(1, 4\)"),
        (lambda count: np.full((count, 4), np.nan), "not finite"),
    ],
)
def test_a_bad_result_is_named_and_the_tracks_go_on(answer, cause):
    model = Answers()
    tracker = reid_fast.Tracker(model)
    tracker.update(*scene((RED, 20)), time=0)
    model.answer = answer
    with pytest.raises(ReidError, match=cause):
        tracker.update(*scene((RED, 20)), time=0.1)
    model.answer = None
    assert [track.id for track in tracker.update(*scene((RED, 20)), time=0.2)] == [1]


def test_it_takes_no_gallery_and_a_path_is_no_model(tmp_path):
    with (
        reid_fast.Gallery(tmp_path / "team.db", ColourModel()) as gallery,
        pytest.raises(ReidError, match="build MODEL"),
    ):
        reid_fast.Tracker(MeanColour(), gallery)
    with pytest.raises(ReidError, match=r"A str is not a model. Give the result of reid_fast.load"):
        reid_fast.Tracker("starter")
