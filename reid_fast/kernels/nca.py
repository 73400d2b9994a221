"""Node-level coupling attention (HFF, section 3.2).

    theta_i = mean_j q . tanh(W [t_i ; t_j] + b)     alpha = softmax(theta)     c' = c + sum_i alpha_i t_i

W [t_i ; t_j] + b = u_i + v_j, with u = W1 t + b and v = W2 t. The kernels start from u and v and recompute
each tanh where it is needed, so neither direction stores an N x N x D tensor.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import (
    Int,
    Pointer,
    await_inputs,
    ceil_div,
    check_on_first_use,
    jit,
    launch,
    tanh,
    tl,
    uses_triton,
)

BLOCK_N, BLOCK_D = 16, 128


def nca_reference(t: Tensor, c: Tensor, W: Tensor, b: Tensor, q: Tensor) -> Tensor:
    """The equations as written. t (B, N, D), c (B, D), W (D, 2D), b and q (D,) give c' (B, D)."""
    n = t.shape[1]
    pairs = torch.cat([t[:, :, None].expand(-1, -1, n, -1), t[:, None].expand(-1, n, -1, -1)], dim=-1)
    theta = (torch.tanh(F.linear(pairs, W, b)) @ q).mean(dim=2)
    alpha = theta.softmax(dim=1)
    return c + (alpha[..., None] * t).sum(dim=1)


def nca(t: Tensor, c: Tensor, W: Tensor, b: Tensor, q: Tensor) -> Tensor:
    """`nca_reference` with W split, through the kernels on a GPU."""
    W1, W2 = W.chunk(2, dim=1)
    return nca_split(F.linear(t, W1, b), F.linear(t, W2), t, c, q)


def nca_split(u: Tensor, v: Tensor, t: Tensor, c: Tensor, q: Tensor) -> Tensor:
    """NCA from u, v and t, each (B, N, D)."""
    return nca_fused(u, v, t, c, q) if uses_triton(t) else nca_split_reference(u, v, t, c, q)


def nca_split_reference(u: Tensor, v: Tensor, t: Tensor, c: Tensor, q: Tensor) -> Tensor:
    theta = (torch.tanh(u[:, :, None] + v[:, None]) @ q[:, None]).mean(dim=2)  # (B, N, 1)
    return c + (theta.transpose(1, 2).softmax(dim=2) @ t)[:, 0]


def nca_fused(u: Tensor, v: Tensor, t: Tensor, c: Tensor, q: Tensor) -> Tensor:
    """The Triton kernels, for any strides and any mix of float types. Sums are in fp32."""
    torch._check(
        u.shape == v.shape == t.shape and c.shape == t.shape[::2] and q.shape == t.shape[2:],
        lambda: "NCA takes u, v and t of one shape (B, N, D), c (B, D) and q (D,)",
    )
    return _forward(u, v, t, c, q)[0]


@jit
def _theta_kernel(
    u: Pointer, v: Pointer, q: Pointer, theta: Pointer, N: Int, D: Int, u_b: Int, u_n: Int, u_d: Int, v_b: Int,
    v_n: Int, v_d: Int, q_d: Int, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per token i."""
    await_inputs(OVERLAP)
    node = tl.program_id(0).to(tl.int64)
    image, i = node // N, node % N
    total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for first_d in range(0, D, BLOCK_D):
        d = first_d + tl.arange(0, BLOCK_D)
        u_i = tl.load(u + image * u_b + i * u_n + d * u_d, d < D, 0.0).to(tl.float32)
        weight = tl.load(q + d * q_d, d < D, 0.0).to(tl.float32)
        for first_j in range(0, N, BLOCK_N):
            j = first_j + tl.arange(0, BLOCK_N)[:, None]
            v_j = tl.load(v + image * v_b + j * v_n + d * v_d, (j < N) & (d < D), 0.0).to(tl.float32)
            total += tl.where(j < N, tanh(u_i + v_j) * weight, 0.0)
    tl.store(theta + node, tl.sum(total) / N)


@jit
def _gather_kernel(
    theta: Pointer, t: Pointer, c: Pointer, out: Pointer, alpha: Pointer, N: Int, D: Int, t_b: Int, t_n: Int,
    t_d: Int, c_b: Int, c_d: Int, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per image and block of channels: the softmax, and the sum into the class token."""
    await_inputs(OVERLAP)
    image = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    peak, mass = -float("inf"), 0.0
    for first in range(0, N, BLOCK_N):
        i = first + tl.arange(0, BLOCK_N)
        theta_i = tl.load(theta + image * N + i, i < N, -float("inf"))
        higher = tl.maximum(peak, tl.max(theta_i))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(theta_i - higher))
        peak = higher
    total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for first in range(0, N, BLOCK_N):
        i = first + tl.arange(0, BLOCK_N)
        alpha_i = tl.exp(tl.load(theta + image * N + i, i < N, -float("inf")) - peak) / mass
        tl.store(alpha + image * N + i, alpha_i, (i < N) & (tl.program_id(1) == 0))
        t_i = tl.load(t + image * t_b + i[:, None] * t_n + d * t_d, (i[:, None] < N) & (d < D), 0.0)
        total += alpha_i[:, None] * t_i.to(tl.float32)
    own = tl.load(c + image * c_b + d * c_d, d < D, 0.0).to(tl.float32)
    tl.store(out + image * D + d, own + tl.sum(total, 0), d < D)


@jit
def _gather_backward_kernel(
    g: Pointer, t: Pointer, alpha: Pointer, dt: Pointer, dalpha: Pointer, N: Int, D: Int, g_b: Int, g_d: Int,
    t_b: Int, t_n: Int, t_d: Int, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program per token i: dt_i = alpha_i g, and dalpha_i = g . t_i."""
    node = tl.program_id(0).to(tl.int64)
    image, i = node // N, node % N
    alpha_i = tl.load(alpha + node)
    total = tl.zeros((BLOCK_D,), tl.float32)
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)
        grad = tl.load(g + image * g_b + d * g_d, d < D, 0.0).to(tl.float32)
        total += grad * tl.load(t + image * t_b + i * t_n + d * t_d, d < D, 0.0).to(tl.float32)
        tl.store(dt + node * D + d, alpha_i * grad, d < D)
    tl.store(dalpha + node, tl.sum(total))


@jit
def _theta_backward_kernel(
    u: Pointer, v: Pointer, q: Pointer, alpha: Pointer, dalpha: Pointer, du: Pointer, dv: Pointer, dq: Pointer,
    N: Int, D: Int, u_b: Int, u_n: Int, u_d: Int, v_b: Int, v_n: Int, v_d: Int, q_d: Int, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program per token n and block of channels.

    It walks row n of the pairs for du_n and column n for dv_n. That doubles the tanh count, but needs no
    atomics, so gradients are the same on every run.
    """
    node = tl.program_id(0).to(tl.int64)
    image, n = node // N, node % N
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    u, v = u + image * u_b + d * u_d, v + image * v_b + d * v_d
    alpha, dalpha = alpha + image * N, dalpha + image * N

    expected = 0.0  # the softmax's backward is dtheta = alpha (dalpha - expected)
    for first in range(0, N, BLOCK_N):
        i = first + tl.arange(0, BLOCK_N)
        expected += tl.sum(tl.load(alpha + i, i < N, 0.0) * tl.load(dalpha + i, i < N, 0.0))

    u_own = tl.load(u + n * u_n, d < D, 0.0).to(tl.float32)
    v_own = tl.load(v + n * v_n, d < D, 0.0).to(tl.float32)
    row_value = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    row_slope = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    column_slope = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for first in range(0, N, BLOCK_N):
        m = first + tl.arange(0, BLOCK_N)[:, None]
        inside = (m < N) & (d < D)
        row = tanh(u_own + tl.load(v + m * v_n, inside, 0.0).to(tl.float32))
        row_value += tl.where(inside, row, 0.0)
        row_slope += tl.where(inside, 1 - row * row, 0.0)
        column = tanh(tl.load(u + m * u_n, inside, 0.0).to(tl.float32) + v_own)
        dtheta_m = tl.load(alpha + m, m < N, 0.0) * (tl.load(dalpha + m, m < N, 0.0) - expected)
        column_slope += dtheta_m * (1 - column * column)

    dtheta = tl.load(alpha + n) * (tl.load(dalpha + n) - expected)
    weight = tl.load(q + d * q_d, d < D, 0.0).to(tl.float32) / N
    tl.store(du + node * D + d, dtheta * weight * tl.sum(row_slope, 0), d < D)
    tl.store(dv + node * D + d, weight * tl.sum(column_slope, 0), d < D)
    tl.store(dq + node * D + d, dtheta / N * tl.sum(row_value, 0), d < D)


def _outputs(u: Tensor, v: Tensor, t: Tensor, c: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    return c.new_empty(c.shape), t.new_empty(t.shape[:2], dtype=torch.float32)


@torch.library.custom_op("reid_fast::nca", mutates_args=())
def _forward(u: Tensor, v: Tensor, t: Tensor, c: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    check_on_first_use(nca_fused, nca_split_reference, _example, t.device, t.dtype)
    B, N, D = t.shape
    out, alpha = _outputs(u, v, t, c, q)
    theta = torch.empty_like(alpha)
    strides = *u.stride(), *v.stride(), *q.stride()
    launch(_theta_kernel, (B * N,), u, v, q, theta, N, D, *strides, BLOCK_N, BLOCK_D)
    grid, strides = (B, ceil_div(D, BLOCK_D)), (*t.stride(), *c.stride())
    launch(_gather_kernel, grid, theta, t, c, out, alpha, N, D, *strides, BLOCK_N, BLOCK_D)
    return out, alpha


def _gradients(g: Tensor, u: Tensor, v: Tensor, t: Tensor, q: Tensor, alpha: Tensor) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in (u, v, t)), alpha.new_empty(t.shape)]


@torch.library.custom_op("reid_fast::nca_backward", mutates_args=())
def _backward(g: Tensor, u: Tensor, v: Tensor, t: Tensor, q: Tensor, alpha: Tensor) -> list[Tensor]:
    B, N, D = t.shape
    du, dv, dt, dq = _gradients(g, u, v, t, q, alpha)
    dalpha = torch.empty_like(alpha)
    launch(_gather_backward_kernel, (B * N,), g, t, alpha, dt, dalpha, N, D, *g.stride(), *t.stride(), BLOCK_D)
    grid, strides = (B * N, ceil_div(D, BLOCK_D)), (*u.stride(), *v.stride(), *q.stride())
    launch(_theta_backward_kernel, grid, u, v, q, alpha, dalpha, du, dv, dq, N, D, *strides, BLOCK_N, BLOCK_D)
    return [du, dv, dt, dq]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    u, v, t, _, q = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(u, v, t, q, output[1])


def _differentiate(ctx: Any, g: Tensor, _: None) -> tuple[Tensor, ...]:
    du, dv, dt, dq = _backward(g, *ctx.saved_tensors)
    return du, dv, dt, g, dq.sum(dim=(0, 1))


def _example(random: Any) -> tuple[Any, ...]:
    return random(2, 19, 144), random(2, 19, 144), random(2, 19, 144), random(2, 144), random(144) / 8


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
