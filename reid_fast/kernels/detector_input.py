"""Resizing, padding and normalising a frame for a detector, in one launch.

It is only compiled ahead of time, for the tensorrt back end. `runtime.uploads.DeviceInput` gives its arguments, and
holds its reference: the detector's own preprocessing on the CPU, which it follows to within a grey level.
"""

from reid_fast.kernels.crop import luma
from reid_fast.kernels.support import Float, Int, Pointer, Tile, jit, tl

BLOCK_P = 256
_ANTIALIASED, _AREA = tl.constexpr(1), tl.constexpr(2)  # their places in `runtime.uploads.Resampling`


@jit
def _filter(o: Tile, size_in: Int, size_out: Int, resampling: Int) -> tuple[Tile, Float]:
    """The centre of the filter for output position o, and how far it reaches each way, in input pixels."""
    scale = tl.cast(size_in, tl.float32) / size_out  # a size of 1 arrives as a constant, which has no `to`
    reach = tl.where(resampling == _ANTIALIASED, tl.maximum(scale, 1.0), 1.0)
    return (o + 0.5) * scale - 0.5, tl.where(resampling == _AREA, scale / 2, reach)


@jit
def _tap(centre: Tile, reach: Float, number: Int, size: Int, resampling: Int) -> tuple[Tile, Tile]:
    """One of the input positions under a filter, and its weight, which is zero outside the picture."""
    position = tl.floor(centre - reach).to(tl.int32) + 1 + number
    weight = tl.maximum(reach - tl.abs(position - centre), 0.0)  # a triangle
    weight = tl.where((resampling == _AREA) & (weight > 0), 1.0, weight)
    return position, tl.where((position >= 0) & (position < size), weight, 0.0)


@jit
def _input_kernel(
    frame: Pointer, levels: Pointer, out: Pointer, C: Int, H: Int, W: Int, resized_H: Int, resized_W: Int,
    frame_H: Int, frame_W: Int, row: Int, column: Int, red: Int, channel: Int, resampling: Int, padding: Int,
    BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block of `out`'s pixels. `out` is (C, H, W) and `levels` is (C, 256), where C is 3 or 1."""
    pixel = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    is_picture = (pixel // W < resized_H) & (pixel % W < resized_W)
    centre_y, reach_y = _filter(pixel // W, frame_H, resized_H, resampling)
    centre_x, reach_x = _filter(pixel % W, frame_W, resized_W, resampling)
    zeros = tl.zeros((BLOCK_P,), tl.float32)
    r, g, b, total = zeros, zeros, zeros, zeros
    for down in range(tl.ceil(2 * reach_y).to(tl.int32)):
        y, weight_y = _tap(centre_y, reach_y, down, frame_H, resampling)
        for across in range(tl.ceil(2 * reach_x).to(tl.int32)):
            x, weight_x = _tap(centre_x, reach_x, across, frame_W, resampling)
            weight = weight_y * weight_x
            source, is_read = frame + (y * row + x * column + red), is_picture & (weight > 0)
            r += weight * tl.load(source, is_read, 0).to(tl.float32)
            g += weight * tl.load(source + channel, is_read, 0).to(tl.float32)
            b += weight * tl.load(source + 2 * channel, is_read, 0).to(tl.float32)
            total += weight
    total = tl.where(is_picture, total, 1.0)
    first = tl.where(is_picture, (r / total + 0.5).to(tl.int32), padding)
    second = tl.where(is_picture, (g / total + 0.5).to(tl.int32), padding)
    third = tl.where(is_picture, (b / total + 0.5).to(tl.int32), padding)
    inside = pixel < H * W
    if C == 1:
        tl.store(out + pixel, tl.load(levels + luma(first, second, third)), inside)
    else:
        tl.store(out + pixel, tl.load(levels + first), inside)
        tl.store(out + H * W + pixel, tl.load(levels + 256 + second), inside)
        tl.store(out + 2 * H * W + pixel, tl.load(levels + 512 + third), inside)
