"""Enrolling from whole photos."""

import io
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from reid_fast.onboard.photos.photo import Photo
from reid_fast.onboard.photos.scenes import why_a_scene
from tests.doubles import COLOURS, ColourModel, constant_detector
from tests.helpers import SHARED, needs_real_data

# In the pixels of a detector that takes 96 x 64. The photos are 20 times that, so they are shrunk for it.
PEOPLE = {"red": (8, 10, 24, 58), "green": (40, 10, 56, 58), "blue": (70, 10, 86, 58)}
SCALE = 20
TURN_TO_STORE = {6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270, 3: Image.Transpose.ROTATE_180}


def save(path, image, orientation=None, camera=False):
    """As a phone does: the pixels as the sensor gave them, and a tag that says how to turn them upright."""
    tags = Image.Exif()
    if orientation:
        tags[ExifTags.Base.Orientation], image = orientation, image.transpose(TURN_TO_STORE[orientation])
    if camera:
        tags[ExifTags.Base.Make] = "A phone"
    image.save(path, exif=tags)
    return Path(path)


def group_photo(path, **tags):
    image = Image.new("RGB", (96 * SCALE, 64 * SCALE), "grey")
    for colour, box in PEOPLE.items():
        image.paste(COLOURS[colour], [SCALE * value for value in box])
    return save(path, image, **tags)


def detector(**scores):
    rows = [[*PEOPLE[colour], score, 0] for colour, score in scores.items()]
    return "--detector", constant_detector(Path("detector.onnx"), [rows + [[0] * 6] * (9 - len(rows))])


def box_of(colour):
    return ",".join(str(SCALE * value) for value in PEOPLE[colour])


@pytest.fixture
def add(cli, monkeypatch, tmp_path):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr("reid_fast.load", lambda *_: ColourModel())
    group_photo("a.jpg")
    options = "--model", "colours", "--modality", "visible", "--keep-crops"
    return lambda *arguments: cli("gallery", "add", "team.db", "ann", *options, *arguments)


def stored_crops():
    with closing(sqlite3.connect("team.db")) as db:
        return [np.asarray(Image.open(io.BytesIO(png))) for (png,) in db.execute("SELECT png FROM crops ORDER BY id")]


def enrolled():
    """The colour of each person who was enrolled, or None for a crop that holds anything else."""
    means = [crop.mean(axis=(0, 1)) for crop in stored_crops()]
    return [next((name for name, rgb in COLOURS.items() if np.abs(mean - rgb).max() < 6), None) for mean in means]


def drawings():
    return list(Path("scratch").glob("*.jpg"))


@pytest.mark.parametrize(
    ("size", "tags", "is_scene"),
    [
        ((1920, 1080), {}, True),
        ((701, 467), {}, True),
        ((1080, 1080), {}, True),
        ((160, 120), {}, True),
        ((800, 400), {"orientation": 6}, True),
        ((600, 800), {"orientation": 6, "camera": True}, True),
        ((768, 1020), {"camera": True}, True),
        ((64, 128), {}, False),
        ((600, 800), {}, False),
        ((1200, 3000), {"camera": True}, False),
        ((400, 900), {"orientation": 8}, False),
        ((210, 75), {}, False),
        ((128, 128), {}, False),
    ],
)
@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_what_is_plainly_a_scene(tmp_path, size, tags, is_scene, suffix):
    assert bool(why_a_scene(save(tmp_path / f"a.{suffix}", Image.new("L", size), **tags))) == is_scene


@needs_real_data
def test_real_crops_pass_and_real_frames_do_not():
    def verdicts(*names):
        paths = [path for name in names for path in (SHARED / name).rglob("*") if path.suffix in (".jpg", ".png")]
        return {bool(why_a_scene(path)) for path in paths}

    assert (verdicts("ward", "pku", "m3svd"), verdicts("hit_uav")) == ({False}, {True})


def test_a_scene_is_refused_with_the_remedies(add):
    save("crop.png", Image.new("RGB", (40, 100), COLOURS["pink"]))
    error = add("crop.png", "a.jpg").err
    assert all(words in error for words in ("a.jpg looks like a scene", "--detector", "--box X1", "--box whole"))
    assert not Path("team.db").exists()
    assert add("crop.png", "a.jpg", "--box", "whole").ok
    assert enrolled() == ["pink", None]


@pytest.mark.parametrize("orientation", [None, 3, 6, 8])
def test_boxes_and_detections_are_in_the_upright_picture(add, orientation):
    group_photo("b.jpg", orientation=orientation, camera=True)
    assert add("b.jpg", "--box", box_of("red")).ok
    assert add("b.jpg", *detector(blue=0.9, red=0.2)).ok
    assert enrolled() == ["red", "blue"]
    assert [crop.shape for crop in stored_crops()] == [(512, 171, 3)] * 2


def test_a_box_serves_all_photos_or_one_and_may_be_wide(add):
    group_photo("b.jpg")
    assert add("a.jpg", "b.jpg", "--box", f"[{box_of('green').replace(',', ', ')}]").ok
    assert add("a.jpg", "b.jpg", "--box", box_of("blue"), "--box", "170,300,470,400").ok
    assert enrolled() == ["green", "green", "blue", "red"]


def test_one_error_names_every_unsettled_photo_and_its_private_drawing(add):
    group_photo("b 2.jpg", camera=True)
    people = detector(blue=0.9, red=0.8, green=0.35)
    error = add("a.jpg", "b 2.jpg", *people).err
    assert ("--pick a.jpg=N" in error, "--pick 'b 2.jpg=N', with N from 1 to 3" in error) == (True, True)
    for drawing in drawings():
        assert (str(drawing) in error, drawing.stat().st_mode & 0o777) == (True, 0o600)
        with Image.open(drawing) as image:
            assert (image.size, dict(image.getexif())) == ((1600, 1067), {})
            np.testing.assert_allclose(image.getpixel((136, 140)), (255, 214, 10), atol=40)  # the first one's label
    assert "b 2.jpg shows 3" in add("a.jpg", "b 2.jpg", *people, "--pick", "a.jpg=1").err
    assert (len(drawings()), Path("team.db").exists()) == (3, False)
    assert add("a.jpg", "b 2.jpg", *people, "--pick", "b 2.jpg=2", "--pick", f"{Path('a.jpg').resolve()}=3").ok
    assert add("a.jpg", *people, "--pick", "1").ok
    assert enrolled() == ["blue", "green", "red"]


@pytest.mark.parametrize(("typed", "expected"), [("x\n4\n2\n1\n", ["blue", "red"]), ("2\n\n", None), ("2\n", None)])
def test_a_terminal_is_asked_and_keeps_no_drawing(add, monkeypatch, typed, expected):
    group_photo("b.jpg")
    monkeypatch.setattr("reid_fast.cli.photos._is_attended", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    result = add("a.jpg", "b.jpg", *detector(blue=0.9, red=0.8))
    assert re.search(r"b\.jpg shows 2 people, numbered in \S+\.jpg\nWhich one\?", result.err)
    assert (enrolled() if Path("team.db").exists() else None, result.ok, drawings()) == (expected, bool(expected), [])


@pytest.mark.parametrize(
    ("scores", "options", "cause"),
    [
        ({"red": 0.2}, [], "Nobody was found in a.jpg"),
        ({"red": 0.4}, [], "may show one person"),
        ({"red": 0.9}, ["--pick", "2"], "from 1 to 1"),
        ({"red": 0.9}, ["--pick", "0"], "a person's number"),
        ({"red": 0.9}, ["--pick", "c.jpg=1"], "does not name one of the photos"),
        ({"red": 0.9}, ["--pick", "1", "--pick", "a.jpg=2"], "Pick one in each"),
        ({"red": 0.9}, ["--box", "1,1,9,9"], "no detector runs"),
        (None, ["--box", "1,2,3"], "not four numbers"),
        (None, ["--box", "800,200,320,960"], "not a width and a height"),
        (None, ["--box", "0,0,nan,9"], "is empty"),
        (None, ["--box", "100,1100,400,1900"], "1920 pixels wide and 1280 high"),
        (None, ["--box", "1,1,9,9", "--box", "1,1,9,9"], "2 boxes came with 1"),
    ],
)
def test_a_mistake_enrols_nobody(add, scores, options, cause):
    assert cause in add("a.jpg", *(detector(**scores) if scores else ()), *options).err
    assert not Path("team.db").exists()


def test_fine_detail_is_averaged_and_not_sampled(tmp_path):
    stripes = np.tile(np.array([0, 0, 255], np.uint8), (3000, 500))
    crop = Photo(save(tmp_path / "a.png", Image.fromarray(stripes)), "visible").crop([0, 0, 1500, 3000])
    np.testing.assert_allclose(crop, 85, atol=10)


def test_thermal_photos_keep_their_counts_and_are_read_by_the_whole_pictures_palette(tmp_path):
    heat = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8), (320, 240))
    counts = heat.astype(np.uint16) + 7000
    Image.fromarray(counts).save(tmp_path / "raw.png")
    cv2.imwrite(str(tmp_path / "jet.png"), cv2.applyColorMap(heat, cv2.COLORMAP_JET))
    box, part = [10, 20, 50, 120], np.s_[20:120, 10:50]
    np.testing.assert_array_equal(Photo(tmp_path / "raw.png", "infrared").crop(box), counts[part])
    np.testing.assert_allclose(Photo(tmp_path / "jet.png", "infrared").crop(box), heat[part], atol=6)
