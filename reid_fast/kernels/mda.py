"""Modality-level decoupling attention (HFF, section 3.3), for training. decouple.py has it for inference.

    z = [c'_IR ; c'_RGB]     tau = tanh(W z + b)     gamma = softmax(z Q)     c''_m = c'_m - gamma_m tau

Its matrices are so small that the launches take longer than the arithmetic. So the forward pass is one kernel, products
included, and the backward pass is two. A softmax of two values is the sigmoid of their difference, here called `lean`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.core.types import INFRARED
from reid_fast.kernels.decouple import decouple_reference
from reid_fast.kernels.support import (
    ALL_REGISTERS,
    Int,
    Pointer,
    Tile,
    ceil_div,
    check_on_first_use,
    jit,
    launch,
    tanh,
    tl,
    uses_triton,
)

BLOCK_B, BLOCK_D, BLOCK_K = 16, 32, 64  # a program's images and channels, and the channels that it sums at a time


def mda_reference(c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor) -> Tensor:
    """c and partner (B, D), modality codes (B,), W (D, 2D), b (D,) and Q (2D, 2) give c'' (B, D)."""
    infrared = (modality == INFRARED)[:, None]
    z = torch.where(infrared, torch.cat([c, partner], dim=1), torch.cat([partner, c], dim=1))
    return decouple_reference(c, F.linear(z, W, b), z @ Q, infrared)


def mda(c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor) -> Tensor:
    """`mda_reference`, through the kernels on a GPU."""
    return (mda_fused if uses_triton(c) else mda_reference)(c, partner, modality, W, b, Q)


def mda_fused(c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor) -> Tensor:
    """The Triton kernels, for any mix of float types. A tensor that is not dense is copied first."""
    B, D = c.shape
    shapes = [x.shape for x in (partner, modality, W, b, Q)]
    torch._check(
        shapes == [(B, D), (B,), (D, 2 * D), (D,), (2 * D, 2)],
        lambda: "MDA takes c and partner of one shape (B, D), modality (B,), W (D, 2D), b (D,) and Q (2D, 2)",
    )
    return _forward(c, partner, modality, W, b, Q)[0]


@jit
def _load(matrix: Pointer, row: Tile, column: Tile, rows: Int, columns: Int, stride: Int) -> Tile:
    """In fp32, with zeros past the matrix's edges."""
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(matrix + (row[:, None] * stride + column[None, :]), inside, 0.0).to(tl.float32)


@jit
def _store(matrix: Pointer, row: Tile, column: Tile, rows: Int, columns: Int, stride: Int, values: Tile) -> None:
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(matrix + (row[:, None] * stride + column[None, :]), values, inside)


@jit
def _is_infrared(modality: Pointer, image: Tile, B: Int, CODE: tl.constexpr) -> Tile:
    return (tl.load(modality + image, image < B, 0) == CODE)[:, None]


@jit
def _swap_unless(infrared: Tile, first: Tile, second: Tile) -> tuple[Tile, Tile]:
    """Turns c and its partner into z's infrared and visible halves, and those back again."""
    return tl.where(infrared, first, second), tl.where(infrared, second, first)


@jit
def _lean_weights(Q: Pointer, k: Tile, D: Int) -> Tile:
    """Rows k of one half of Q: the infrared column less the visible one."""
    return (tl.load(Q + 2 * k, k < D, 0.0).to(tl.float32) - tl.load(Q + 2 * k + 1, k < D, 0.0).to(tl.float32))[None, :]


@jit
def _forward_kernel(
    c: Pointer, partner: Pointer, modality: Pointer, W: Pointer, b: Pointer, Q: Pointer, out: Pointer, tau: Pointer,
    gamma: Pointer, B: Int, D: Int, CODE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_B: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores tau and each image's own gamma, for the backward pass."""
    image, d = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    infrared = _is_infrared(modality, image, B, CODE)
    s, lean_terms = tl.zeros((BLOCK_B, BLOCK_D), tl.float32), tl.zeros((BLOCK_B, BLOCK_K), tl.float32)
    for first in range(0, D, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        z_ir, z_rgb = _swap_unless(infrared, _load(c, image, k, B, D, D), _load(partner, image, k, B, D, D))
        s = tl.dot(z_ir, tl.trans(_load(W, d, k, D, D, 2 * D)), s, input_precision=PRECISION)
        s = tl.dot(z_rgb, tl.trans(_load(W + D, d, k, D, D, 2 * D)), s, input_precision=PRECISION)
        lean_terms += z_ir * _lean_weights(Q, k, D) + z_rgb * _lean_weights(Q + 2 * D, k, D)
    lean = tl.sum(lean_terms, 1)[:, None]
    own_gamma = tl.sigmoid(tl.where(infrared, lean, -lean))
    own_tau = tanh(s + tl.load(b + d, d < D, 0.0).to(tl.float32)[None, :])
    _store(out, image, d, B, D, D, _load(c, image, d, B, D, D) - own_gamma * own_tau)
    _store(tau, image, d, B, D, D, own_tau)
    tl.store(gamma + image[:, None], own_gamma, (image[:, None] < B) & (tl.program_id(1) == 0))


@jit
def _input_gradients_kernel(
    g: Pointer, tau: Pointer, gamma: Pointer, modality: Pointer, W: Pointer, Q: Pointer, dc: Pointer,
    dpartner: Pointer, ds: Pointer, dlean: Pointer, B: Int, D: Int, CODE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores the gradients of s = W z + b and of the lean, for the next kernel."""
    image, k = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    infrared, own_gamma = _is_infrared(modality, image, B, CODE), tl.load(gamma + image, image < B, 0.0)[:, None]
    dz_ir, dz_rgb = tl.zeros((BLOCK_B, BLOCK_D), tl.float32), tl.zeros((BLOCK_B, BLOCK_D), tl.float32)
    dgamma_terms = tl.zeros((BLOCK_B, BLOCK_K), tl.float32)
    rows_to_store = tl.where(tl.program_id(1) == 0, B, 0)  # every block of channels finds the same ds and dlean
    for first in range(0, D, BLOCK_K):
        d = first + tl.arange(0, BLOCK_K)
        grad, own_tau = _load(g, image, d, B, D, D), _load(tau, image, d, B, D, D)
        own_ds = -own_gamma * grad * (1 - own_tau * own_tau)
        _store(ds, image, d, rows_to_store, D, D, own_ds)
        dz_ir = tl.dot(own_ds, _load(W, d, k, D, D, 2 * D), dz_ir, input_precision=PRECISION)
        dz_rgb = tl.dot(own_ds, _load(W + D, d, k, D, D, 2 * D), dz_rgb, input_precision=PRECISION)
        dgamma_terms -= grad * own_tau
    own_dlean = tl.where(infrared, 1.0, -1.0) * tl.sum(dgamma_terms, 1)[:, None] * own_gamma * (1 - own_gamma)
    tl.store(dlean + image[:, None], own_dlean, image[:, None] < rows_to_store)
    dz_ir += own_dlean * _lean_weights(Q, k, D)
    dz_rgb += own_dlean * _lean_weights(Q + 2 * D, k, D)
    through_z, own_dpartner = _swap_unless(infrared, dz_ir, dz_rgb)
    _store(dc, image, k, B, D, D, _load(g, image, k, B, D, D) + through_z)
    _store(dpartner, image, k, B, D, D, own_dpartner)


@jit
def _weight_gradients_kernel(
    c: Pointer, partner: Pointer, modality: Pointer, ds: Pointer, dlean: Pointer, dW: Pointer, db: Pointer,
    dQ: Pointer, B: Int, D: Int, CODE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program per tile of W, in the half of z that the third axis names. It sums BLOCK_D images at a time."""
    d, k = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    half = tl.program_id(2)
    own_dW = tl.zeros((BLOCK_D, BLOCK_D), tl.float32)
    db_terms, dQ_terms = tl.zeros((BLOCK_D, BLOCK_D), tl.float32), tl.zeros((BLOCK_D, BLOCK_D), tl.float32)
    for first in range(0, B, BLOCK_D):
        image = first + tl.arange(0, BLOCK_D)
        is_own_half = _is_infrared(modality, image, B, CODE) == (half == 0)
        z = tl.where(is_own_half, _load(c, image, k, B, D, D), _load(partner, image, k, B, D, D))
        own_ds = _load(ds, image, d, B, D, D)
        own_dW = tl.dot(tl.trans(own_ds), z, own_dW, input_precision=PRECISION)
        db_terms += own_ds
        dQ_terms += tl.load(dlean + image, image < B, 0.0)[:, None] * z
    _store(dW + half * D, d, k, D, D, 2 * D, own_dW)
    if tl.program_id(1) == 0 and half == 0:
        tl.store(db + d, tl.sum(db_terms, 0), d < D)
    if tl.program_id(0) == 0:
        dQ_infrared = tl.sum(dQ_terms, 0)
        tl.store(dQ + 2 * (half * D + k), dQ_infrared, k < D)
        tl.store(dQ + 2 * (half * D + k) + 1, -dQ_infrared, k < D)


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [x.contiguous() for x in tensors]


def _constants(c: Tensor) -> tuple[int, str]:
    """The kernels' CODE and PRECISION. A TF32 product is as exact as fp16; for fp32, each is made of three."""
    return INFRARED, "tf32x3" if c.dtype == torch.float32 else "tf32"


def _depth(c: Tensor) -> int:
    """The kernels' BLOCK_K, which is smaller in fp32, whose three products take more registers."""
    return BLOCK_K // 2 if c.dtype == torch.float32 else BLOCK_K


def _outputs(c: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        c.new_empty(c.shape),
        c.new_empty(c.shape, dtype=torch.float32),
        c.new_empty(c.shape[:1], dtype=torch.float32),
    )


@torch.library.custom_op("reid_fast::mda", mutates_args=())
def _forward(
    c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    check_on_first_use(mda_fused, mda_reference, _example, c.device, c.dtype)
    (B, D), outputs = c.shape, _outputs(c)
    grid = ceil_div(B, BLOCK_B), ceil_div(D, BLOCK_D)
    launch(
        _forward_kernel, grid, *_dense(c, partner, modality, W, b, Q), *outputs, B, D,
        *_constants(c), BLOCK_B, BLOCK_D, _depth(c), maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    return outputs


def _gradients(
    g: Tensor, c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor, *_: Tensor
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (c, partner, W, b, Q)]


@torch.library.custom_op("reid_fast::mda_backward", mutates_args=())
def _backward(
    g: Tensor, c: Tensor, partner: Tensor, modality: Tensor, W: Tensor, b: Tensor, Q: Tensor, tau: Tensor, gamma: Tensor
) -> list[Tensor]:
    B, D = c.shape
    dc, dpartner, dW, db, dQ = _gradients(g, c, partner, modality, W, b, Q)
    ds, dlean, channel_blocks = tau.new_empty(tau.shape), gamma.new_empty(gamma.shape), ceil_div(D, BLOCK_D)
    launch(
        _input_gradients_kernel, (ceil_div(B, BLOCK_B), channel_blocks), *_dense(g, tau, gamma, modality, W, Q), dc,
        dpartner, ds, dlean, B, D, *_constants(c), BLOCK_B, BLOCK_D, _depth(c), maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    launch(
        _weight_gradients_kernel, (channel_blocks, channel_blocks, 2), *_dense(c, partner, modality), ds, dlean, dW, db,
        dQ, B, D, *_constants(c), BLOCK_D, maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    return [dc, dpartner, dW, db, dQ]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs, *output[1:])


def _differentiate(ctx: Any, g: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    dc, dpartner, dW, db, dQ = _backward(g, *ctx.saved_tensors)
    return dc, dpartner, None, dW, db, dQ


def _example(random: Any) -> tuple[Any, ...]:
    modality = (random(18) > 0).int()
    return random(18, 80), random(18, 80), modality, random(80, 160) / 12, random(80), random(160, 2) / 12


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
