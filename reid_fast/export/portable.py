"""The operations as standard ONNX, in their cheapest exact forms, each between marks for `tensorrt.swap`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.models.operations import PLAIN, Operations

MARK = "Mark"
_SCORES_PER_IMAGE = 1 << 23  # 32 MB in fp32


def resize(a: Tensor, size: torch.Size) -> Tensor:
    """S, an axis at a time. Halving height and width is a 2x2 average; anything else blends two gathers."""
    if a.shape[2:] == (2 * size[1], 2 * size[2]):
        a = F.avg_pool2d(a, 2)
    for axis in sorted((1, 2, 3), key=lambda axis: size[axis - 1] / a.shape[axis]):  # shrink before growing
        have, want = a.shape[axis], size[axis - 1]
        if have != want:
            position = np.maximum((np.arange(want) + 0.5) * have / want - 0.5, 0)
            first = position.astype(np.int64)
            weight = torch.tensor(position - first, dtype=a.dtype).view(-1, *[1] * (3 - axis))
            low, high = (a.index_select(axis, torch.tensor(rows)) for rows in (first, np.minimum(first + 1, have - 1)))
            a = low + weight * (high - low)
    return a


def resize_concat(a: Tensor, b: Tensor, channels: int) -> Tensor:
    return torch.cat([resize(a, torch.Size((channels, *b.shape[2:]))), b], dim=1)


def resize_add(x: Tensor, *terms: Tensor) -> Tensor:
    return sum((resize(term, x.shape[1:]) for term in terms), x)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A few heads at a time: all of Transformer1's scores would take 430 MB an image."""
    heads = max(_SCORES_PER_IMAGE // q.shape[2] ** 2, 1)
    if heads >= q.shape[1]:
        return (q / math.sqrt(q.shape[3]) @ k.transpose(2, 3)).softmax(dim=3) @ v
    parts = zip(*(x.split(heads, dim=1) for x in (q, k, v)), strict=True)
    return torch.cat([attention(*part) for part in parts], dim=1)


def portable_operations() -> Operations:
    numbers = itertools.count()

    def mark(x: Tensor, name: str) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"reid_fast::{MARK}", (x,), {"name": name}, dtype=x.dtype, shape=x.shape, version=1
        )

    def marked(plugin: str, operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Any) -> Tensor:
            span = f"{plugin}.{next(numbers)}"
            inputs = [mark(x, f"{span}/in{k}") if isinstance(x, Tensor) else x for k, x in enumerate(arguments)]
            return mark(operation(*inputs), f"{span}/out")

        return call

    return Operations(
        marked("ReidNca", PLAIN.nca),
        marked("ReidMda", PLAIN.mda),
        marked("ReidResizeConcat", resize_concat),
        marked("ReidResizeAdd", resize_add),
        attention,
    )
