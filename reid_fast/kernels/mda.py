"""Modality-level decoupling attention (HFF, section 3.3).

    z = [c'_IR ; c'_RGB]     tau = tanh(W z + b)     gamma = softmax(z Q)     c''_m = c'_m - gamma_m tau

The two products stay with cuBLAS; the kernels fuse everything after them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.core.types import INFRARED
from reid_fast.kernels.support import (
    Int,
    Pointer,
    Tile,
    await_inputs,
    check_on_first_use,
    jit,
    launch,
    tanh,
    tl,
    uses_triton,
)

BLOCK_D = 256


def mda_reference(c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor) -> Tensor:
    """c and partner (B, D), modality codes (B,), W (D, 2D), b (D,) and Q (2D, 2) give c'' (B, D)."""
    z, infrared = _join(c, partner, modality)
    return decouple_reference(c, F.linear(z, W, b), z @ Q, infrared)


def mda(c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor) -> Tensor:
    """`mda_reference`, through the kernels on a GPU."""
    z, infrared = _join(c, partner, modality)
    return decouple(c, F.linear(z, W, b), z @ Q, infrared)


def _join(c: Tensor, partner: Tensor, modality: Tensor) -> tuple[Tensor, Tensor]:
    infrared = (modality == INFRARED)[:, None]
    return torch.where(infrared, torch.cat([c, partner], dim=1), torch.cat([partner, c], dim=1)), infrared


def decouple(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    """MDA from s = W z + b (B, D), theta = z Q (B, 2), and which images are infrared (B, 1)."""
    return (mda_fused if uses_triton(c) else decouple_reference)(c, s, theta, infrared)


def decouple_reference(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    gamma = theta.softmax(dim=1)
    return c - torch.where(infrared, gamma[:, :1], gamma[:, 1:]) * torch.tanh(s)


def mda_fused(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    """The Triton kernels, for any strides and any mix of float types."""
    torch._check(
        s.shape == c.shape and theta.shape == (c.shape[0], 2) and infrared.shape == (c.shape[0], 1),
        lambda: "MDA takes c and s of one shape (B, D), theta (B, 2) and infrared (B, 1)",
    )
    return _forward(c, s, theta, infrared)


@jit
def _gamma(
    theta: Pointer, infrared: Pointer, image: Int, theta_b: Int, theta_m: Int, infrared_b: Int,
) -> tuple[Tile, Tile]:  # fmt: skip
    """The image's own coefficient, and the sign that theta_IR - theta_RGB has in it."""
    sign = tl.where(tl.load(infrared + image * infrared_b) != 0, 1.0, -1.0)
    theta += image * theta_b
    return tl.sigmoid(sign * (tl.load(theta).to(tl.float32) - tl.load(theta + theta_m).to(tl.float32))), sign


@jit
def _forward_kernel(
    c: Pointer, s: Pointer, theta: Pointer, infrared: Pointer, out: Pointer, D: Int, c_b: Int, c_d: Int, s_b: Int,
    s_d: Int, theta_b: Int, theta_m: Int, infrared_b: Int, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    image = tl.program_id(0).to(tl.int64)
    gamma, _ = _gamma(theta, infrared, image, theta_b, theta_m, infrared_b)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    tau = tanh(tl.load(s + image * s_b + d * s_d, d < D, 0.0).to(tl.float32))
    own = tl.load(c + image * c_b + d * c_d, d < D, 0.0).to(tl.float32)
    tl.store(out + image * D + d, own - gamma * tau, d < D)


@jit
def _backward_kernel(
    g: Pointer, s: Pointer, theta: Pointer, infrared: Pointer, ds: Pointer, dtheta: Pointer, D: Int, g_b: Int,
    g_d: Int, s_b: Int, s_d: Int, theta_b: Int, theta_m: Int, infrared_b: Int, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    gamma, sign = _gamma(theta, infrared, image, theta_b, theta_m, infrared_b)
    dgamma = tl.zeros((BLOCK_D,), tl.float32)
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)
        grad = tl.load(g + image * g_b + d * g_d, d < D, 0.0).to(tl.float32)
        tau = tanh(tl.load(s + image * s_b + d * s_d, d < D, 0.0).to(tl.float32))
        tl.store(ds + image * D + d, -gamma * grad * (1 - tau * tau), d < D)
        dgamma -= grad * tau
    dtheta_infrared = sign * tl.sum(dgamma) * gamma * (1 - gamma)
    tl.store(dtheta + 2 * image, dtheta_infrared)
    tl.store(dtheta + 2 * image + 1, -dtheta_infrared)


def _output(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    return c.new_empty(c.shape)


@torch.library.custom_op("reid_fast::mda", mutates_args=())
def _forward(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    check_on_first_use(mda_fused, decouple_reference, _example, c.device, c.dtype)
    B, D = c.shape
    out = _output(c, s, theta, infrared)
    strides = *c.stride(), *s.stride(), *theta.stride(), infrared.stride(0)
    launch(_forward_kernel, (B, -(-D // BLOCK_D)), c, s, theta, infrared, out, D, *strides, BLOCK_D)
    return out


def _gradients(g: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> tuple[Tensor, Tensor]:
    return s.new_empty(s.shape), theta.new_empty(theta.shape)


@torch.library.custom_op("reid_fast::mda_backward", mutates_args=())
def _backward(g: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> tuple[Tensor, Tensor]:
    B, D = s.shape
    ds, dtheta = _gradients(g, s, theta, infrared)
    strides = *g.stride(), *s.stride(), *theta.stride(), infrared.stride(0)
    launch(_backward_kernel, (B,), g, s, theta, infrared, ds, dtheta, D, *strides, BLOCK_D)
    return ds, dtheta


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _differentiate(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    return g, *_backward(g, *ctx.saved_tensors), None


def _example(random: Any) -> tuple[Any, ...]:
    return random(8, 272), random(8, 272), random(8, 2), random(8, 1) > 0


_forward.register_fake(_output)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
