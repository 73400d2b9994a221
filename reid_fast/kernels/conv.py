"""A convolution or a linear layer with its bias, a shortcut and its activation, as one matrix product. For inference.

Each output pixel is a row, whose inputs are gathered as they are needed. A linear layer is a 1 x 1 convolution of
tokens. Both are in fp16 only: in fp32 the tensor cores would round to TF32.
"""

from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import Int, Pointer, await_inputs, ceil_div, jit, launch, power_of_two, prefetch, tl

Activation = Literal["none", "relu", "gelu"]


class Tiling(NamedTuple):
    """How a product is divided among programs."""

    rows: int
    columns: int
    depth: int  # the input channels in a chunk
    split: int  # the chunks that a program's warps multiply side by side, which keeps them busy on a small tile
    warps: int
    stages: int

    def programs(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


TILINGS = (
    Tiling(16, 16, 64, 4, 4, 5),
    Tiling(32, 32, 64, 4, 4, 3),
    Tiling(64, 32, 128, 1, 4, 4),
    Tiling(64, 64, 64, 1, 4, 5),
    Tiling(128, 64, 64, 1, 4, 4),
    Tiling(128, 128, 64, 1, 8, 3),
)
_TILINGS_TO_TRY, _USUAL_PROGRAMS = 3, 160


def likely_tilings(rows: int, columns: int) -> list[Tiling]:
    """Those worth timing, which give about as many programs as a large GPU runs at once."""

    def misfit(tiling: Tiling) -> float:
        share = tiling.programs(rows, columns) / _USUAL_PROGRAMS
        return max(share, 1 / share)

    return sorted(TILINGS, key=misfit)[:_TILINGS_TO_TRY]


def _finish(y: Tensor, shortcut: Tensor | None, activation: Activation) -> Tensor:
    y = y if shortcut is None else y.add_(shortcut)
    return y.relu_() if activation == "relu" else F.gelu(y) if activation == "gelu" else y


def conv_reference(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, activation: Activation, stride: int
) -> Tensor:
    """A map (B, C, H, W), a weight (D, C, side, side) and a bias (D,). The padding is half the side, which is odd."""
    return _finish(F.conv2d(x, weight, bias, stride, weight.shape[2] // 2), shortcut, activation)


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, activation: Activation
) -> Tensor:
    """Tokens (B, N, C) or (B, C), a weight (D, C) and a bias (D,)."""
    return _finish(F.linear(x, weight, bias), shortcut, activation)


@jit(do_not_specialize=["ROWS", "H", "W", "OUT_H", "OUT_W", "stride", "has_shortcut", "activation"])
def _conv_kernel(
    x: Pointer, weight: Pointer, bias: Pointer, shortcut: Pointer, out: Pointer,
    ROWS: Int, H: Int, W: Int, OUT_H: Int, OUT_W: Int, D: Int, x_b: Int, x_h: Int, x_w: Int,
    stride: Int, has_shortcut: Int, activation: Int, C: tl.constexpr, SIDE: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr, SPLIT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs share their rows. Rows and columns past the end repeat the last, and are not stored."""
    K: tl.constexpr = SIDE * SIDE * C
    CHUNKS_A_TAP: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    CHUNKS: tl.constexpr = SIDE * SIDE * CHUNKS_A_TAP
    across = tl.cdiv(D, BLOCK_D)
    first_r, first_d = tl.program_id(0) // across * BLOCK_R, tl.program_id(0) % across * BLOCK_D
    r, d = first_r + tl.arange(0, BLOCK_R)[:, None], first_d + tl.arange(0, BLOCK_D)[None, :]
    row = tl.minimum(r, ROWS - 1)
    top, left = row // OUT_W % OUT_H * stride - SIDE // 2, row % OUT_W * stride - SIDE // 2
    corner = row // (OUT_W * OUT_H) * x_b + top * x_h + left * x_w
    filters = tl.minimum(d, D - 1) * K
    if K % 8 == 0 and first_r == 0:
        prefetch(weight + first_d * K, 2 * K * tl.minimum(BLOCK_D, D - first_d), OVERLAP)
    offset = tl.load(bias + d, d < D).to(tl.float32)
    await_inputs(OVERLAP)

    if SPLIT > 1:
        part, y = tl.arange(0, SPLIT)[:, None, None], tl.zeros([SPLIT, BLOCK_R, BLOCK_D], tl.float32)
    else:
        part, y = 0, tl.zeros([BLOCK_R, BLOCK_D], tl.float32)
    for first in range(0, CHUNKS, SPLIT):
        chunk = first + part
        tap, first_c = chunk // CHUNKS_A_TAP, chunk % CHUNKS_A_TAP * BLOCK_C
        x_c, weight_c = first_c + tl.arange(0, BLOCK_C)[None, :], first_c + tl.arange(0, BLOCK_C)[:, None]
        has_x, has_weight = (chunk < CHUNKS) & (x_c < C), (chunk < CHUNKS) & (weight_c < C)
        down, right = tap // SIDE, tap % SIDE
        if SIDE > 1:
            has_x = has_x & (top + down >= 0) & (top + down < H) & (left + right >= 0) & (left + right < W)
        pixels = tl.load(x + (corner + (down * x_h + right * x_w + x_c)), has_x, 0.0)
        y = tl.dot(pixels, tl.load(weight + (filters + (tap * C + weight_c)), has_weight, 0.0), y)
    total = (tl.sum(y, 0) if SPLIT > 1 else y) + offset

    at, inside = r * D + d, (r < ROWS) & (d < D)
    if has_shortcut:
        total += tl.load(shortcut + at, inside).to(tl.float32)
    if activation == 1:  # ReLU, by its place in `Activation`
        total = tl.where(total < 0, 0.0, total)  # a NaN stays one, so that an overflow shows
    elif activation == 2:  # GELU
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    tl.store(out + at, total, inside)


def _product(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, activation: Activation, stride: int,
    tiling: Tiling,
) -> Tensor:  # fmt: skip
    """The map, the weight, the shortcut and the result all have their channels as the last axis."""
    (B, H, W, C), (D, side, _, _) = x.shape, weight.shape
    out = x.new_empty(B, ceil_div(H, stride), ceil_div(W, stride), D)
    other = out if shortcut is None else shortcut
    is_dense = x.stride(3) == 1 and all(t.is_contiguous() for t in (weight, bias, other)) and other.shape == out.shape
    fits_int32 = max(B * x.stride(0), out.numel(), weight.numel()) < 2**31
    torch._check(
        is_dense and fits_int32 and x.dtype == torch.float16, lambda: "the product takes dense fp16 channels under 4 GB"
    )
    rows, depth = out.numel() // D, min(tiling.depth, max(power_of_two(C), 16))
    launch(
        _conv_kernel, (tiling.programs(rows, D),), x, weight, bias, other, out, rows, H, W, *out.shape[1:],
        *x.stride()[:3], stride, int(shortcut is not None), get_args(Activation).index(activation), C, side,
        tiling.rows, tiling.columns, depth, tiling.split, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def conv(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, activation: Activation, stride: int,
    tiling: Tiling,
) -> Tensor:  # fmt: skip
    """`conv_reference`, for maps and a weight that are channels last."""
    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    shortcut = None if shortcut is None else shortcut.permute(0, 2, 3, 1)
    return _product(x, weight, bias, shortcut, activation, stride, tiling).permute(0, 3, 1, 2)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, activation: Activation, tiling: Tiling
) -> Tensor:
    """`linear_reference`, on tokens that may lie apart."""

    def as_map(tokens: Tensor) -> Tensor:
        return tokens[:, None] if tokens.dim() == 3 else tokens[:, None, None]

    shortcut = None if shortcut is None else as_map(shortcut)
    return _product(as_map(x), as_map(weight), bias, shortcut, activation, 1, tiling).view(*x.shape[:-1], -1)
