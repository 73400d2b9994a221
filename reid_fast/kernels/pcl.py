"""Pixel-level contrastive loss (HFF, section 3.1).

    L = -mean_i log( exp(q_i . p_i / eps) / sum_j exp(q_i . p_j / eps) ),   q_i and p_j of unit length

The kernels walk the similarities tile by tile with a running softmax, as flash attention does, and keep
one number per pixel for the backward pass. The N x N matrix is never stored.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import Float, Int, Pointer, Tile, check_on_first_use, jit, launch, tl, uses_triton

BLOCK_N, BLOCK_C, BLOCK_OUT = 32, 32, 64
NORM_FLOOR = 1e-6
_ALL_REGISTERS = 255  # left to itself, ptxas spills a few registers to gain occupancy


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
    return _forward(q, p, eps)[0].mean()


@jit
def _cosines(
    a: Pointer, b: Pointer, i: Tile, j: Tile, N: Int, C: Int, a_n: Int, a_c: Int, b_n: Int, b_c: Int, floor: Float,
    BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Cosines between pixels i of a and pixels j of b, and the inverse lengths of both."""
    dots = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
    a_squares = tl.zeros((BLOCK_N,), tl.float32)
    b_squares = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, C, BLOCK_C):
        c = first + tl.arange(0, BLOCK_C)
        a_i = tl.load(a + i[:, None] * a_n + c * a_c, (i[:, None] < N) & (c < C), 0.0).to(tl.float32)
        b_j = tl.load(b + j[:, None] * b_n + c * b_c, (j[:, None] < N) & (c < C), 0.0).to(tl.float32)
        dots = tl.dot(a_i, tl.trans(b_j), dots, input_precision=PRECISION)
        a_squares += tl.sum(a_i * a_i, 1)
        b_squares += tl.sum(b_j * b_j, 1)
    a_scale = 1 / tl.maximum(tl.sqrt(a_squares), floor)
    b_scale = 1 / tl.maximum(tl.sqrt(b_squares), floor)
    return dots * a_scale[:, None] * b_scale, a_scale, b_scale


@jit
def _forward_kernel(
    q: Pointer, p: Pointer, loss: Pointer, log_mass: Pointer, N: Int, C: Int, q_b: Int, q_n: Int, q_c: Int,
    p_b: Int, p_n: Int, p_c: Int, sharpness: Float, floor: Float, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program per pair and block of q's pixels."""
    pair = tl.program_id(0).to(tl.int64)
    q, p = q + pair * q_b, p + pair * p_b
    i = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    peak = tl.full((BLOCK_N,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_N,), tl.float32)
    own = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, N, BLOCK_N):
        j = first + tl.arange(0, BLOCK_N)
        cosine, _q_scale, _p_scale = _cosines(q, p, i, j, N, C, q_n, q_c, p_n, p_c, floor, BLOCK_N, BLOCK_C, PRECISION)
        logit = tl.where(j[None, :] < N, cosine * sharpness, -float("inf"))
        own += tl.sum(tl.where(i[:, None] == j, cosine * sharpness, 0.0), 1)
        higher = tl.maximum(peak, tl.max(logit, 1))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(logit - higher[:, None]), 1)
        peak = higher
    tl.store(log_mass + pair * N + i, peak + tl.log(mass), i < N)
    tl.store(loss + pair * N + i, peak + tl.log(mass) - own, i < N)


@jit
def _backward_kernel(
    a: Pointer, b: Pointer, g: Pointer, log_mass: Pointer, da: Pointer, N: Int, C: Int, a_b: Int, a_n: Int,
    a_c: Int, b_b: Int, b_n: Int, b_c: Int, g_b: Int, g_n: Int, sharpness: Float, floor: Float,
    A_IS_Q: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of one side, a, against the other, b. One program per pair, pixel block and channel block."""
    pair = tl.program_id(0).to(tl.int64)
    a, b = a + pair * a_b, b + pair * b_b
    i = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    c = tl.program_id(2) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    pull = tl.zeros((BLOCK_N, BLOCK_OUT), tl.float32)  # the gradient of the unit vector
    radial = tl.zeros((BLOCK_N,), tl.float32)  # its part along that vector, which normalising removes
    a_scale = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, N, BLOCK_N):
        j = first + tl.arange(0, BLOCK_N)
        cosine, a_scale, b_scale = _cosines(a, b, i, j, N, C, a_n, a_c, b_n, b_c, floor, BLOCK_N, BLOCK_C, PRECISION)
        anchor = i[:, None] if A_IS_Q else j[None, :]  # the softmax belongs to q's pixel
        softmax = tl.exp(cosine * sharpness - tl.load(log_mass + pair * N + anchor, anchor < N, 0.0))
        grad = tl.load(g + pair * g_b + anchor * g_n, anchor < N, 0.0) * sharpness
        dcosine = tl.where((i[:, None] < N) & (j < N), grad * (softmax - tl.where(i[:, None] == j, 1, 0)), 0.0)
        b_j = tl.load(b + j[:, None] * b_n + c * b_c, (j[:, None] < N) & (c < C), 0.0).to(tl.float32)
        pull = tl.dot(dcosine * b_scale, b_j, pull, input_precision=PRECISION)
        radial += tl.sum(dcosine * cosine, 1)
    inside = (i[:, None] < N) & (c < C)
    unit = tl.load(a + i[:, None] * a_n + c * a_c, inside, 0.0).to(tl.float32) * a_scale[:, None]
    tl.store(da + (pair * N + i[:, None]) * C + c, (pull - unit * radial[:, None]) * a_scale[:, None], inside)


def _precision(q: Tensor, p: Tensor) -> str:
    """TF32 holds fp16 and bf16 inputs exactly. fp32 inputs take three TF32 products."""
    return "tf32x3" if torch.float32 in (q.dtype, p.dtype) else "tf32"


def _outputs(q: Tensor, p: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[:2], dtype=torch.float32), q.new_empty(q.shape[:2], dtype=torch.float32)


@torch.library.custom_op("reid_fast::pcl", mutates_args=())
def _forward(q: Tensor, p: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    check_on_first_use(pcl_fused, pcl_reference, _example, q.device, q.dtype)
    B, N, C = q.shape
    loss, log_mass = _outputs(q, p, eps)
    launch(
        _forward_kernel, (B, -(-N // BLOCK_N)), q, p, loss, log_mass, N, C, *q.stride(), *p.stride(),
        1 / eps, NORM_FLOOR, BLOCK_N, BLOCK_C, _precision(q, p), maxnreg=_ALL_REGISTERS,
    )  # fmt: skip
    return loss, log_mass


def _gradients(g: Tensor, q: Tensor, p: Tensor, log_mass: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), p.new_empty(p.shape)


@torch.library.custom_op("reid_fast::pcl_backward", mutates_args=())
def _backward(g: Tensor, q: Tensor, p: Tensor, log_mass: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    B, N, C = q.shape
    dq, dp = _gradients(g, q, p, log_mass, eps)
    for a, b, da, a_is_q in ((q, p, dq, True), (p, q, dp, False)):
        launch(
            _backward_kernel, (B, -(-N // BLOCK_N), -(-C // BLOCK_OUT)), a, b, g, log_mass, da, N, C,
            *a.stride(), *b.stride(), *g.stride(), 1 / eps, NORM_FLOOR,
            a_is_q, BLOCK_N, BLOCK_C, BLOCK_OUT, _precision(q, p),
            num_stages=1, maxnreg=_ALL_REGISTERS,
        )  # fmt: skip
    return dq, dp


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    q, p, ctx.eps = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(q, p, output[1])


def _differentiate(ctx: Any, g: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(g, *ctx.saved_tensors, ctx.eps), None


def _example(random: Any) -> tuple[Any, ...]:
    return random(2, 35, 80), random(2, 35, 80), 0.25


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
