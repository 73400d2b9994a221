"""A residual sum with the LayerNorm that reads it, and the scaling of stripes to unit length. For inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import Float, Int, Pointer, await_inputs, jit, launch, power_of_two, tl

_SMALLEST_LENGTH = 1e-12  # F.normalize's


def _row_options(width: int) -> tuple[int, int]:
    block = power_of_two(width)
    return block, min(max(block // 256, 1), 16)


def add_norm_reference(
    a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, eps: float, b_first: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Tokens a (B, N, C) and b, which may be broadcast to them, give their sum and its LayerNorm.

    With `b_first` (B, 1, C), b lacks its first token, which is given apart.
    """
    total = a + (b if b_first is None else torch.cat([b_first, b], dim=1))
    return total, F.layer_norm(total, weight.shape, weight, bias, eps)


@jit
def _add_norm_kernel(
    a: Pointer, b: Pointer, first: Pointer, weight: Pointer, bias: Pointer, total: Pointer, normed: Pointer,
    N: Int, C: Int, a_b: Int, a_n: Int, a_c: Int, b_b: Int, b_n: Int, b_c: Int, first_b: Int, first_c: Int, eps: Float,
    FIRST_TOKENS: tl.constexpr, BLOCK_C: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per token."""
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)
    image, n, inside = row // N, row % N, c < C
    gain, offset = tl.load(weight + c, inside).to(tl.float32), tl.load(bias + c, inside).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(a + image * a_b + n * a_n + c * a_c, inside, 0).to(tl.float32)
    x += tl.load(b + image * b_b + (n - FIRST_TOKENS) * b_n + c * b_c, inside & (n >= FIRST_TOKENS), 0).to(tl.float32)
    if FIRST_TOKENS:
        x += tl.load(first + image * first_b + c * first_c, inside & (n == 0), 0).to(tl.float32)
    tl.store(total + row * C + c, x, inside)
    x = tl.where(inside, x - tl.sum(x, 0) / C, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / C + eps)
    tl.store(normed + row * C + c, x * gain + offset, inside)


def add_norm(
    a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, eps: float, b_first: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if b_first is None:
        a, b = torch.broadcast_tensors(a, b)
    first = b if b_first is None else b_first
    (B, N, C), total, normed = a.shape, a.new_empty(a.shape), a.new_empty(a.shape)
    block, warps = _row_options(C)
    strides = *a.stride(), *b.stride(), *first.stride()[::2]
    arguments = a, b, first, weight, bias, total, normed, N, C, *strides, eps, int(b_first is not None), block
    launch(_add_norm_kernel, (B * N,), *arguments, num_warps=warps)
    return total, normed


def unit_stripes_reference(stripes: Tensor) -> Tensor:
    """(B, stripes, width) to (B, stripes x width) of unit length, to which every stripe adds equally."""
    return F.normalize(stripes, dim=2, eps=_SMALLEST_LENGTH).flatten(1) / stripes.shape[1] ** 0.5


@jit
def _unit_kernel(
    x: Pointer, out: Pointer, S: Int, C: Int, x_b: Int, x_s: Int, x_c: Int, floor: Float, BLOCK_C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)
    values = tl.load(x + row // S * x_b + row % S * x_s + c * x_c, c < C, 0).to(tl.float32)
    length = tl.maximum(tl.sqrt(tl.sum(values * values, 0)), floor)
    tl.store(out + row * C + c, values / (length * tl.sqrt(1.0 * S)), c < C)


def unit_stripes(stripes: Tensor) -> Tensor:
    B, S, C = stripes.shape
    out, (block, warps) = stripes.new_empty(B, S * C), _row_options(C)
    launch(_unit_kernel, (B * S,), stripes, out, S, C, *stripes.stride(), _SMALLEST_LENGTH, block, num_warps=warps)
    return out


# As one operation, a trace keeps it whole for the cuda back end's fusion to find.
unit_stripes_op = torch.library.custom_op("reid_fast::unit_stripes", unit_stripes_reference, mutates_args=())
unit_stripes_op.register_fake(unit_stripes_reference)
