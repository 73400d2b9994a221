"""Self-attention with a running softmax (Dao et al., 2022), in fp16. For inference.

It is for the shapes that the libraries' tiles fit badly: HFF's 33 tokens, and TFCNet's heads of 16 channels.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import Float, Int, Pointer, Tile, await_inputs, ceil_div, jit, launch, power_of_two, tl


class Tiling(NamedTuple):
    """A program's queries, the keys that it takes at a time, and its warps."""

    queries: int
    keys: int
    warps: int


TILINGS = Tiling(16, 64, 2), Tiling(64, 64, 4), Tiling(128, 64, 4)


def attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is (B, heads, N, D), as is the result."""
    return F.scaled_dot_product_attention(q, k, v)


@jit
def _add_keys(scores: Tile, values: Tile, scale: Float, peak: Tile, mass: Tile, total: Tile) -> tuple[Tile, Tile, Tile]:
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
    return higher, mass * decay + tl.sum(weights, 1), total


@jit
def _attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, out: Pointer, HEADS: Int, q_b: Int, q_h: Int, q_n: Int, scale: Float,
    N: tl.constexpr, D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per head and block of queries. Only the last block of keys needs a mask."""
    BLOCKS: tl.constexpr = (N + BLOCK_Q - 1) // BLOCK_Q
    WHOLE: tl.constexpr = N // BLOCK_K * BLOCK_K
    image, head = (tl.program_id(0) // BLOCKS // HEADS).to(tl.int64), tl.program_id(0) // BLOCKS % HEADS
    i, j = tl.program_id(0) % BLOCKS * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_K)
    start, d = image * q_b + head * q_h, tl.arange(0, BLOCK_D)[None, :]
    k, v = k + start + (j[:, None] * q_n + d), v + start + (j[:, None] * q_n + d)
    await_inputs(OVERLAP)
    queries = tl.load(q + start + (i * q_n + d), (i < N) & (d < D), 0.0)
    peak, mass = tl.full([BLOCK_Q], -float("inf"), tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for first in range(0, WHOLE, BLOCK_K):
        scores = tl.dot(queries, tl.trans(tl.load(k + first * q_n, d < D, 0.0)))
        peak, mass, total = _add_keys(scores, tl.load(v + first * q_n, d < D, 0.0), scale, peak, mass, total)
    if WHOLE < N:
        inside = (j[:, None] < N - WHOLE) & (d < D)
        keys, values = tl.load(k + WHOLE * q_n, inside, 0.0), tl.load(v + WHOLE * q_n, inside, 0.0)
        scores = tl.where(j[None, :] < N - WHOLE, tl.dot(queries, tl.trans(keys)), -float("inf"))
        peak, mass, total = _add_keys(scores, values, scale, peak, mass, total)
    tl.store(out + ((image * N + i) * HEADS + head) * D + d, total / mass[:, None], (i < N) & (d < D))


def attention(q: Tensor, k: Tensor, v: Tensor, tiling: Tiling) -> Tensor:
    """`attention_reference`, on views of one packed projection. In the result, a token's heads lie side by side."""
    are_alike = q.shape == k.shape == v.shape and q.stride() == k.stride() == v.stride()
    torch._check(
        are_alike and q.stride(3) == 1 and q.dtype == torch.float16, lambda: "attention takes fp16 views of one layout"
    )
    B, heads, N, D = q.shape
    out, scale = q.new_empty(B, N, heads, D), math.log2(math.e) / math.sqrt(D)
    launch(
        _attention_kernel, (B * heads * ceil_div(N, tiling.queries),), q, k, v, out, heads, *q.stride()[:3], scale,
        N, D, tiling.queries, tiling.keys, max(power_of_two(D), 16), num_warps=tiling.warps,
    )  # fmt: skip
    return out.transpose(1, 2)
