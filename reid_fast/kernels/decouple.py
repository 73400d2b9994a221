"""What is left of MDA (mda.py) at inference, where its two products are folded into one linear layer.

gamma = softmax(theta)     c''_m = c'_m - gamma_m tanh(s)
"""

from typing import Any

import torch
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

BLOCK_D = 256


def decouple(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    """MDA from s = W z + b (B, D), theta = z Q (B, 2), and which images are infrared (B, 1)."""
    return (decouple_fused if uses_triton(c) else decouple_reference)(c, s, theta, infrared)


def decouple_reference(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    gamma = theta.softmax(dim=1)
    return c - torch.where(infrared, gamma[:, :1], gamma[:, 1:]) * torch.tanh(s)


def decouple_fused(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    """The Triton kernel, for any strides and any mix of float types. It has no gradient."""
    torch._check(
        s.shape == c.shape and theta.shape == (c.shape[0], 2) and infrared.shape == (c.shape[0], 1),
        lambda: "MDA takes c and s of one shape (B, D), theta (B, 2) and infrared (B, 1)",
    )
    return _forward(c, s, theta, infrared)


@jit
def _forward_kernel(
    c: Pointer, s: Pointer, theta: Pointer, infrared: Pointer, out: Pointer, D: Int, c_b: Int, c_d: Int, s_b: Int,
    s_d: Int, theta_b: Int, theta_m: Int, infrared_b: Int, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    image = tl.program_id(0).to(tl.int64)
    theta += image * theta_b
    lean = tl.load(theta).to(tl.float32) - tl.load(theta + theta_m).to(tl.float32)  # towards infrared
    gamma = tl.sigmoid(tl.where(tl.load(infrared + image * infrared_b) != 0, lean, -lean))
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    tau = tanh(tl.load(s + image * s_b + d * s_d, d < D, 0.0).to(tl.float32))
    own = tl.load(c + image * c_b + d * c_d, d < D, 0.0).to(tl.float32)
    tl.store(out + image * D + d, own - gamma * tau, d < D)


def _output(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    return c.new_empty(c.shape)


@torch.library.custom_op("reid_fast::decouple", mutates_args=())
def _forward(c: Tensor, s: Tensor, theta: Tensor, infrared: Tensor) -> Tensor:
    check_on_first_use(decouple_fused, decouple_reference, _example, c.device, c.dtype, with_gradients=False)
    B, D = c.shape
    out = _output(c, s, theta, infrared)
    strides = *c.stride(), *s.stride(), *theta.stride(), infrared.stride(0)
    launch(_forward_kernel, (B, ceil_div(D, BLOCK_D)), c, s, theta, infrared, out, D, *strides, BLOCK_D)
    return out


def _example(random: Any) -> tuple[Any, ...]:
    return random(8, 272), random(8, 272), random(8, 2), random(8, 1) > 0


_forward.register_fake(_output)
