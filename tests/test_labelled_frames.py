"""COCO and YOLO labels, laid out as annotation tools export them."""

import json

import cv2
import numpy as np
import pytest

from reid_fast import ReidError
from reid_fast.data.labelled_frames import read_labelled_frames

PERSON = [10, 20, 30, 60]  # in a frame of 100 x 80
ROW = "0.2 0.5 0.2 0.5"


def coco(name, categories=((1, "person"), (2, "car")), **changes):
    boxes = [{"image_id": 7, "category_id": 1, "bbox": [10, 20, 20, 40], **changes}]
    boxes += [{"image_id": 7, "category_id": 2, "bbox": [50, 50, 9, 9]}] * (2 in dict(categories))
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": name, "width": 100, "height": 80}],
            "categories": [{"id": number, "name": label} for number, label in categories],
            "annotations": boxes,
        }
    )


def write(root, files):
    """A file without text is a picture."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture = cv2.imencode(".png", np.zeros((80, 100), np.uint8))[1].tobytes()
        (root / name).write_bytes(picture if text is None else text.encode())
    return root


LAYOUTS = {
    "COCO": {
        "annotations/captions_train2017.json": '{"images": [], "annotations": []}',
        "annotations/instances_train2017.json": coco("a.png"),
        "annotations/person_keypoints_train2017.json": coco("a.png"),
        "train2017/a.png": None,
        "val2017/a.png": None,
    },
    "CVAT": {"annotations/instances_default.json": coco("a.png"), "images/default/a.png": None},
    "Roboflow": {
        "train/_annotations.coco.json": coco("a.png", [(0, "people"), (1, "Person")], bbox=["10", "20", "20", "40"]),
        "train/a.png": None,
    },
    "Label Studio": {"result.json": "\ufeff" + coco("C:\\upload\\3\\A.PNG"), "images/a.png": None},
    "HIT-UAV": {
        "annotations/train.json": coco("a.png").replace("annotations", "annotation").replace("file_name", "filename"),
        "train/a.png": None,
    },
    "no sizes": {"labels.json": coco("a.png").replace(', "width": 100, "height": 80', ""), "data/a.png": None},
    "Ultralytics": {
        "data.yaml": "train: images/train\nnames:\n  0: car\n  1: person\n",
        "images/train/a.png": None,
        "labels/train/a.txt": f"0 0.5 0.5 0.1 0.1\n1 {ROW}\n",
    },
    "Roboflow YOLO": {
        "data.yaml": "names: ['human']",
        "train/images/a.b.png": None,
        "train/labels/a.b.txt": f"0 {ROW}",
    },
    "Darknet": {
        "obj.names": "car\r\nperson\r\n",
        "train.txt": "data/obj_train_data/a.png\r\n",
        "obj_train_data/a.png": None,
        "obj_train_data/a.txt": f"\ufeff1\t{ROW}  \r\n\r\n",
    },
    "labelImg": {"classes.txt": "person", "a.png": None, "a.txt": f"0.0 {ROW.replace('.', ',')}"},
    "with scores": {"Images/a.png": None, "Labels/a.txt": f"0 {ROW} 0.93"},
    "polygons": {"images/a.png": None, "labels/a.txt": "0 0.1 0.25 0.3 0.3 0.2 0.75"},
    "keypoints": {"d.yml": "kpt_shape: [1, 3]\nnames: [person]", "a.png": None, "a.txt": f"0 {ROW} 0.9 0.9 2"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tool_gives_the_same_person(tmp_path, layout):
    (frame,) = read_labelled_frames(write(tmp_path, LAYOUTS[layout])).train
    picture, people, ignored = frame.load()
    assert picture.shape == (80, 100) and "val" not in frame.path.parent.name and not len(ignored)
    np.testing.assert_allclose(people, [PERSON], atol=1e-9)


def test_crowds_count_neither_way_and_other_classes_can_be_people(tmp_path):
    labels = json.loads(coco("a.png", [(1, "swimmer"), (2, "DontCare"), (3, "person")]))
    labels["annotations"] += [{"image_id": 7, "category_id": 1, "bbox": [0, 0, 5, 5], "iscrowd": 1}]
    labels["annotations"] += [{"image_id": 7, "category_id": 1, "bbox": [200, 0, 5, 5]}]  # outside the frame
    write(tmp_path, {"a.png": None, "labels.json": json.dumps(labels)})
    with pytest.raises(ReidError, match=r"1 swimmer.*--set people="):
        read_labelled_frames(tmp_path)
    for name in ("Swimmer", "1"):
        _, people, ignored = read_labelled_frames(tmp_path, [name]).train[0].load()
        np.testing.assert_allclose(people, [PERSON])
        np.testing.assert_allclose(ignored, [[50, 50, 59, 59], [0, 0, 5, 5]])


def test_splits_come_from_folders_or_lists_or_else_from_the_last_frames(tmp_path):
    def names(folder, stems, **lists):
        files = {f"{stem}{end}": text for stem in stems for end, text in ((".png", None), (".txt", f"0 {ROW}"))}
        splits = read_labelled_frames(write(tmp_path / folder, files | {f"{k}.txt": v for k, v in lists.items()}))
        return ["".join(frame.path.stem for frame in split) for split in splits]

    assert names("1", ["train/a", "valid/b", "test/c"]) == ["a", "b", "c"]
    assert names("2", "abc", val="./images/a.png\n", test="C:\\c.png") == ["b", "a", "c"]
    assert names("test", "abcdefghij") == ["abcdefghi", "j", ""]
    assert names("3", ["test_flight/a", "train/b"]) == ["ab", "", ""]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": None}, "no labelled frames"),
        ({"a.png": None, "a.txt": "\n0 10 20 30 60"}, "Line 2 of .*a.txt"),
        ({"a.png": None, "a.txt": "0 0.5 nan 0.1 0.1"}, "Line 1"),
        ({"a.png": None, "a.txt": f"0 {ROW}\n1 {ROW}"}, "classes are: 0, 1"),
        ({"a.png": None, "a.json": coco("a.png")[:-5]}, "not valid JSON"),
        ({"a.png": None, "a.json": coco("a.png", bbox=[1, 2])}, "not COCO's"),
        ({"a.png": None, "a.json": coco("b.png")}, "has no b.png"),
        ({"x/a.png": None, "y/a.png": None, "a.json": coco("a.png")}, "may be"),
    ],
)
def test_labels_that_cannot_be_right_are_refused(tmp_path, files, message):
    with pytest.raises(ReidError, match=message):
        read_labelled_frames(write(tmp_path, files))


def test_boxes_drawn_on_a_picture_that_was_turned_are_refused(tmp_path):
    turned = coco("a.png").replace('"width": 100, "height": 80', '"width": 80, "height": 100')
    (frame,) = read_labelled_frames(write(tmp_path, {"a.png": None, "a.json": turned})).train
    with pytest.raises(ReidError, match="other proportions"):
        frame.load()
