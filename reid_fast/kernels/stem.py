"""A ResNet's first convolution, straight from the images' bytes, and the pooling after it. For inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.conv import conv_reference
from reid_fast.kernels.support import Int, Pointer, await_inputs, ceil_div, jit, launch, power_of_two, tl

BLOCK_P, BLOCK_POOL = 64, 1024


def stem_reference(images: Tensor, mean: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """(B, H, W, 3) images less their mean, through a convolution and ReLU."""
    return conv_reference(images.permute(0, 3, 1, 2).to(weight.dtype) - mean, weight, bias, None, "relu", stride)


@jit(do_not_specialize=["PIXELS"])
def _stem_kernel(
    images: Pointer, mean: Pointer, weight: Pointer, bias: Pointer, out: Pointer, PIXELS: Int, H: Int, W: Int,
    OUT_H: Int, OUT_W: Int, D: Int, stride: Int, SIDE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A row of the filter covers 3 x SIDE neighbouring bytes, so each row is one small product."""
    pixel, d = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_D)[None, :]
    byte, weight_byte = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    top, left = pixel // OUT_W % OUT_H * stride - SIDE // 2, pixel % OUT_W * stride - SIDE // 2
    corner = ((pixel // (OUT_W * OUT_H) * H + top) * W + left) * 3
    in_row = (pixel < PIXELS) & (byte < 3 * SIDE) & (3 * left + byte >= 0) & (3 * left + byte < 3 * W)
    centre = tl.load(mean + byte % 3)
    await_inputs(OVERLAP)
    y = tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
    for down in tl.static_range(SIDE):
        inside = in_row & (top + down >= 0) & (top + down < H)
        values = tl.load(images + (corner + down * W * 3 + byte), inside).to(tl.float16)
        at = (d * SIDE + down) * 3 * SIDE + weight_byte
        filters = tl.load(weight + at, (weight_byte < 3 * SIDE) & (d < D), 0.0)
        y = tl.dot(tl.where(inside, values - centre, 0.0).to(tl.float16), filters, y)
    y += tl.load(bias + d, d < D).to(tl.float32)
    tl.store(out + pixel * D + d, tl.where(y < 0, 0.0, y), (pixel < PIXELS) & (d < D))


def stem(images: Tensor, mean: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """`stem_reference` in fp16, for a weight that is channels last."""
    (B, H, W, _), (D, _, side, _) = images.shape, weight.shape
    out = weight.new_empty(B, ceil_div(H, stride), ceil_div(W, stride), D)
    is_dense = images.is_contiguous() and weight.is_contiguous(memory_format=torch.channels_last)
    torch._check(
        is_dense and weight.dtype == torch.float16 and max(images.numel(), out.numel()) < 2**31,
        lambda: "the stem takes dense images and fp16 weights, and gives under 4 GB",
    )
    pixels, blocks = out.numel() // D, (max(power_of_two(size), 16) for size in (D, 3 * side))
    arguments = images, mean, weight, bias, out, pixels, H, W, *out.shape[1:], stride, side, BLOCK_P, *blocks
    launch(_stem_kernel, (ceil_div(pixels, BLOCK_P),), *arguments)
    return out.permute(0, 3, 1, 2)


def pool_reference(x: Tensor) -> Tensor:
    """The largest of each 3 x 3 window of a (B, C, H, W) map, at a stride of 2."""
    return F.max_pool2d(x, 3, 2, 1)


@jit(do_not_specialize=["PIXELS"])
def _pool_kernel(
    x: Pointer, out: Pointer, PIXELS: Int, H: Int, W: Int, OUT_H: Int, OUT_W: Int, C: Int,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A window that crosses the border reads the border's pixels twice, which changes no maximum."""
    pixel, c = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_C)[None, :]
    image, inside = (pixel // (OUT_W * OUT_H)).to(tl.int64), (pixel < PIXELS) & (c < C)
    await_inputs(OVERLAP)
    largest = tl.full([BLOCK_P, BLOCK_C], -float("inf"), tl.float32)
    for tap in tl.static_range(9):
        h = tl.minimum(tl.maximum(pixel // OUT_W % OUT_H * 2 + tap // 3 - 1, 0), H - 1)
        w = tl.minimum(tl.maximum(pixel % OUT_W * 2 + tap % 3 - 1, 0), W - 1)
        value = tl.load(x + ((image * H + h) * W + w) * C + c, inside).to(tl.float32)
        largest = tl.maximum(largest, value, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + pixel.to(tl.int64) * C + c, largest, inside)


def pool(x: Tensor) -> Tensor:
    """`pool_reference`, for a map that is channels last."""
    torch._check(x.is_contiguous(memory_format=torch.channels_last), lambda: "pooling takes a channels-last map")
    B, C, H, W = x.shape
    out, block_c = x.new_empty(B, ceil_div(H, 2), ceil_div(W, 2), C), power_of_two(C)
    pixels, block_p = out.numel() // C, max(BLOCK_POOL // block_c, 1)
    launch(_pool_kernel, (ceil_div(pixels, block_p),), x, out, pixels, H, W, *out.shape[1:], block_p, block_c)
    return out.permute(0, 3, 1, 2)
