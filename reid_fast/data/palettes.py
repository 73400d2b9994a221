"""Recovering a thermal picture's intensity from the false colour in which the camera recorded it.

A palette is a path of 256 colours through the colour cube, from cold to hot. A picture's palette is the one whose path
lies closest to a sample of its pixels. A lookup table then gives each colour's position on that path.
"""

import math
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels

Floats = NDArray[np.float32]

_GREY_THEN_RED = "tint (DJI)"
# An OpenCV colour map, or the corners of the path as position:colour. The earlier one wins where two fit equally.
_PALETTES: dict[str, int | str] = {
    "iron": "0:000818 13:030457 27:320086 38:51009b 56:8000a9 77:ac0e9d 96:cc2481 143:fc6d22 168:ff9800 192:ffc100 "
    "209:ffda1b 223:ffeb46 234:fdf678 255:f4ffff",
    "iron red (DJI)": "0:000020 31:200060 95:b500a4 127:ff4000 223:ffff00 255:ffffc8",
    "hot": "0:000000 96:ff0000 194:ffff00 255:ffffff",  # between OpenCV's and DJI's fulgurite, which share this path
    "inferno": cv2.COLORMAP_INFERNO,
    "jet": cv2.COLORMAP_JET,  # DJI's rainbow 2 is the same, and Matplotlib's jet is close
    "turbo": cv2.COLORMAP_TURBO,
    "rainbow (FLIR)": "0:010349 10:000450 24:013185 49:0059ca 64:0171df 74:0481d4 87:0d9394 96:42aa3d 113:95c806 "
    "128:d3d702 143:ebd207 159:fcb712 170:ff9b19 191:fc2a38 208:f71b50 225:fc6672 241:ffb8a0 255:ffe7cd",
    "rainbow HC (FLIR)": "0:000000 31:e600e6 62:000099 93:00e3e3 123:005200 157:e4e400 190:790000 222:d83030 "
    "255:fcf8f8",
    "lava (FLIR)": "0:000000 21:21439f 41:0264a6 85:008c87 107:7a3179 126:a8214c 150:cf1827 171:ff3824 191:ff5d00 "
    "211:fea200 234:ffda04 255:ffffff",
    "arctic (FLIR)": "0:000095 26:0004ff 73:30f5fb 83:3deded 101:55b8b8 129:646464 184:fe6400 221:ffda02 255:fffad8",
    "magma": cv2.COLORMAP_MAGMA,
    "plasma": cv2.COLORMAP_PLASMA,
    "viridis": cv2.COLORMAP_VIRIDIS,
    "parula": cv2.COLORMAP_PARULA,
    "rainbow 1 (DJI)": "0:800000 31:ff00c1 41:cf00ff 84:0000ff 126:00ffff 169:00ff00 211:ffff00 255:ff0000",
    "arctic (DJI)": "0:002040 31:0040ff 63:00a040 95:80ff00 127:ffff00 191:ff0000 223:ff00ff 255:ffffff",
    "hot iron (DJI)": "0:000000 87:208080 191:ffff00 239:ff4000 255:e00000",
    "medical (DJI)": "0:402040 31:e040e0 63:2020ff 95:13f0f0 143:00a000 191:ffff13 223:ff2020 255:ffffff",
    _GREY_THEN_RED: "0:000000 179:ffffff 203:ffa0a0 255:e00000",
    "rainbow (OpenCV)": cv2.COLORMAP_RAINBOW,
    "rainbow (Matplotlib)": "0:8000ff 39:3176f8 64:00b5eb 95:3febd5 128:80ffb4 149:abf69b 173:dbd87b 192:ffb360 "
    "220:ff6b37 255:ff0000",
}

# Colours and the distances between them are in 8-bit RGB levels. Chroma is a colour's largest channel less its least.
_SAMPLED_PIXELS = 1500
_GREY_CHROMA = 24  # up to this a pixel counts as grey: compression and sensor noise reach it
_MIN_COLOURED_SHARE = 0.003
_CELL = 8  # palettes are compared on colours rounded to cubes of this side
_MIN_DISTANCE = 7  # rounding to cubes alone gives this much, so nothing counts as nearer to a path
_MAX_DISTANCE = 40  # text and other overlays count as no farther from a path, so that they cannot outvote the scene
_ON_PATH = 30  # how far compression moves a pixel off its path, except at sharp edges
_MIN_SHARE_ON_PATH = 0.6
_MIN_SHARE_PINK = 0.1
_ORDER_PENALTY = 0.01  # added to a path's mean distance for each path listed before it
_FAR_BETTER = 0.6  # as a ratio of mean distances
_VIVID_SATURATION = 0.55
_OFF_TINT = 30  # farther from one tint than sensor noise takes a pixel
_MAX_SHARE_OFF_TINT = 0.25

_BINS = (128, 64, 64)  # of the lookup tables: luma, Cr and Cb
_NOISE = np.array([2.5, 8, 8])  # what compression adds to each of those, as a standard deviation
_TRUSTED_DEVIATION = 7  # where a colour leaves this much doubt about the intensity, the pixel's neighbours count half


def find_palette(pixels: Pixels, bgr: bool) -> int | None:
    """The palette of a three-channel infrared picture, for `recover_intensity`; None if it is grey or tinted.

    Args:
        pixels: HxWx3, in uint8 or uint16.
        bgr: Whether blue is the first channel.

    Raises:
        ReidError: The picture has many colours and they fit no palette, so its intensity cannot be known.
    """
    sample = _sample(pixels)[:, ::-1] if bgr else _sample(pixels)
    red, green, blue = sample.T
    brightest = np.maximum(np.maximum(red, green), blue)
    chroma = brightest - np.minimum(np.minimum(red, green), blue)
    coloured = chroma > _GREY_CHROMA
    if np.count_nonzero(coloured) <= _MIN_COLOURED_SHARE * len(sample):
        return None

    # Black borders and white text appear in any palette, so they say nothing about which it is.
    in_scene = coloured | ((brightest > 23) & (brightest < 232))
    cells = sample // _CELL
    palette, cost = _nearest_palette(cells[in_scene])
    to_path, to_tint = _distance_table()[..., palette][tuple(cells.T)], _distances_to_tint(_centres(cells))
    on_path = to_path <= _ON_PATH
    fits = min(on_path[coloured].mean(), on_path[in_scene].mean()) >= _MIN_SHARE_ON_PATH
    if list(_PALETTES)[palette // 2] == _GREY_THEN_RED:  # its way to red is through pink, which red lettering lacks
        pink = on_path & (red > 200) & (green > 80) & (chroma > 2 * _GREY_CHROMA)
        fits = fits and pink[coloured].mean() >= _MIN_SHARE_PINK

    # A short stretch of a palette is as straight as a tint. A vivid picture is taken for the palette,
    # and a pale one only if the palette fits it far better.
    path_error, tint_error = to_path[coloured].mean(), np.maximum(to_tint[coloured], _MIN_DISTANCE).mean()
    vivid = chroma.sum() > _VIVID_SATURATION * brightest.sum()
    beats_tint = path_error < (tint_error + 3 if vivid else _FAR_BETTER * tint_error)
    if fits and beats_tint:
        _, cost_if_swapped = _nearest_palette(cells[in_scene, ::-1])
        if cost_if_swapped < _FAR_BETTER * cost:
            raise ReidError(
                "An infrared picture fits a thermal palette far better with red and blue swapped. "
                'Check its channel order: arrays from OpenCV need color="bgr".'
            )
        return palette
    if np.mean(coloured & (to_tint > _OFF_TINT)) <= _MAX_SHARE_OFF_TINT:
        return None
    raise ReidError(
        "An infrared picture has many colours, and they fit no known thermal palette, so its intensity cannot be "
        "recovered. If it is a visible picture, give that modality; if it is an array, check its channel order. "
        "Otherwise record or export it in white-hot, iron or rainbow."
    )


def recover_intensity(pixels: Pixels, bgr: bool, palette: int) -> Pixels:
    """The white-hot picture, HxW uint8, of a picture in false colour.

    Args:
        pixels: HxWx3, in uint8 or uint16.
        bgr: Whether blue is the first channel.
        palette: What `find_palette` gave.
    """
    ycrcb = cv2.cvtColor(_eight_bit(pixels), cv2.COLOR_BGR2YCrCb if bgr else cv2.COLOR_RGB2YCrCb)
    smoothed = cv2.GaussianBlur(ycrcb, (3, 3), 0.55)  # video decoders leave the colour in blocks of 2x2 pixels
    cv2.mixChannels([ycrcb], [smoothed], [0, 0])  # the luma stays sharp
    # Back-projecting a histogram is a lookup in a three-dimensional table.
    intensity, trust = (cv2.calcBackProject([smoothed], [0, 1, 2], t, [0, 256] * 3, 1) for t in _tables(palette))
    weight = trust.astype(np.float32)
    return cv2.blendLinear(intensity, cv2.GaussianBlur(intensity, (3, 3), 0), weight, 255 - weight)


def _eight_bit(pixels: Pixels) -> Pixels:
    return pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)


def _sample(pixels: Pixels) -> Pixels:
    """(N, 3) uint8 pixels from an even grid."""
    height, width = pixels.shape[:2]
    step = max(math.ceil(math.sqrt(height * width / _SAMPLED_PIXELS)), 1)
    top, left = (height - 1) % step // 2, (width - 1) % step // 2
    return _eight_bit(pixels[top::step, left::step]).reshape(-1, 3)


def _centres(cells: Pixels) -> Floats:
    return cells.astype(np.float32) * _CELL + (_CELL - 1) / 2


def _nearest_palette(cells: Pixels) -> tuple[int, float]:
    """The palette whose path is nearest to these (N, 3) colour cells, and their mean distance from it."""
    costs = _distance_table()[tuple(cells.T)].mean(axis=0, dtype=np.float32)
    palette = int(np.argmin(costs + _ORDER_PENALTY * np.arange(len(costs))))
    return palette, float(costs[palette])


def _distances_to_tint(colors: Floats) -> Floats:
    """How far each colour is from a tinted grey, whose channels each follow the brightness with a gain and offset.

    The tint is fitted twice, the second time without the worst quarter, so that coloured overlays do not pull it.
    """
    brightness = colors @ np.array([0.299, 0.587, 0.114], np.float32)
    terms = np.column_stack([brightness - brightness.mean(), np.ones_like(brightness)])
    used = np.ones(len(colors), bool)
    for _ in range(2):
        tint = np.linalg.solve(terms[used].T @ terms[used] + 1e-3 * np.eye(2), terms[used].T @ colors[used])
        errors = colors - terms @ tint.astype(np.float32)
        distances = np.sqrt(np.einsum("ij,ij->i", errors, errors))
        used = distances <= np.sort(distances)[len(colors) * 3 // 4]
    return distances


@cache
def _paths() -> Pixels:
    """(palettes, 256, 3) RGB. Each palette is there twice, as many cameras write it in video's range of 16 to 235."""
    paths = []
    for description in _PALETTES.values():
        if isinstance(description, int):
            path = cv2.applyColorMap(np.arange(256, dtype=np.uint8), description).reshape(256, 3)[:, ::-1]
        else:
            positions, colors = zip(*(corner.split(":") for corner in description.split()), strict=True)
            channels = np.array([list(bytes.fromhex(color)) for color in colors]).T
            path = np.column_stack([np.interp(range(256), np.array(positions, int), values) for values in channels])
        paths += [path, 16 + path * (219 / 255)]
    return np.rint(paths).astype(np.uint8)


@cache
def _distance_table() -> Pixels:
    """(red cell, green cell, blue cell, palette): how far the cell's centre is from the palette's path."""
    grid = (256 // _CELL,) * 3
    centres = _centres(np.indices(grid).reshape(3, -1))
    paths = _paths()[:, ::2].astype(np.float32)
    # |path - centre|^2, expanded so that one matrix product does the work
    least = np.column_stack([(np.square(path).sum(axis=1)[:, None] - 2 * path @ centres).min(axis=0) for path in paths])
    distances = np.sqrt(np.maximum(least + np.square(centres).sum(axis=0)[:, None], 0))
    return np.clip(distances, _MIN_DISTANCE, _MAX_DISTANCE).round().astype(np.uint8).reshape(*grid, -1)


@cache
def _tables(palette: int) -> tuple[cv2.Mat, cv2.Mat]:
    """For each YCrCb colour, the intensity to expect behind it, and how far to trust that, from 0 to 255.

    JPEG and H.264 keep brightness sharp and blur the rest. At an edge that gives colours whose nearest point on the
    path is far from the truth. So a test chart is blurred likewise, and each colour gets the mean of the intensities
    that it came from.
    """
    chart, path = _test_chart(), _paths()[palette]
    sharp = cv2.cvtColor(path[chart], cv2.COLOR_RGB2YCrCb)
    recorded = cv2.GaussianBlur(sharp, (0, 0), 1)
    recorded[..., 0] = sharp[..., 0]
    for level in (0, 255):  # black and white overlays stay so, where the palette has no such colour itself
        if np.abs(path.astype(int) - level).max(axis=1).min() > _MAX_DISTANCE:
            recorded = np.vstack([recorded, np.full_like(recorded[:4], (level, 128, 128))])
            chart = np.vstack([chart, np.full_like(chart[:4], level)])
    decoded = cv2.cvtColor(recorded, cv2.COLOR_YCrCb2RGB)  # which clips, as a decoder does
    colors = cv2.cvtColor(decoded, cv2.COLOR_RGB2YCrCb).reshape(-1, 3)

    bins = np.ravel_multi_index(tuple((colors * np.array(_BINS) // 256).T), _BINS)
    sums = [np.bincount(bins, chart.ravel().astype(float) ** power, math.prod(_BINS)) for power in (0, 1, 2)]
    moments = np.array(sums, np.float32).reshape(3, *_BINS)
    # The faint wider spreads give a value to the colours that the chart does not reach.
    count, total, squares = np.sum([_spread(moments, width * _NOISE) / width**4 for width in (1, 3, 12)], axis=0)
    mean = total / count
    variance = np.maximum(squares / count - mean**2, 0)
    trust = 255 / (1 + variance / _TRUSTED_DEVIATION**2)
    return cv2.Mat(mean, wrap_channels=False), cv2.Mat(trust, wrap_channels=False)


def _test_chart() -> Pixels:
    """512x512 intensities: smooth slopes at the top, fading into slanted tiles with edges of every contrast."""
    rng, size = np.random.RandomState(0), (512, 512)  # unlike a Generator's, its numbers are the same in every NumPy
    slopes = cv2.resize(rng.uniform(-20, 275, (16, 16)), size)
    slant = cv2.getRotationMatrix2D((0, 0), angle=20, scale=8)
    tiles = cv2.warpAffine(rng.uniform(0, 255, (64, 64)), slant, size, None, cv2.INTER_NEAREST, cv2.BORDER_WRAP)
    fade = np.linspace(0, 1, size[0])[:, None]
    return cv2.GaussianBlur(slopes * (1 - fade) + tiles * fade, (0, 0), 0.6).clip(0, 255).round().astype(np.uint8)


def _spread(histograms: Floats, deviations: NDArray[np.float64]) -> Floats:
    """A Gaussian blur along each colour axis. Each product moves its axis to the end, so three restore the order."""
    for bins, deviation in zip(_BINS, deviations, strict=True):
        levels = np.arange(bins) * 256 / bins
        kernel = np.exp(-0.5 * ((levels[:, None] - levels) / deviation) ** 2)
        kernel[kernel < 1e-9] = 0  # denormal numbers are slow
        histograms = np.tensordot(histograms, (kernel / kernel[bins // 2].sum()).astype(np.float32), (1, 0))
    return histograms
