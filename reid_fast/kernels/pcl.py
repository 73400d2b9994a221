"""Pixel-level contrastive loss (HFF, section 3.1).

    L = -mean_i log( exp(q_i . p_i / eps) / sum_j exp(q_i . p_j / eps) ),   q_i and p_j of unit length

One kernel scales the pixels to unit length. The others walk the similarities tile by tile with a running softmax, as
flash attention does. The N x N cosines are kept for the backward pass only while they take less memory than the pixels;
beyond that it computes them again.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import (
    ALL_REGISTERS,
    Float,
    Int,
    Pointer,
    Tile,
    ceil_div,
    check_on_first_use,
    jit,
    launch,
    power_of_two,
    tl,
    uses_triton,
)

NORM_FLOOR = 1e-6


def pcl_reference(q: Tensor, p: Tensor, eps: float) -> Tensor:
    """q and p (B, N, C) are the pixels of B pairs of images, not yet normalised. Gives the mean loss."""
    q, p = F.normalize(q, dim=2, eps=NORM_FLOOR), F.normalize(p, dim=2, eps=NORM_FLOOR)
    similarity = q @ p.transpose(1, 2) / eps
    return -similarity.log_softmax(dim=2).diagonal(dim1=1, dim2=2).mean()


def pcl(q: Tensor, p: Tensor, eps: float) -> Tensor:
    """`pcl_reference` in fp32, through the kernels on a GPU."""
    return pcl_fused(q, p, eps) if uses_triton(q) else pcl_reference(q.float(), p.float(), eps)


def pcl_fused(q: Tensor, p: Tensor, eps: float) -> Tensor:
    """The Triton kernels, for any strides and any float type. The loss is fp32."""
    torch._check(q.dim() == 3 and q.shape == p.shape, lambda: "PCL takes q and p of one shape (B, N, C)")
    return _forward(q, p, eps)[0]


class _Tiling(NamedTuple):
    pixels: int
    depth: int  # the channels that are multiplied at a time
    channels: int  # of the gradient, in one program
    warps: int

    def blocks(self, N: int) -> int:
        return ceil_div(N, self.pixels)


_FP32_TILING, _SMALL_TILING, _LARGE_TILING = _Tiling(32, 32, 64, 4), _Tiling(32, 64, 128, 8), _Tiling(128, 64, 128, 8)


def _tiling(units: Tensor) -> _Tiling:
    if units.dtype == torch.float32:
        return _FP32_TILING
    pixels, channels = units.shape[2:]
    loads_are_wide = channels % 16 == 0  # with narrow ones, the large tiling runs out of registers
    return _LARGE_TILING if loads_are_wide and pixels > _LARGE_TILING.pixels else _SMALL_TILING


@jit
def _store_unit(source: Pointer, unit: Pointer, scale: Pointer, inside: Tile, floor: Float) -> None:
    values = tl.load(source, inside, 0.0).to(tl.float32)
    inverse_length = 1 / tl.maximum(tl.sqrt(tl.sum(values * values)), floor)
    tl.store(unit, values * inverse_length, inside)
    tl.store(scale, inverse_length)


@jit
def _unit_kernel(
    q: Pointer, p: Pointer, units: Pointer, scales: Pointer, N: Int, C: Int, q_b: Int, q_n: Int, q_c: Int,
    p_b: Int, p_n: Int, p_c: Int, floor: Float, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One program per pixel. `units` is (B, 2, N, C), with q before p, and `scales` has the inverse lengths."""
    pair, i, c = (tl.program_id(0) // N).to(tl.int64), tl.program_id(0) % N, tl.arange(0, BLOCK_C)
    row = 2 * pair * N + i
    _store_unit(q + pair * q_b + i * q_n + c * q_c, units + row * C + c, scales + row, c < C, floor)
    _store_unit(p + pair * p_b + i * p_n + c * p_c, units + (row + N) * C + c, scales + row + N, c < C, floor)


@jit
def _cosines(a: Pointer, b: Pointer, i: Tile, j: Tile, N: Int, C: Int, BLOCK_C: tl.constexpr) -> Tile:
    """Between unit pixels i of a and j of b, rounded as they are stored, so that both passes see the same softmax.

    In fp32, each product is made of three in TF32, which together are as exact.
    """
    cosines = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    for first in range(0, C, BLOCK_C):
        c = first + tl.arange(0, BLOCK_C)
        a_i = tl.load(a + i[:, None] * C + c, (i[:, None] < N) & (c < C), 0.0)
        b_j = tl.load(b + j[:, None] * C + c, (j[:, None] < N) & (c < C), 0.0)
        cosines = tl.dot(a_i, tl.trans(b_j), cosines, input_precision="tf32x3")
    return cosines.to(a.dtype.element_ty)


@jit
def _forward_kernel(
    units: Pointer, kept: Pointer, loss: Pointer, log_mass: Pointer, N: Int, C: Int, sharpness: Float,
    KEPT_SIDE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block of q's pixels and pair. `kept` is (B, KEPT_SIDE, KEPT_SIDE), and may be empty."""
    pair = tl.program_id(1).to(tl.int64)
    q, p = units + 2 * pair * N * C, units + (2 * pair + 1) * N * C
    i = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    peak = tl.full((BLOCK_N,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_N,), tl.float32)
    own = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, N, BLOCK_N):
        j = first + tl.arange(0, BLOCK_N)
        cosine = _cosines(q, p, i, j, N, C, BLOCK_C)
        if KEPT_SIDE:
            tl.store(kept + pair * KEPT_SIDE * KEPT_SIDE + (i[:, None] * KEPT_SIDE + j), cosine)
        logit = cosine.to(tl.float32) * sharpness
        own += tl.sum(tl.where(i[:, None] == j, logit, 0.0), 1)
        logit = tl.where(j[None, :] < N, logit, -float("inf"))
        higher = tl.maximum(peak, tl.max(logit, 1))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(logit - higher[:, None]), 1)
        peak = higher
    tl.store(log_mass + pair * N + i, peak + tl.log(mass), i < N)
    tl.store(loss + pair * N + i, peak + tl.log(mass) - own, i < N)


@jit
def _store_gradient(
    units: Pointer, kept: Pointer, scales: Pointer, log_mass: Pointer, g: Pointer, da: Pointer, N: Int, C: Int,
    sharpness: Float, A_IS_Q: tl.constexpr, KEPT_SIDE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the gradient of one image, a, against its partner, b."""
    STEP: tl.constexpr = min(BLOCK_N, BLOCK_C)  # b's pixels at a time
    image = tl.program_id(2).to(tl.int64)
    pair = image // 2
    a, b = units + image * N * C, units + (image ^ 1) * N * C
    kept, log_mass = kept + pair * KEPT_SIDE * KEPT_SIDE, log_mass + pair * N
    i = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    c = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    pull = tl.zeros((BLOCK_N, BLOCK_OUT), tl.float32)  # the gradient of the unit vector
    radial = tl.zeros((BLOCK_N,), tl.float32)  # its part along that vector, which normalising removes
    for first in range(0, N, STEP):
        j = first + tl.arange(0, STEP)
        of_q, of_p = (i[:, None], j[None, :]) if A_IS_Q else (j[None, :], i[:, None])
        cosine = tl.load(kept + of_q * KEPT_SIDE + of_p) if KEPT_SIDE else _cosines(a, b, i, j, N, C, BLOCK_C)
        cosine = cosine.to(tl.float32)
        softmax = tl.exp(cosine * sharpness - tl.load(log_mass + of_q, of_q < N, 0.0))  # over p's pixels
        dlogit = tl.where((of_q < N) & (of_p < N), softmax - tl.where(of_q == of_p, 1, 0), 0.0)
        b_j = tl.load(b + j[:, None] * C + c, (j[:, None] < N) & (c < C), 0.0)
        pull = tl.dot(dlogit.to(b_j.dtype), b_j, pull, input_precision="tf32x3")
        radial += tl.sum(dlogit * cosine, 1)
    # The small factors come last, so that nothing underflows in fp16.
    pixels = tl.num_programs(2) // 2 * N
    factor = tl.load(scales + image * N + i, i < N, 0.0) * (tl.load(g) * sharpness / pixels)
    at, inside = i[:, None] * C + c, (i[:, None] < N) & (c < C)
    gradient = (pull - tl.load(a + at, inside, 0.0).to(tl.float32) * radial[:, None]) * factor[:, None]
    tl.store(da + pair * N * C + at, gradient, inside)


@jit
def _backward_kernel(
    units: Pointer, kept: Pointer, scales: Pointer, log_mass: Pointer, g: Pointer, dq: Pointer, dp: Pointer, N: Int,
    C: Int, sharpness: Float, KEPT_SIDE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """One program per channel block, pixel block and image. p reads the cosines transposed, so it has its own code."""
    if tl.program_id(2) % 2 == 0:
        _store_gradient(
            units, kept, scales, log_mass, g, dq, N, C, sharpness, True, KEPT_SIDE, BLOCK_N, BLOCK_C, BLOCK_OUT
        )
    else:
        _store_gradient(
            units, kept, scales, log_mass, g, dp, N, C, sharpness, False, KEPT_SIDE, BLOCK_N, BLOCK_C, BLOCK_OUT
        )


def _outputs(q: Tensor, p: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The loss, and what the backward pass needs. Unit vectors suit fp16, which is finer than bf16."""
    B, N, C = q.shape
    units = q.new_empty((B, 2, N, C), dtype=torch.float32 if torch.float32 in (q.dtype, p.dtype) else torch.float16)
    tiling = _tiling(units)
    side = tiling.blocks(N) * tiling.pixels  # whole tiles, which need no masks
    is_worth_keeping = side * side <= 2 * N * C
    kept = units.new_empty((B, side, side) if is_worth_keeping else (B, 0, 0))
    loss, scales, log_mass = (q.new_empty(shape, dtype=torch.float32) for shape in ((), (B, 2, N), (B, N)))
    return loss, units, kept, scales, log_mass


@torch.library.custom_op("reid_fast::pcl", mutates_args=())
def _forward(q: Tensor, p: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check_on_first_use(pcl_fused, pcl_reference, _example, q.device, q.dtype)
    B, N, C = q.shape
    _, units, kept, scales, log_mass = _outputs(q, p, eps)
    losses, tiling = torch.empty_like(log_mass), _tiling(units)
    strides = *q.stride(), *p.stride()
    launch(_unit_kernel, (B * N,), q, p, units, scales, N, C, *strides, NORM_FLOOR, power_of_two(C), num_warps=2)
    launch(
        _forward_kernel, (tiling.blocks(N), B), units, kept, losses, log_mass, N, C, 1 / eps, kept.shape[1],
        tiling.pixels, tiling.depth, num_warps=tiling.warps, maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    return losses.mean(), units, kept, scales, log_mass


def _gradients(
    g: Tensor, units: Tensor, kept: Tensor, scales: Tensor, log_mass: Tensor, eps: float, q_type: torch.dtype,
    p_type: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = units[:, 0].shape
    return units.new_empty(shape, dtype=q_type), units.new_empty(shape, dtype=p_type)


@torch.library.custom_op("reid_fast::pcl_backward", mutates_args=())
def _backward(
    g: Tensor, units: Tensor, kept: Tensor, scales: Tensor, log_mass: Tensor, eps: float, q_type: torch.dtype,
    p_type: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (B, _, N, C), tiling = units.shape, _tiling(units)
    dq, dp = _gradients(g, units, kept, scales, log_mass, eps, q_type, p_type)
    grid = ceil_div(C, tiling.channels), tiling.blocks(N), 2 * B
    launch(
        _backward_kernel, grid, units, kept, scales, log_mass, g, dq, dp,
        N, C, 1 / eps, kept.shape[1], tiling.pixels, tiling.depth, tiling.channels, num_warps=tiling.warps,
        maxnreg=ALL_REGISTERS, num_stages=2,  # a third takes more shared memory than some GPUs have
    )  # fmt: skip
    return dq, dp


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, ...]) -> None:
    q, p, eps = inputs
    ctx.settings = eps, q.dtype, p.dtype
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _differentiate(ctx: Any, g: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_backward(g, *ctx.saved_tensors, *ctx.settings), None


def _example(random: Any) -> tuple[Any, ...]:
    return random(2, 35, 80), random(2, 35, 80), 0.25


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
