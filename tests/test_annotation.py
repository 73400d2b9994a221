"""What is drawn on the annotated video."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import features

from reid_fast.onboard.tracking.results import Track
from reid_fast.onboard.video import annotation, lettering
from reid_fast.onboard.video.annotation import Annotator

GREY = np.full((360, 480, 3), 128, np.uint8)


def track(number, box, name=None, predicted=False):
    return Track(number, None, box, name, name, 0.5, predicted=predicted)


def label_areas(tracks):
    """A mask for each label, the time's first, as they are pasted."""
    areas, paste = [], annotation._Canvas.paste

    def spy(canvas, label, place):
        canvas.picture[...] = 0
        paste(canvas, np.ones_like(label), place)
        areas.append(canvas.picture[..., 0] == 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(annotation._Canvas, "paste", spy)
        Annotator().draw(GREY, tracks, 0)
    return areas


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(30, 120), st.integers(20, 120)), max_size=20))
def test_labels_cover_neither_each_other_nor_heads_and_every_name_is_shown(people):
    boxes = [(x, y, x + height // 3, y + height) for x, y, height in people]
    tracks = [track(k, box, f"walker-{k}" if k < 5 else None) for k, box in enumerate(boxes)]
    covered = np.sum(label_areas(tracks), axis=0)
    assert covered.max() == 1
    assert not any(covered[y1 : y1 + (y2 - y1) // 5, x1:x2].any() for x1, y1, x2, y2 in boxes)
    assert len(label_areas(tracks[:5])) == 1 + len(tracks[:5])


def test_twelve_people_in_one_spot_all_keep_their_names():
    assert len(label_areas([track(k, (200, 150, 220, 210), f"walker-{k}") for k in range(12)])) == 13


def test_a_predicted_box_has_only_corners():
    seen, predicted = (Annotator().draw(GREY, [track(1, (100, 100, 200, 300), predicted=p)], 0) for p in (False, True))
    corner_and_side = [300, 200], [100, 100]
    assert (seen[corner_and_side] != 128).any(axis=1).tolist() == [True, True]
    assert (predicted[corner_and_side] != 128).any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("seconds", "unix_time", "text"),
    [(59.996, None, "0:01:00.00"), (3723.4, 86401.5, "1:02:03.40  1970-01-02 00:00:01 UTC")],
)
def test_each_frame_shows_its_time(seconds, unix_time, text):
    ink = np.hstack([lettering.lettering(character, 12) for character in f" {text} "])
    drawn = Annotator().draw(GREY, [], seconds, unix_time)
    np.testing.assert_array_equal(drawn[: ink.shape[0], : ink.shape[1], 0], ink)


def test_a_frame_smaller_than_its_labels():
    assert Annotator().draw(GREY[:5, :7], [track(1, (-9, -9, 1e9, 1e9), "x" * 999)], 0).shape == (5, 7, 3)


def drawn(text):
    return lettering.lettering.__wrapped__(text, 24)  # past the cache


@pytest.mark.parametrize(("name", "latin"), [("张伟", "ZhangWei"), ("Дмитрий", "Dmitriy"), ("\ue000", "U+E000")])
def test_without_fonts_a_name_is_spelled_in_latin_letters(monkeypatch, caplog, name, latin):
    monkeypatch.setenv("PATH", "")
    np.testing.assert_array_equal(drawn(name), drawn(latin))
    assert "fonts-noto" in caplog.text


def test_hebrew_runs_from_right_to_left_or_else_is_spelled_out(monkeypatch):
    if not (features.check("raqm") and lettering._font_for("של", 24)):
        pytest.skip("needs FriBiDi and a Hebrew font")
    lamed = drawn("ל")  # the second letter of the two, so the one on the left
    np.testing.assert_array_equal(drawn("של")[:, : lamed.shape[1] - 1], lamed[:, :-1])
    monkeypatch.setattr(features, "check", lambda _: False)
    np.testing.assert_array_equal(drawn("של"), drawn("sl"))
