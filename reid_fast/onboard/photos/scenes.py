"""Telling a scene from a crop by its size, shape and tags. A scene would be embedded as if it were one person."""

from pathlib import Path

from PIL import ExifTags, Image

from reid_fast.data.preprocess import decode

_WIDEST_CROP = 0.9  # width over height; a stride, or a box with a wide margin, reaches about 0.85
_LARGE_SIDE = 300  # pixels; a smaller picture that is wide may be someone who sits or lies, seen from afar
# Small frames, such as a thermal camera's 160 x 120, are known by sides that are whole blocks.
_SMALLEST_FRAME_SIDE, _FRAME_BLOCK = 120, 8
_UPRIGHT_CAMERA_SHAPES = (3 / 4, 2 / 3, 9 / 16)  # width over height
_SHAPE_TOLERANCE = 0.006  # as in 3072 x 4080, which is not quite 3:4
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


def why_a_scene(path: Path) -> str | None:
    """What shows that a picture is plainly a scene, in words that follow "it". None if it may be a crop."""
    width, height, is_from_camera = _header(path)
    is_large = min(width, height) >= _LARGE_SIDE
    is_frame_sized = min(width, height) >= _SMALLEST_FRAME_SIDE and width % _FRAME_BLOCK == height % _FRAME_BLOCK == 0
    if width / height > _WIDEST_CROP and (is_large or (is_frame_sized and width > height)):
        return f"is {width} pixels wide and {height} high"
    has_camera_shape = any(abs(width / height - shape) < _SHAPE_TOLERANCE for shape in _UPRIGHT_CAMERA_SHAPES)
    if is_from_camera and is_large and has_camera_shape:
        return f"is a camera's whole picture of {width} x {height}"
    return None


def _header(path: Path) -> tuple[int, int, bool]:
    """The upright width and height, and whether the tags name a camera."""
    try:
        with Image.open(path) as image:
            # Pillow gives the upright size of a TIFF, and the stored size of the other formats.
            tags, (width, height) = image.getexif(), image.size
            is_turned = tags.get(ExifTags.Base.Orientation) in _QUARTER_TURNS and image.format != "TIFF"
            is_from_camera = ExifTags.Base.Make in tags or ExifTags.Base.Model in tags
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        height, width = decode(path).shape[:2]  # it reads what Pillow cannot, or else says what is wrong
        return width, height, False
    return (height, width, is_from_camera) if is_turned else (width, height, is_from_camera)
