"""Palettes come from OpenCV, Matplotlib and their makers' descriptions, not from the table under test."""

import io
import sqlite3
from contextlib import closing

import av
import cv2
import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

import reid_fast
from reid_fast import ReidError
from reid_fast.data.preprocess import preprocess, preprocess_crop, to_intensity

SIZE = (128, 64)
BOX = np.s_[60:188, 100:164]


def through(*corners, at=None):
    at = at or np.linspace(0, 255, len(corners))
    return np.column_stack([np.interp(range(256), at, channel) for channel in zip(*corners, strict=True)])


def opencv(code):
    return cv2.applyColorMap(np.arange(256, dtype=np.uint8), code).reshape(256, 3)[:, ::-1]


IRON_RED = through(
    *[(0, 0, 32), (32, 0, 96), (181, 0, 164), (255, 64, 0), (255, 255, 0), (255, 255, 200)],
    at=[0, 31, 95, 127, 223, 255],
)
PALETTES = {
    **{name: 255 * colormaps[name](range(256))[:, :3] for name in ("turbo", "inferno", "magma", "plasma", "hot")},
    "jet": opencv(cv2.COLORMAP_JET),
    "OpenCV's rainbow": opencv(cv2.COLORMAP_RAINBOW),
    "iron red": IRON_RED,
    "iron red in video range": 16 + IRON_RED * 219 / 255,
    "rainbow HC": through(
        *[(0, 0, 0), (228, 0, 228), (0, 0, 152), (0, 228, 228), (0, 82, 0), (228, 228, 0), (122, 0, 0)],
        *[(216, 48, 48), (252, 250, 250)],
    ),
}


def thermal_scene():
    """A cool background with a warm figure in BOX."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.uniform(10, 120, (6, 8)), (320, 240))
    figure = cv2.ellipse(np.zeros_like(scene), (132, 124), (22, 56), 0, 0, 360, 1, -1)
    scene = np.where(figure, cv2.resize(rng.uniform(130, 255, (20, 26)), (320, 240)), scene)
    return cv2.GaussianBlur(scene, (0, 0), 1).round().astype(np.uint8)


SCENE = thermal_scene()


def painted(name, picture=SCENE):
    return np.rint(PALETTES[name]).astype(np.uint8)[picture]


def with_overlays(frame, bar):
    frame = cv2.copyMakeBorder(frame, 0, 0, 0, 80, cv2.BORDER_CONSTANT)
    frame[20:220, 300:312] = bar[np.linspace(255, 0, 200).astype(int), None]
    cv2.putText(frame, "MAX 36.4 C", (6, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2)
    return cv2.putText(frame, "REC 00:41", (6, 226), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 255, 0), 2)


def jpeg(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=85)
    return np.asarray(Image.open(file))


def h264(frame):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as video:
        stream = video.add_stream("libx264", 30, options={"crf": "18"}, width=frame.shape[1], height=frame.shape[0])
        video.mux([*stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")), *stream.encode()])
    with av.open(io.BytesIO(file.getvalue())) as video:
        return next(video.decode(video=0)).to_ndarray(format="rgb24")


def mean_error(picture, truth):
    return np.abs(picture.astype(int) - truth).mean()


@pytest.mark.parametrize("name", PALETTES)
def test_intensity_is_recovered_after_compression_and_under_overlays(name):
    frame = with_overlays(painted(name), PALETTES[name])
    for recorded in (frame, jpeg(frame), h264(frame)):
        intensity = to_intensity(recorded)
        assert mean_error(intensity[BOX], SCENE[BOX]) < 5
        assert intensity[:, 330:].max() <= 24  # the black border
    assert mean_error(preprocess(jpeg(painted(name, SCENE[BOX])), SIZE, "infrared")[..., 0], SCENE[BOX]) < 5


def test_channel_order_depth_and_polarity_keep_their_meaning():
    frame = painted("jet")
    intensity = to_intensity(frame)
    np.testing.assert_array_equal(to_intensity(frame[..., ::-1], "bgr"), intensity)
    np.testing.assert_array_equal(to_intensity(frame * np.uint16(257)), intensity)
    assert to_intensity(intensity) is intensity
    assert mean_error(preprocess(frame, SCENE.shape, "infrared", "black-hot")[..., 0], 255 - SCENE) < 1.5
    np.testing.assert_array_equal(preprocess(frame, SCENE.shape, "visible"), frame)


def test_a_few_red_pixels_show_djis_tint_palette():
    tint = through((0, 0, 0), (255, 255, 255), (255, 96, 96), (224, 0, 0), at=[0, 179, 223, 255])
    assert mean_error(to_intensity(jpeg(tint.astype(np.uint8)[SCENE]))[BOX], SCENE[BOX]) < 5


@pytest.mark.parametrize("gains", [(1, 1, 1), (1, 0.8, 1.1), (1, 0.6, 1), (0.8, 1, 0.8), (0.1, 1, 0.1), (1.3, 1, 1)])
@pytest.mark.parametrize("noise", [0, 10])
def test_grey_and_tinted_near_infrared_pass_untouched(gains, noise):
    tinted = SCENE[..., None] * np.array(gains) + np.random.default_rng(0).normal(0, noise, (*SCENE.shape, 3))
    frame = tinted.clip(0, 255).astype(np.uint8)
    for picture in (frame, frame[BOX], frame // 3, jpeg(frame[BOX]), with_overlays(frame, PALETTES["jet"])):
        assert to_intensity(picture) is picture


def test_red_lettering_does_not_make_a_grey_frame_false_colour():
    frame = cv2.putText(np.dstack([SCENE] * 3), "REC", (10, 80), cv2.FONT_HERSHEY_SIMPLEX, 3, (255, 0, 0), 9)
    for picture in (frame, jpeg(frame), h264(frame)):
        assert to_intensity(picture) is picture


def test_many_colours_in_no_palette_are_refused_by_name(tmp_path):
    patches = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(cv2.resize(patches, (64, 128), interpolation=cv2.INTER_NEAREST)).save(tmp_path / "photo.png")
    with pytest.raises(ReidError, match=r"photo\.png.*fit no known thermal palette"):
        preprocess(tmp_path / "photo.png", SIZE, "infrared")


@pytest.mark.parametrize("name", ["iron red", "turbo"])
def test_a_forgotten_channel_order_is_refused(name):
    with pytest.raises(ReidError, match="channel order"):
        to_intensity(painted(name)[..., ::-1])


def test_a_model_embeds_false_colour_as_white_hot(run):
    model, box = reid_fast.load(run, "cpu"), [[100, 60, 164, 188]]
    white_hot, frame = model.embed(SCENE[BOX], "infrared")[0], painted("jet")
    by_brightness = model.embed(cv2.cvtColor(frame[BOX], cv2.COLOR_RGB2GRAY), "infrared")[0]
    for vector in (model.embed(frame[BOX], "infrared")[0], model.embed_boxes(frame, box, "infrared")[0]):
        assert 1 - vector @ white_hot < min(0.01, (1 - by_brightness @ white_hot) / 20)


def test_the_whole_frame_decides_for_its_boxes(run):
    """From yellow to red, jet is the hot palette backwards. And a grey frame's coloured logo is no palette at all."""
    model, box = reid_fast.load(run, "cpu"), [[100, 60, 164, 188]]
    scene = SCENE.copy()
    scene[BOX] = 165 + scene[BOX] // 5
    vectors = np.vstack([model.embed_boxes(frame, box, "infrared") for frame in (scene, painted("jet", scene))])
    assert vectors[0] @ vectors[1] > 0.99

    frame = np.dstack([SCENE] * 3)
    frame[BOX] = np.random.default_rng(0).integers(256, size=(*SIZE, 3))
    expected = model.embed(preprocess_crop(frame[BOX], model.size, "infrared"), "infrared")
    np.testing.assert_allclose(model.embed_boxes(frame, box, "infrared"), expected, atol=1e-6)


def test_a_gallery_keeps_crops_that_embed_as_they_did(run, tmp_path):
    model, crop = reid_fast.load(run, "cpu"), painted("turbo", SCENE[BOX])
    vectors = model.embed(crop, "infrared", "black-hot")
    with reid_fast.Gallery(tmp_path / "team.db", model) as gallery:
        gallery.add("ann", vectors, "infrared", [crop], color="black-hot")
    with closing(sqlite3.connect(tmp_path / "team.db")) as db:
        (png,) = db.execute("SELECT png FROM crops").fetchone()
    assert mean_error(np.asarray(Image.open(io.BytesIO(png))), 255 - SCENE[BOX]) < 1.5
