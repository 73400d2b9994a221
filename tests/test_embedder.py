from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from reid_fast import ReidError
from reid_fast.data.frames import as_boxes, scores_of
from tests.doubles import ColourModel, patch

FRAME = np.hstack([patch("red"), patch("blue")])
ROWS = [[20, 0, 40, 40, 0.9, 0], [0, 0, 20, 40, 0.4, 0]]


@pytest.mark.parametrize(
    ("boxes", "scores"),
    [
        (ROWS, None),
        (np.array(ROWS)[:, :5], None),
        (SimpleNamespace(xyxy=np.array(ROWS)[:, :4], confidence=np.array([0.9, 0.4])), [0.9, 0.4]),
        (SimpleNamespace(xyxy=np.array(ROWS)[:, :4], confidence=None), None),
        (
            SimpleNamespace(xyxy=torch.tensor(ROWS, requires_grad=True)[:, :4], conf=torch.tensor([0.9, 0.4])),
            [0.9, 0.4],
        ),
    ],
)
def test_boxes_as_detectors_give_them(boxes, scores):
    assert ColourModel().embed_boxes(FRAME, boxes, "visible").argmax(axis=1).tolist() == [2, 0]
    assert scores_of(boxes) == (pytest.approx(scores) if scores else None)


@pytest.mark.parametrize("boxes", [[], np.empty((0, 6)), SimpleNamespace(xyxy=np.empty((0, 4)))])
def test_no_boxes(boxes):
    assert as_boxes(boxes).shape == (0, 4)


@pytest.mark.parametrize("boxes", [[1, 2, 3, 4], [[1, 2, 3]], [[1, 2, 3, 4], [1]], "boxes", None, [{"x": 1}]])
def test_unusable_boxes(boxes):
    with pytest.raises(ReidError, match="The boxes"):
        as_boxes(boxes)


def test_a_visible_model_takes_one_channel_only_when_asked(tmp_path):
    model, grey = ColourModel(), FRAME[..., 0]
    model.modalities = ("visible",)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    for images in (grey, grey[..., None], grey.astype(np.uint16), [FRAME, tmp_path / "grey.png"]):
        with pytest.raises(ReidError, match="set modality to visible"):
            model.embed(images)
    with pytest.raises(ReidError, match="set modality to visible"):
        model.embed_boxes(grey, ROWS)
    np.testing.assert_array_equal(model.embed(grey, "visible"), model.embed(np.dstack([grey] * 3)))
