"""Cropping and resizing every box of a frame in one launch. Its reference is `data.preprocess.preprocess`,
whose fixed-point arithmetic it follows."""

import torch
from torch import Tensor

from reid_fast.core.types import Color, Modality
from reid_fast.data.frames import crop_layout
from reid_fast.kernels.resize import taps
from reid_fast.kernels.support import ALL_REGISTERS, Float, Int, Pointer, Tile, ceil_div, jit, launch, tl

BLOCK_P, BLOCK_V = 256, 1024
# Triton would compile again, in the middle of a stream, when one of these first is or is not 1 or a multiple of 16.
_VARY_BY_FRAME = ["frame", "rects", "row", "column", "red", "channel", "grey"]


@jit
def _level(at: Pointer, low: Float, gain: Float) -> Tile:
    """A grey level from 0 to 255."""
    value = tl.load(at)
    if at.dtype.element_ty == tl.uint16:
        value = tl.minimum(tl.maximum((value.to(tl.float32) - low) * gain, 0.0), 255.0)
        value = (value + 8388608.0) - 8388608.0  # fp32 has no fractions at 2^23, so this rounds half to even
    return value.to(tl.int32)


@jit
def _blend(
    source: Pointer, top: Tile, bottom: Tile, left: Tile, right: Tile, down: Tile, across: Tile, low: Float, gain: Float
) -> Tile:
    upper = _level(source + top + left, low, gain) * (256 - across) + _level(source + top + right, low, gain) * across
    lower = _level(source + bottom + left, low, gain) * (256 - across)
    lower += _level(source + bottom + right, low, gain) * across
    return (upper * (256 - down) + lower * down + 32768) >> 16


@jit
def luma(r: Tile, g: Tile, b: Tile) -> Tile:
    """OpenCV's grey, from int32 levels."""
    return (9798 * r + 19235 * g + 3735 * b + 16384) >> 15


@jit
def _fill(
    source: Pointer, rect: Pointer, out: Pointer, pixel: Tile, H: Int, W: Int,
    row: Int, column: Int, channel: Int, grey: Int, low: Float, gain: Float,
) -> None:  # fmt: skip
    """These pixels of one crop. `grey` is 0 to keep the colours, 1 to drop them, and 2 to invert as well."""
    inside = pixel < H * W
    top, bottom, down = taps(tl.where(inside, pixel // W, 0), tl.load(rect + 3), H)
    left, right, across = taps(pixel % W, tl.load(rect + 2), W)
    down, across = (256 * down + 0.5).to(tl.int32), (256 * across + 0.5).to(tl.int32)
    top, bottom, left, right = top * row, bottom * row, left * column, right * column
    r = _blend(source, top, bottom, left, right, down, across, low, gain)
    g = _blend(source + channel, top, bottom, left, right, down, across, low, gain)
    b = _blend(source + 2 * channel, top, bottom, left, right, down, across, low, gain)
    level = luma(r, g, b)
    level = tl.where(grey == 2, 255 - level, level)
    tl.store(out + 3 * pixel, tl.where(grey != 0, level, r).to(tl.uint8), inside)
    tl.store(out + 3 * pixel + 1, tl.where(grey != 0, level, g).to(tl.uint8), inside)
    tl.store(out + 3 * pixel + 2, tl.where(grey != 0, level, b).to(tl.uint8), inside)


@jit(do_not_specialize=_VARY_BY_FRAME)
def _crop_kernel(
    frame: Pointer, rects: Pointer, out: Pointer, H: Int, W: Int,
    row: Int, column: Int, red: Int, channel: Int, grey: Int, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    """One program per box and block of its pixels. `row`, `column` and `channel` are strides in elements."""
    box = tl.program_id(0).to(tl.int64)
    rect = rects + 4 * box
    source = frame + tl.load(rect + 1).to(tl.int64) * row + tl.load(rect) * column + red
    pixel = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    _fill(source, rect, out + box * H * W * 3, pixel, H, W, row, column, channel, grey, 0.0, 1.0)


@jit
def _values(
    source: Pointer, index: Tile, count: Int, width: Int, depth: Int, row: Int, column: Int, channel: Int
) -> Tile:
    """A box's counts in any order. Past the end they are 65535, which moves no rank."""
    pixel = index // depth
    at = source + pixel // width * row + pixel % width * column + index % depth * channel
    return tl.load(at, index < count, 65535).to(tl.int32)


@jit
def _select(histogram: Tile, rank: Int) -> tuple[Int, Int]:
    """The bin that holds this rank, and the rank within that bin."""
    before = tl.cumsum(histogram, 0) <= rank
    return tl.sum(before.to(tl.int32), 0), rank - tl.sum(tl.where(before, histogram, 0), 0)


@jit(do_not_specialize=_VARY_BY_FRAME)
def _stretch_kernel(
    frame: Pointer, rects: Pointer, out: Pointer, H: Int, W: Int,
    row: Int, column: Int, red: Int, channel: Int, grey: Int, BLOCK_P: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """For 16-bit frames, one program per box: its exact percentiles, a byte per pass, and then its pixels."""
    box = tl.program_id(0).to(tl.int64)
    rect = rects + 4 * box
    source = frame + tl.load(rect + 1).to(tl.int64) * row + tl.load(rect) * column + red
    width, depth = tl.load(rect + 2), tl.where(channel == 0, 1, 3)
    count = tl.load(rect + 3) * width * depth
    clipped = tl.minimum((count + 99) // 100, (count - 1) // 4)

    coarse = tl.zeros([256], tl.int32)
    for start in range(0, count, BLOCK_V):
        values = _values(source, start + tl.arange(0, BLOCK_V), count, width, depth, row, column, channel)
        coarse += tl.histogram(values >> 8, 256)
    low, low_rank = _select(coarse, clipped)
    high, high_rank = _select(coarse, count - 1 - clipped)
    near_low, near_high = tl.zeros([256], tl.int32), tl.zeros([256], tl.int32)
    for start in range(0, count, BLOCK_V):  # other high bytes count as 255, which moves no rank either
        values = _values(source, start + tl.arange(0, BLOCK_V), count, width, depth, row, column, channel)
        near_low += tl.histogram(tl.where(values >> 8 == low, values & 255, 255), 256)
        near_high += tl.histogram(tl.where(values >> 8 == high, values & 255, 255), 256)
    low_byte, _ = _select(near_low, low_rank)
    high_byte, _ = _select(near_high, high_rank)
    darkest = (256 * low + low_byte).to(tl.float32)
    gain = tl.div_rn(255.0, tl.maximum(256 * high + high_byte - darkest, 1.0))

    for start in range(0, H * W, BLOCK_P):
        pixel = start + tl.arange(0, BLOCK_P)
        _fill(source, rect, out + box * H * W * 3, pixel, H, W, row, column, channel, grey, darkest, gain)


def crop_into(out: Tensor, frame: Tensor, rects: Tensor, modality: Modality, color: Color) -> None:
    """Fill the first rows of `out` (B, H, W, 3) from a uint8 or uint16 frame and int32 rects that lie inside it."""
    torch._check(out.is_contiguous() and rects.is_contiguous() and len(rects) <= len(out), lambda: "bad crop buffers")
    _, H, W, _ = out.shape
    arguments = frame, rects, out, H, W, *crop_layout(frame.stride(), modality, color), BLOCK_P
    if frame.dtype == torch.uint16:
        launch(_stretch_kernel, (len(rects),), *arguments, BLOCK_V, maxnreg=ALL_REGISTERS)
    else:
        launch(_crop_kernel, (len(rects), ceil_div(H * W, BLOCK_P)), *arguments)
