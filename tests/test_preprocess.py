import struct
import warnings

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from reid_fast import ReidError
from reid_fast.data.jpeg import decode_plain_jpeg
from reid_fast.data.preprocess import decode, is_one_channel, preprocess, preprocess_batch

SIZE = (64, 32)
RGB = np.random.default_rng(0).integers(256, size=(50, 20, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(["visible", "infrared"]))
def test_any_size_and_either_channel_order(height, width, modality):
    image = np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    if modality == "infrared":
        image = (image[..., :1] * [1, 0.7, 0.9]).astype(np.uint8)
    result = preprocess(image, SIZE, modality)
    assert (result.shape, result.dtype) == ((*SIZE, 3), np.uint8)
    np.testing.assert_array_equal(preprocess(image[..., ::-1], SIZE, modality, "bgr"), result)


def test_the_resize_is_bilinear_with_pixel_centres_aligned():
    """Stored models depend on these values, whichever library computes them."""
    up = preprocess(np.array([[0, 100]], np.uint8), (1, 4), "visible")
    down = preprocess(np.array([[0, 10, 30, 90, 200, 200, 240, 0]], np.uint8), (1, 2), "visible")
    assert (up[0, :, 0].tolist(), down[0, :, 0].tolist()) == ([0, 25, 75, 100], [20, 220])


@given(st.integers(1, 400), st.integers(1, 400))
@example(128, 64)  # OpenCV has code of its own for halving, and for copying
@example(*SIZE)
def test_the_resize_of_any_crop_is_opencvs_exact_one(height, width):
    crop = np.random.default_rng(height).integers(256, size=(height, width + 1, 3), dtype=np.uint8)[:, 1:]
    expected = cv2.resize(crop, SIZE[::-1], interpolation=cv2.INTER_LINEAR_EXACT)
    np.testing.assert_array_equal(preprocess(crop, SIZE, "visible"), expected)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (17, 9), (50, 20)])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("picture", [RGB, GREY], ids=["colour", "grey"])
def test_a_plain_jpeg_has_pillows_pixels(tmp_path, picture, subsampling, size):
    path = tmp_path / "crop.JPG"
    Image.fromarray(picture[: size[0], : size[1]]).save(path, subsampling=subsampling)
    np.testing.assert_array_equal(decode_plain_jpeg(path), Image.open(path), strict=True)


def test_other_jpegs_are_turned_upright_converted_or_refused(tmp_path):
    picture, path, exif = Image.fromarray(RGB), tmp_path / "photo.jpg", Image.Exif()
    exif[0x0112] = 6
    for tags in ({"exif": exif}, {"xmp": b'<rdf:Description tiff:Orientation="6"/>'}):
        picture.save(path, **tags)
        np.testing.assert_array_equal(decode(path), np.rot90(Image.open(path), -1))
    picture.convert("CMYK").save(path)
    np.testing.assert_array_equal(decode(path), Image.open(path).convert("RGB"))
    picture.save(path)
    path.write_bytes(path.read_bytes().replace(struct.pack(">HH", *GREY.shape), struct.pack(">HH", 9000, 9000), 1))
    with pytest.raises(ReidError, match="more than 80,000,000 pixels"):
        decode(path)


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


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int16])
def test_temperatures_are_stretched_as_counts_are(tmp_path, dtype):
    degrees = GREY / 10 - 8.5 if np.issubdtype(dtype, np.floating) else GREY.astype(int) * 10 - 850
    cv2.imwrite(str(tmp_path / "degrees.tif"), degrees.astype(dtype))
    expected = preprocess(7000 + 4 * GREY.astype(np.uint16), GREY.shape, "infrared")
    np.testing.assert_allclose(preprocess(tmp_path / "degrees.tif", GREY.shape, "infrared"), expected, atol=1)
    assert is_one_channel(tmp_path / "degrees.tif")


@pytest.mark.parametrize(("blank", "tags"), [(np.nan, {}), (np.inf, {}), (-9999, {}), (-3.4e38, {}), (0, {42113: "0"})])
def test_pixels_that_were_not_measured_are_cold_and_cost_no_contrast(tmp_path, blank, tags):
    kelvin = np.vstack([290 + GREY / 20, np.full((10, 20), blank)]).astype(np.float32)
    Image.fromarray(kelvin).save(tmp_path / "map.tif", tiffinfo=tags)
    result = preprocess(tmp_path / "map.tif", kelvin.shape, "infrared")[..., 0]
    np.testing.assert_allclose(result[:50], preprocess(GREY.astype(np.uint16), (50, 20), "infrared")[..., 0], atol=2)
    assert result[50:].max() <= 1
    Image.fromarray(kelvin[50:]).save(tmp_path / "blank.tif", tiffinfo=tags)
    assert not preprocess(tmp_path / "blank.tif", SIZE, "infrared").any()


@pytest.mark.parametrize("keep", [6, 200, -60])
def test_a_truncated_temperature_file_is_named(tmp_path, keep):
    (tmp_path / "cut.tif").write_bytes(cv2.imencode(".tif", GREY / 10)[1].tobytes()[:keep])
    with warnings.catch_warnings(), pytest.raises(ReidError, match=r"cut\.tif cannot be read"):
        warnings.simplefilter("ignore")  # Pillow's, about the tags
        decode(tmp_path / "cut.tif")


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
