"""Cropping and resizing every box of a frame in one launch. Its reference is `data.preprocess.preprocess`,
whose fixed-point arithmetic it follows."""

import torch
from torch import Tensor

from reid_fast.data.dataset import Modality
from reid_fast.data.preprocess import Color
from reid_fast.kernels.resize import taps
from reid_fast.kernels.support import Int, Pointer, Tile, jit, launch, tl
from reid_fast.runtime.frames import crop_layout

BLOCK_P = 256


@jit
def _blend(source: Pointer, top: Tile, bottom: Tile, left: Tile, right: Tile, down: Tile, across: Tile) -> Tile:
    upper = (
        tl.load(source + top + left).to(tl.int32) * (256 - across) + tl.load(source + top + right).to(tl.int32) * across
    )
    lower = tl.load(source + bottom + left).to(tl.int32) * (256 - across)
    lower += tl.load(source + bottom + right).to(tl.int32) * across
    return (upper * (256 - down) + lower * down + 32768) >> 16


@jit
def _crop_kernel(
    frame: Pointer, rects: Pointer, out: Pointer, H: Int, W: Int,
    row: Int, column: Int, red: Int, channel: Int, grey: Int, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    """One program per box and block of its pixels. `row`, `column` and `channel` are strides in bytes."""
    box = tl.program_id(0).to(tl.int64)
    rect = rects + 4 * box
    pixel = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    inside = pixel < H * W
    top, bottom, down = taps(tl.where(inside, pixel // W, 0), tl.load(rect + 3), H)
    left, right, across = taps(pixel % W, tl.load(rect + 2), W)
    down, across = (256 * down + 0.5).to(tl.int32), (256 * across + 0.5).to(tl.int32)
    top, bottom, left, right = top * row, bottom * row, left * column, right * column
    source = frame + tl.load(rect + 1).to(tl.int64) * row + tl.load(rect) * column + red
    r = _blend(source, top, bottom, left, right, down, across)
    g = _blend(source + channel, top, bottom, left, right, down, across)
    b = _blend(source + 2 * channel, top, bottom, left, right, down, across)
    luma = (9798 * r + 19235 * g + 3735 * b + 16384) >> 15
    out += (box * H * W + pixel) * 3
    tl.store(out, tl.where(grey != 0, luma, r).to(tl.uint8), inside)
    tl.store(out + 1, tl.where(grey != 0, luma, g).to(tl.uint8), inside)
    tl.store(out + 2, tl.where(grey != 0, luma, b).to(tl.uint8), inside)


def crop_into(out: Tensor, frame: Tensor, rects: Tensor, modality: Modality, color: Color) -> None:
    """Fill the first rows of `out` (B, H, W, 3) from a uint8 frame and int32 rects that lie inside it."""
    torch._check(out.is_contiguous() and rects.is_contiguous() and len(rects) <= len(out), lambda: "bad crop buffers")
    _, H, W, _ = out.shape
    layout = crop_layout(frame.stride(), modality, color)
    launch(_crop_kernel, (len(rects), -(-H * W // BLOCK_P)), frame, rects, out, H, W, *layout, BLOCK_P)
