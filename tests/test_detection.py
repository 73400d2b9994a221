"""Detectors, on stand-ins that have each exporter's names, metadata and layout."""

import json

import numpy as np
import pytest

from reid_fast import Detector, ReidError
from reid_fast.onboard.detection import exported
from reid_fast.onboard.detection.families import FAMILIES
from reid_fast.onboard.detection.mot import MotFile
from tests.doubles import constant_detector
from tests.helpers import ROOT, SHARED, needs_real_data, python

FRAME = np.full((100, 300, 3), (255, 51, 0), np.uint8)
PERSON = [60, 25, 90, 75]  # with a score of 0.8

# The input is 96 x 64. The frame is stretched over all of it, or letterboxed into its top 96 x 32.
SHARES, PIXELS, CORNERS = [0.25, 0.5, 0.1, 0.5], [24, 16, 9.6, 16], [19.2, 8, 28.8, 24]
CAR_SHARES, CAR, CAR_CORNERS = [0.8, 0.5, 0.2, 0.2], [70, 14, 20, 14], [60, 7, 80, 21]
CELLS = 12 * 8 + 6 * 4 + 3 * 2
LOGIT = np.log(0.8 / 0.2)


def rows(count, width, *firsts, rest=0):
    table = np.full((count, width), rest, np.float32)
    for row, values in zip(table, firsts, strict=False):
        row[: len(values)] = values
    return table[None]


def columns(*arguments):
    return rows(*arguments).transpose(0, 2, 1)


def raw_yolox():
    """The person is in column 1 and row 1 of the map with a stride of 16."""
    table = rows(CELLS, 85)
    table[0, 12 * 8 + 6 + 1, :6] = 0.5, 0, np.log(9.6 / 16), 0, 1, 0.8
    return table


def ultralytics(output, task="detect", names="{0: 'car', 1: 'person'}", **more):
    metadata = {"stride": "32", "task": task, "names": names, "imgsz": "[64, 96]", **more}
    masks = {"output1": np.zeros((1, 32, 16, 24))} if task == "segment" else {}
    return {"outputs": {"output0": output, **masks}, "metadata": metadata}


def queries(logits, names=("logits", "boxes"), metadata=None):
    boxes = rows(logits.shape[1], 4, SHARES, CAR_SHARES)
    outputs = {name: boxes if name in ("boxes", "pred_boxes", "dets") else logits for name in names}
    return {"outputs": outputs, "metadata": metadata}


def official_rtdetr(label=0, **more):
    labels, boxes = np.array([[label, 2]]), rows(2, 4, PERSON, [200, 10, 280, 60])
    return {"outputs": {"labels": labels, "boxes": boxes, "scores": np.array([[0.8, 0.9]])}, "size_input": True, **more}


def stored(softmax, normalise):
    return {"reid-fast": f'{{"person": 1, "softmax": {softmax}, "normalise": {normalise}}}', "source": "x"}


ANCHORS = columns(CELLS, 6, [*PIXELS, 0, 0.8], [24.2, 16, 9.6, 16, 0, 0.7], [*CAR, 0.9])
ANCHOR_ROWS = [*PIXELS, 0.8, 1], [*CAR, 1, 0, 0, 1]
FINAL = rows(300, 6, [*CORNERS, 0.8, 1], [*CAR_CORNERS, 0.9, 0])
TWO_CLASS_QUERIES = rows(300, 6, [*SHARES, 0.02, 0.8], [*CAR_SHARES, 0.9, 0.01])
SECOND_CLASS = rows(100, 4, [-20, LOGIT], [5], rest=-20)
RFDETR_NAMES = {"rfdetr_inference": json.dumps({"class_id_to_name": {"0": "car", "1": "Person"}})}

# By family, and then what is special about the export.
EXPORTS = {
    "ultralytics": ultralytics(ANCHORS, head="Detect", end2end="False", args="{'nms': False}"),
    "ultralytics, open sides": ultralytics(ANCHORS) | {"size": ("height", "width")},
    "ultralytics, no metadata": {"outputs": {"output0": columns(CELLS, 84, [*PIXELS, 0.8], [*CAR, 0, 0, 0.9])}},
    "ultralytics, pose": ultralytics(columns(CELLS, 56, [*PIXELS, 0.8, 30, 20, 1]), "pose", "{0: 'person'}"),
    "ultralytics, segment": ultralytics(columns(CELLS, 38, [*PIXELS, 0, 0.8, -3, 5]), "segment"),
    "ultralytics, VisDrone": ultralytics(
        columns(CELLS, 7, [*PIXELS, 0.2, 0.8], [*CAR, 0, 0, 0.9]), names="{0: 'pedestrian', 1: 'people', 2: 'car'}"
    ),
    "ultralytics-end2end": ultralytics(FINAL, head="Detect", end2end="True"),
    "ultralytics-end2end, nms": ultralytics(FINAL, end2end="False", args="{'batch': 1, 'nms': True}"),
    "ultralytics-end2end, early YOLOv10": ultralytics(FINAL),
    "ultralytics-end2end, pose": ultralytics(
        rows(300, 57, [*CORNERS, 0.8, 0, 30, 20, 1]), "pose", "{0: 'person'}", end2end="True"
    ),
    "ultralytics-rtdetr": ultralytics(rows(300, 6, [*SHARES, 0.8, 1], [*CAR_SHARES, 0.9, 0]), head="RTDETRDecoder"),
    "ultralytics-rtdetr, two scores": ultralytics(TWO_CLASS_QUERIES),
    "yolov5": {
        "outputs": {"output0": rows(3 * CELLS, 7, [*PIXELS, 0.8, 0, 1], [*CAR, 1, 1])},
        "metadata": {"stride": "32", "names": "['car', 'person']"},
    },
    "yolov6": {"outputs": {"outputs": rows(CELLS, 85, *ANCHOR_ROWS)}},
    "yolov6-end2end": {
        "outputs": {
            "num_dets": np.array([[2]]),
            "det_boxes": rows(3, 4, CAR_CORNERS, CORNERS),
            "det_scores": np.array([[0.9, 0.8, 0]]),
            "det_classes": np.array([[2, 0, -1]]),
        }
    },
    "yolov7": {"outputs": {"output": rows(3 * CELLS, 85, *ANCHOR_ROWS)}},
    "yolov7-end2end": {"outputs": {"output": np.array([[0, *CAR_CORNERS, 2, 0.9], [0, *CORNERS, 0, 0.8]])}},
    "yolox": {"outputs": {"output": raw_yolox()}},
    "yolox, decoded": {"outputs": {"output": rows(CELLS, 6, [*PIXELS, 0.8, 1])}},
    "rtdetr": official_rtdetr(),
    "rfdetr": queries(rows(300, 91, [-20, LOGIT], [-20, -20, 5], rest=-20), ("dets", "labels")),
    "rfdetr, named classes": queries(SECOND_CLASS, ("dets", "labels"), RFDETR_NAMES),
    "detr": queries(rows(100, 92, [0, np.log(4)], rest=-20), ("logits", "pred_boxes")),
    "detr, ours": queries(rows(100, 3, [0, np.log(4)], [5], rest=-20), metadata=stored("true", "true")),
    "deformable-detr, ours": queries(SECOND_CLASS, metadata=stored("false", "true")),
    "rtdetr-logits, ours": queries(SECOND_CLASS, metadata=stored("false", "false")),
    "rtdetr-logits": queries(rows(300, 80, [LOGIT], [-20, 5], rest=-20), ("logits", "pred_boxes")),
}


@pytest.fixture
def opened(tmp_path):
    return lambda export, **options: Detector(str(constant_detector(tmp_path / "d.onnx", **export)), "cpu", **options)


@pytest.fixture
def networks(monkeypatch):
    """The networks that detectors make, each with its `comparison` and its `last_inputs`."""
    made = []

    class Watched(exported.OnnxNetwork):
        def __init__(self, model, example, backend, agree, threads, **options):
            super().__init__(model, example, backend, agree, threads, **options)
            self.comparison = agree
            made.append(self)

        def run(self, inputs, *unpadded):
            self.last_inputs = inputs
            return super().run(inputs, *unpadded)

    monkeypatch.setattr(exported, "OnnxNetwork", Watched)
    return made


def assert_finds_the_person(detect):
    boxes, scores = detect(FRAME)
    np.testing.assert_allclose(np.hstack([boxes, scores[:, None]]), [[*PERSON, 0.8]], atol=1e-3)


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_is_recognised_and_gives_the_person_in_frame_pixels(opened, export):
    detect = opened(EXPORTS[export])
    assert detect.family == export.split(",")[0]
    assert_finds_the_person(detect)


def test_each_family_is_tested_and_documented():
    page = (ROOT / "docs" / "detectors.md").read_text()
    assert set(FAMILIES) == {export.split(",")[0] for export in EXPORTS} | {"yolox-legacy"}
    assert [family for family in FAMILIES if f"| `{family}` |" not in page] == []


UNIT, IMAGENET, GREY = [1, 0.2, 0], [2.2489, -1.1429, -1.8044], [114 / 255] * 3


@pytest.mark.parametrize(
    ("export", "family", "picture_rows", "colour", "padding"),
    [
        *[(name, None, 32, UNIT, GREY) for name in ("ultralytics", "yolov5", "yolov6", "yolov7")],
        *[(f"{name}-end2end", None, 32, UNIT, GREY) for name in ("ultralytics", "yolov6", "yolov7")],
        ("yolox", None, 32, [0, 51, 255], [114] * 3),
        ("yolox", "yolox-legacy", 32, IMAGENET, [-0.1657, -0.0399, 0.1825]),
        *[(name, None, 64, UNIT, 0) for name in ("ultralytics-rtdetr", "rtdetr", "rtdetr-logits, ours")],
        *[(name, None, 64, IMAGENET, 0) for name in ("rfdetr", "detr, ours", "deformable-detr, ours")],
    ],
)
def test_each_family_gets_the_input_that_its_makers_give_it(
    opened, networks, export, family, picture_rows, colour, padding
):
    expected = np.full((64, 96, 3), padding, float)
    expected[:picture_rows] = colour
    opened(EXPORTS[export], family=family)(FRAME[..., ::-1], "bgr")
    np.testing.assert_allclose(networks[0].last_inputs["images"][0].transpose(1, 2, 0), expected, atol=1e-4)


def test_the_second_input_is_the_width_and_then_the_height(opened, networks):
    opened(EXPORTS["rtdetr"])(FRAME)
    assert networks[0].last_inputs["orig_target_sizes"].tolist() == [[300, 100]]


def test_a_detector_of_one_channel_gets_grey(opened, networks):
    assert_finds_the_person(opened(EXPORTS["ultralytics"] | {"channels": 1}))
    assert networks[0].last_inputs["images"][0, :, 0, 0].tolist() == pytest.approx([106 / 255])


@pytest.mark.parametrize(
    ("export", "listed", "options"),
    [
        ({"outputs": {"output0": TWO_CLASS_QUERIES}}, "ultralytics-rtdetr", {"person_class": 1}),
        ({"outputs": {"output0": FINAL}}, "ultralytics-end2end", {"person_class": 1}),
        ({"outputs": {"y": rows(CELLS, 85, [*PIXELS, 0.8, 1])}}, "yolov5, yolov6, yolov7, yolox, yolox-legacy", {}),
        (queries(SECOND_CLASS), "rfdetr, detr, deformable-detr, rtdetr-logits", {"person_class": 1}),
    ],
)
def test_a_file_that_does_not_name_its_family_is_asked_about(opened, export, listed, options):
    with pytest.raises(ReidError, match=f"--detector-family.*: {listed}.$"):
        opened(export)
    assert_finds_the_person(opened(export, family=listed.split(", ")[-1], **options))


def test_a_file_that_may_be_bytetracks_is_asked_about(opened):
    with pytest.raises(ReidError, match=r": yolox, yolox-legacy\.$"):
        opened({"outputs": {"output": rows(13566, 6)}, "size": (608, 1088)})


@pytest.mark.parametrize(
    ("export", "family"),
    [
        ("yolox", "yolov6"),
        ("yolov7", "yolox"),
        ("ultralytics", "yolov5"),
        ("yolov5", "ultralytics"),
        ("ultralytics-rtdetr", "ultralytics-end2end"),
        ("ultralytics-end2end", "ultralytics-rtdetr"),
        ("rtdetr", "rfdetr"),
    ],
)
def test_a_family_that_does_not_fit_the_outputs_is_an_error(opened, export, family):
    with pytest.raises(ReidError, match=f"not those of {family}.* one that fits: .*{export}"):
        opened(EXPORTS[export], family=family)


@pytest.mark.parametrize(
    ("export", "cause"),
    [
        (ultralytics(ANCHORS, names="{0: 'car', 1: 'walker'}"), "no class named person, but: 0 car, 1 walker"),
        (queries(SECOND_CLASS, ("dets", "labels")), "has 4 classes, and does not name them"),
        (official_rtdetr(1, weights={"decoder.enc_score_head.bias": np.zeros(3, "f4")}), "has 3 classes"),
    ],
)
def test_the_class_for_people_is_never_guessed(opened, export, cause):
    with pytest.raises(ReidError, match=f"{cause}.*--person-class"):
        opened(export)
    assert_finds_the_person(opened(export, person_class=1))


@pytest.mark.parametrize(
    ("export", "options", "cause"),
    [
        ({"outputs": {"logits": np.zeros((1, 1000))}}, {}, "fit no known detector"),
        ({"outputs": {"output": np.zeros((1, 3, 8, 12, 85))}}, {}, "needs --grid"),
        (EXPORTS["yolox"] | {"channels": 4}, {}, "one float input"),
        (ultralytics(ANCHORS, task="obb"), {}, "for the task obb"),
        (ultralytics(ANCHORS, names="{0: person"), {}, "metadata .* cannot be read"),
        (EXPORTS["detr"], {"person_class": 91}, "no class 91"),
        (EXPORTS["detr"], {"family": "yolo"}, "no detector family 'yolo'.* yolox"),
        (EXPORTS["detr"], {"tiles": 0}, "from 1 to 16"),
    ],
)
def test_what_cannot_be_used_is_refused(opened, export, options, cause):
    with pytest.raises(ReidError, match=cause):
        opened(export, **options)


def test_boxes_that_are_not_finite_or_lie_in_the_padding_are_dropped(opened):
    found = [[*CORNERS, 0.8, 0], [np.nan, 20, 70, 40, 0.9, 0], [50, 20, np.inf, 40, 0.9, 0], [50, 40, 70, 60, 0.9, 0]]
    assert_finds_the_person(opened({"outputs": [found]}))


def test_tiles_add_their_own_boxes_but_none_that_an_inner_edge_cuts(opened):
    export = ultralytics(rows(300, 5, [0.5, 0.5, 0.1, 0.1, 0.8], [0.95, 0.5, 0.1, 0.1, 0.9]), names="{0: 'person'}")
    boxes, _ = opened(export, tiles=2)(np.zeros((180, 180), np.uint16))
    centres = {tuple(centre) for centre in np.rint((boxes[:, :2] + boxes[:, 2:]) / 2).tolist()}
    assert centres == {(90, 90), (171, 90), (175, 50), (175, 130), *((x, y) for x in (50, 130) for y in (50, 130))}


ANN, BOB, NEAR_ANN = [10, 10, 30, 50, 0.8, 1], [60, 10, 80, 50, 0.31, 1], [13, 10, 33, 50, 0.79, 1]


@pytest.mark.parametrize(
    ("exact", "fast", "verdict"),
    [
        ([ANN, BOB], [[60.3, 10, 80, 50.3, 0.29, 1], [10.2, 10, 30, 49.8, 0.81, 1]], True),  # rounded and reordered
        ([ANN, NEAR_ANN], [ANN, [*NEAR_ANN[:4], 0.81, 1]], True),  # a near tie goes the other way
        ([ANN, [*CAR_CORNERS, 0.9, 0]], [ANN], True),  # only people count
        ([ANN, BOB], [ANN], False),
        ([ANN], [ANN, BOB], False),
        ([ANN], [NEAR_ANN], False),
        ([ANN], [[*ANN[:4], 0.7, 1]], False),
        ([ANN], [[np.nan] * 6], False),
        ([[*CAR_CORNERS, 0.9, 0], [*ANN[:4], 0.15, 1]], [], None),
    ],
)
def test_two_precisions_are_compared_on_people(opened, networks, exact, fast, verdict):
    opened(EXPORTS["ultralytics-end2end"])
    assert networks[0].comparison({"output0": rows(300, 6, *exact)}, {"output0": rows(300, 6, *fast)}) is verdict


def test_the_tensorrt_path_on_the_stand_ins(standin, tmp_path):
    """This checks our own logic only."""
    code = (
        "import pathlib, sys, numpy; from reid_fast.onboard.detection.detector import Detector;"
        "print(Detector(pathlib.Path(sys.argv[1]), 'tensorrt')(numpy.zeros((100, 300), 'u1')).boxes.round().tolist())"
    )
    path = constant_detector(tmp_path / "d.onnx", [[[*CORNERS, 0.8, 0]]])
    result = python("-c", code, path, **standin)
    assert result.stdout.strip() == "[[60.0, 25.0, 90.0, 75.0]]", result.stderr


@needs_real_data
def test_a_real_detector_from_one_command_finds_real_people(cli, tmp_path):
    pytest.importorskip("transformers")
    from reid_fast.onboard.video.sources import find_source

    result = cli("detector", "--height", 384, "--width", 512)
    assert result.ok, result.err
    clip = SHARED / "video" / "pets09"
    boxes, scores = Detector(tmp_path / "detector.onnx", "cpu")(
        next(find_source(str(clip / "video.mp4")).read()).pixels()
    )
    errors = np.abs(MotFile(clip / "gt.txt")(1).boxes[:, None] - boxes[scores > 0.5]).max(axis=2)
    assert (len(errors), errors.min(axis=1).max() < 20) == (3, True)
