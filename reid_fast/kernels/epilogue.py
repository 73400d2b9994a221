"""What follows a convolution: its bias, a shortcut and ReLU, in one pass. For inference."""

import torch
from torch import Tensor

from reid_fast.kernels.support import Int, Pointer, await_inputs, ceil_div, jit, launch, tl

BLOCK = 1024


def epilogue_reference(x: Tensor, bias: Tensor, shortcut: Tensor | None) -> Tensor:
    """x and the shortcut are (B, C, H, W), and the bias is (C,)."""
    x = x + bias[:, None, None]
    return (x if shortcut is None else x + shortcut).relu()


@jit
def _epilogue_kernel(
    x: Pointer, bias: Pointer, shortcut: Pointer, SIZE: Int, C: Int, HAS_SHORTCUT: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < SIZE
    value = tl.load(x + at, inside).to(tl.float32) + tl.load(bias + at % C, inside).to(tl.float32)
    if HAS_SHORTCUT:
        value += tl.load(shortcut + at, inside).to(tl.float32)
    tl.store(x + at, tl.where(value < 0, 0.0, value), inside)  # a NaN stays one, so that an overflow shows


def epilogue_(x: Tensor, bias: Tensor, shortcut: Tensor | None) -> Tensor:
    """In place, on channels-last maps."""
    other = x if shortcut is None else shortcut
    dense = all(t.is_contiguous(memory_format=torch.channels_last) for t in (x, other)) and bias.is_contiguous()
    torch._check(dense and other.shape == x.shape, lambda: "the epilogue takes channels-last maps of one shape")
    grid = (ceil_div(x.numel(), BLOCK),)
    launch(_epilogue_kernel, grid, x, bias, other, x.numel(), len(bias), shortcut is not None, BLOCK)
    return x
