import json

import numpy as np
import pytest
from PIL import Image

from reid_fast import ReidError
from reid_fast.onboard.detection.mot import MotFile, mot_lines
from tests.helpers import SHARED, needs_real_data

CLEAN = "2,-1,10.5,20,30,40,0.9,-1,-1,-1\n1,-1,1,2,3,4,0.5,-1,-1,-1\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "det.txt").write_bytes(text.encode())
        return MotFile(tmp_path / "det.txt", **options)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        "Flight 3,,,\n\nFrame,ID,bb_left,bb_top,bb_width,bb_height,conf\n" + CLEAN + ",,,,,,\n",
        "frame id,track id,bb left,bb top,bb width,bb height\n" + CLEAN.replace("-1\n", "checked\n"),
        '"2.0","-1","1.05e1","20","30","40","0.9"\n1,7,1,2,3,4,.5',
    ],
)
def test_a_mot_file_as_people_save_it(read, text):
    detections = read(text)
    assert [part.tolist() for part in detections(2)] == [[[9.5, 19, 39.5, 59]], [0.9]]
    assert (detections(1).boxes.tolist(), detections(3).boxes.shape) == ([[0, 1, 3, 5]], (0, 4))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-1,-1,1,2,3,4", "Line 1 .* from 1"),
        ("1.5,-1,1,2,3,4", "Line 1 .* whole frames"),
        (CLEAN + "3,-1,1,2", "Line 3 .* not a detection"),
        ("1,-1,1,2\n" + CLEAN, "Line 1 .* not a detection"),
        ("frame,id,x1,y1,x2,y2\n" + CLEAN, "Line 1 .* left, top, width, height"),
        ("frame id x1 y1 x2 y2\n1 -1 1 2 3 4", "Line 1 .* left, top, width, height"),
        ("frame,id,x,y,w,h,class,score\n1,1,1,2,3,4,1,0.9", "Line 1 .* in that order"),
        ("hello", "no detections"),
        ("", "no detections"),
        ("1,-1,nan,2,3,4\n1,-1,1,2,0,4\n1,-1,1,2,3,-4\n1,-1,1e308,2,1e308,4", "no usable box"),
        ("1,-1,0.5,0.5,0.1,0.3,0.9", "no usable box.* one pixel"),
        ("1,1,1,2,3,4,0,1,1", '0, for "ignore"'),
        ("1,1,1,2,3,4,1,3,1", "no box to consider in class 1. Its classes are 3"),
        ("1,1,1,2,3,4,0.9,0,0\n1,2,1,2,3,4,0.9,1,1", "classes 0, 1.*--person-class"),
    ],
)
def test_bad_mot_files(read, text, cause):
    with pytest.raises(ReidError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("endings", "options", "kept"),
    [
        (["1,1,0.9", "1,3,1", "0,1,1", "0,7,1", "1,1,0"], {}, [0, 4]),  # ground truth since 2016
        (["1,1,0.9", "1,3,1"], {"person_class": 3}, [1]),
        (["1,-4.15,-7.3,0", "1,3,2.5,0", "0,1,1,0"], {}, [0, 1]),  # 2015's, with world coordinates
        (["1,1,17,0", "1,3,12,0"], {}, [0, 1]),
        (["1,0,0,0", "1,0,0,0"], {}, [0, 1]),
        (["0.9,-1,-1,-1", "0,-1,-1,-1", "-0.3,-1,-1,-1"], {}, [0, 1, 2]),  # scores, not flags
        (["1,1,0,2", "1,4,1,0"], {}, [0]),  # VisDrone's truncation and occlusion
        (["0.9,0,0", "0.8,2,1"], {"person_class": 0}, [0]),  # COCO's classes
    ],
)
def test_only_people_to_be_considered_are_kept(read, endings, options, kept):
    text = "".join(f"1,{row},{row + 1},1,30,40,{ending}\n" for row, ending in enumerate(endings))
    assert read(text, **options)(1).boxes[:, 0].tolist() == kept


@pytest.mark.parametrize(
    ("endings", "scores"),
    [(["", ""], [1, 1]), ([",-1", ",-1"], [1, 1]), ([",-1", ",2"], [-1, 2]), ([",nan", ",inf", ",0.5"], [1, 0.5])],
)
def test_scores_are_always_finite(read, endings, scores):
    assert read("".join(f"1,-1,1,2,3,4{ending}\n" for ending in endings))(1).scores.tolist() == scores


def frames(numbers):
    """Each box's left edge is the number of its frame."""
    return "".join(f"{number},-1,{number % 1000 + 1},1,30,40\n" for number in numbers)


@pytest.mark.parametrize(
    ("numbers", "labels", "found", "reported"),
    [
        ([0, 1, 2], None, [0, 1, 2], [1, 2, 3]),
        ([2, 3], None, [None, 2, 3], [1, 2, 3]),
        ([0, 1, 2], [1, 2, 3], [0, 1, 2], [1, 2, 3]),
        ([0, 2], [0, 1, 2], [0, None, 2], [1, 2, 3]),
        ([1, 2, 3], [0, 1, 2], [1, 2, 3], [1, 2, 3]),
        ([1, 2, 3], [60, 61, 62], [1, 2, 3], [1, 2, 3]),
        ([1, 2, 3], [2, 4, 6], [1, 2, 3], [1, 2, 3]),
        ([60, 62], [60, 61, 62], [60, None, 62], [60, 61, 62]),
        (range(1, 100), [60, 61, 62], [60, 61, 62], [60, 61, 62]),  # a part of the sequence
        ([1, 2, 3, 4], [1, 2, 4], [1, 2, 4], [1, 2, 4]),  # a file is missing
        ([1700000000005], [1700000000001, 1700000000005, 1700000000009], [None, 5, None], None),
    ],
)
def test_frames_count_from_1_or_0_or_go_by_their_names(read, numbers, labels, found, reported):
    detections = read(frames(numbers), frame_labels=labels)
    assert [next(iter(detections(place).boxes[:, 0]), None) for place in (1, 2, 3)] == found
    assert [detections.frame_number(place) for place in (1, 2, 3)] == (reported or labels)


def test_frame_numbers_that_fit_two_ways_are_asked_about(read):
    with pytest.raises(ReidError, match="--frame-numbers names or --frame-numbers from-1"):
        read(frames([1, 2]), frame_labels=[0, 1, 2])
    for numbering, left in ("names", 1), ("from-1", 2):
        assert read(frames([1, 2]), frame_labels=[0, 1, 2], numbering=numbering)(2).boxes[0, 0] == left
    for options, cause in [
        ({"numbering": "names"}, "not a folder"),
        ({"numbering": "from-1"}, "has a frame 0"),
        ({"numbering": "names", "frame_labels": [7, 8]}, "No frame with a person"),
    ]:
        with pytest.raises(ReidError, match=cause):
            read(frames([0, 1]), **options)


def test_a_file_that_outlasts_the_video(read, caplog):
    detections = read(frames([5, 6]))
    detections.check_length(6)
    assert not caplog.records
    detections.check_length(5)
    assert "goes on to frame 6" in caplog.text
    with pytest.raises(ReidError, match="starts at frame 5, after the video's end"):
        detections.check_length(4)


def test_written_pixels_count_from_1_and_the_score_is_kept():
    rows = [(7, (0, 10, 20.5, 50), 0.87654), (8, (0, 10, 20, 50), None)]
    assert mot_lines(3, rows).split() == [
        "3,7,1.00,11.00,20.50,40.00,0.8765,-1,-1,-1",
        "3,8,1.00,11.00,20.00,40.00,-1,-1,-1,-1",
    ]


def test_what_is_written_is_read_back(read):
    rng = np.random.default_rng(0)
    corners, scores = rng.uniform(-50, 4000, (200, 2)), rng.uniform(-1, 99, 200)
    boxes = np.hstack([corners, corners + rng.uniform(2, 500, (200, 2))])
    found = read(mot_lines(1, zip(range(200), boxes, scores, strict=True)))(1)
    np.testing.assert_allclose(found.boxes, boxes, atol=0.011)
    np.testing.assert_allclose(found.scores, scores, atol=1e-4)


def test_track_keeps_a_files_frame_numbers_boxes_and_scores(cli, bundles, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in 60, 61, 62:
        Image.new("RGB", (320, 240), (200, 90, 40)).save(tmp_path / "frames" / f"{number:06}.png")
    (tmp_path / "det.txt").write_text("".join(f"{number},-1,101,61,40,120,0.75\n" for number in (60, 61, 62)))
    command = "track", bundles["fp32"], "frames", "--modality", "visible", "--detections", "det.txt"
    lines = [json.loads(line) for line in cli(*command, "--mot", "out.txt").out.splitlines()]
    assert [line["frame"] for line in lines] == [60, 61, 62]
    assert [(track["box"], track["confidence"]) for track in lines[-1]["tracks"]] == [([100, 60, 140, 180], 0.75)]
    assert (tmp_path / "out.txt").read_text().split()[-1] == "62,1,101.00,61.00,40.00,120.00,0.75,-1,-1,-1"
    assert "best score in det.txt is 0.75" in cli(*command, "--min-score", 0.8).err


@needs_real_data
@pytest.mark.parametrize(("clip", "length", "boxes"), [("mot16_09", 525, 5257), ("pets09", 795, 4476)])
def test_real_ground_truth_has_as_many_people_as_motchallenge_counts(clip, length, boxes):
    truth = MotFile(SHARED / "video" / clip / "gt.txt")
    assert sum(len(truth(place).boxes) for place in range(1, length + 1)) == boxes
