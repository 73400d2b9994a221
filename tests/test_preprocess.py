import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reid_fast import ReidError
from reid_fast.data.preprocess import decode, preprocess, preprocess_batch

SIZE = (64, 32)
RGB = np.random.default_rng(0).integers(256, size=(50, 20, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(["visible", "infrared"]))
def test_any_size_and_either_channel_order(height, width, modality):
    image = np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    result = preprocess(image, SIZE, modality)
    assert (result.shape, result.dtype) == ((*SIZE, 3), np.uint8)
    np.testing.assert_array_equal(preprocess(image[..., ::-1], SIZE, modality, "bgr"), result)


def test_the_resize_is_bilinear_with_pixel_centres_aligned():
    """Stored models depend on these values, whichever library computes them."""
    up = preprocess(np.array([[0, 100]], np.uint8), (1, 4), "visible")
    down = preprocess(np.array([[0, 10, 30, 90, 200, 200, 240, 0]], np.uint8), (1, 2), "visible")
    assert (up[0, :, 0].tolist(), down[0, :, 0].tolist()) == ([0, 25, 75, 100], [20, 220])


def test_infrared_is_the_same_in_one_channel_or_three():
    expected = preprocess(GREY, SIZE, "infrared")
    for form in (GREY[..., None], np.dstack([GREY] * 3)):
        np.testing.assert_array_equal(preprocess(form, SIZE, "infrared"), expected)


def test_files_as_people_save_them(tmp_path):
    picture = Image.fromarray(RGB)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    picture.convert("RGBA").save(tmp_path / "alpha.png")
    picture.save(tmp_path / "plain é.BMP")
    picture.save(tmp_path / "misnamed.jpg", format="PNG")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(preprocess(path, SIZE, "visible", "bgr"), preprocess(RGB, SIZE, "visible"))
    palette = picture.quantize(16)
    palette.save(tmp_path / "palette.png")
    np.testing.assert_array_equal(decode(tmp_path / "palette.png"), palette.convert("RGB"))
    Image.fromarray(GREY).convert("LA").save(tmp_path / "grey.png")
    np.testing.assert_array_equal(decode(tmp_path / "grey.png"), GREY)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bits_ignore_offset_and_a_hot_pixel(tmp_path, suffix):
    counts = 7000 + 4 * GREY.astype(np.uint16)
    clean = preprocess(counts, GREY.shape, "infrared")
    assert (clean.min(), clean.max()) == (0, 255)
    disturbed = counts + 20000
    disturbed[0, 0] = 65535
    Image.fromarray(disturbed).save(tmp_path / f"frame.{suffix}")
    difference = preprocess(tmp_path / f"frame.{suffix}", GREY.shape, "infrared").astype(int) - clean
    assert np.abs(difference[1:]).max() <= 1
    assert not preprocess(np.full((4, 4), 900, np.uint16), SIZE, "infrared").any()


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_a_sixteen_bit_colour_file_equals_its_array(tmp_path, suffix):
    counts = 7000 + 4 * RGB.astype(np.uint16)
    cv2.imwrite(str(tmp_path / f"frame.{suffix}"), counts[..., ::-1])
    np.testing.assert_array_equal(decode(tmp_path / f"frame.{suffix}"), counts)


def test_threads_keep_the_order(tmp_path):
    for shade in range(40):
        Image.new("L", (8, 8), shade).save(tmp_path / f"{shade:02}.png")
    batch = preprocess_batch(sorted(tmp_path.iterdir()), SIZE, ["visible"] * 40)
    assert batch[:, 0, 0, 0].tolist() == list(range(40))


@pytest.mark.parametrize("keep", [0, 10, 900])
def test_a_truncated_file_is_named(tmp_path, keep):
    path = tmp_path / "cut.jpg"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ReidError, match=r"cut\.jpg cannot be read"):
        decode(path)


@pytest.mark.parametrize("array", [RGB / 255, RGB.transpose(2, 0, 1), RGB[:0], np.zeros(5, np.uint8), None])
def test_unusable_arrays(array):
    with pytest.raises(ReidError, match="An image has"):
        preprocess(array, SIZE, "visible")
