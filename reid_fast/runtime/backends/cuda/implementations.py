"""The ways to compute each fused group of operations. The tuner chooses among them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from reid_fast.kernels import attention, conv, epilogue, norm, stem

LIBRARY = "library"  # the name of PyTorch's own implementation, which every group has
Implementations = Mapping[str, Callable[..., Any]]

STEM: Implementations = {LIBRARY: stem.stem_reference, "triton": stem.stem}
POOL: Implementations = {LIBRARY: stem.pool_reference, "triton": stem.pool}
ADD_NORM: Implementations = {LIBRARY: norm.add_norm_reference, "triton": norm.add_norm}
UNIT: Implementations = {LIBRARY: norm.unit_stripes_reference, "triton": norm.unit_stripes}


def _conv_then_epilogue(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, _: str, stride: int
) -> Tensor:
    return epilogue.epilogue_(F.conv2d(x, weight, None, stride, weight.shape[2] // 2), bias, shortcut)


def _conv_cudnn(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, _: str, stride: int) -> Tensor:
    geometry = [stride] * 2, [weight.shape[2] // 2] * 2, [1, 1], 1
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, bias, *geometry)


def _linear_relu_cublas(x: Tensor, weight: Tensor, bias: Tensor, *_: object) -> Tensor:
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T).view(*x.shape[:-1], -1)


def _attention_on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return attention.attention_reference(q, k, v)


def _tiled(kernel: Callable[..., Tensor], tilings: Iterable[tuple[int, ...]], result: Tensor) -> Implementations:
    """The kernels that multiply matrices take fp16 alone."""
    if result.dtype != torch.float16:
        return {}
    return {f"triton {tuple(tiling)}": partial(kernel, tiling=tiling) for tiling in tilings}


def of_conv(result: Tensor, activation: conv.Activation) -> Implementations:
    """`result`, here and below, gives the shape and the type of what is computed."""
    columns = result.shape[1]
    with_relu = {"cudnn": _conv_cudnn, "epilogue": _conv_then_epilogue} if activation == "relu" else {}
    tilings = conv.likely_tilings(result.numel() // columns, columns)
    return {LIBRARY: conv.conv_reference, **with_relu, **_tiled(conv.conv, tilings, result)}


def of_linear(result: Tensor, activation: conv.Activation, has_shortcut: bool) -> Implementations:
    columns = result.shape[-1]
    with_relu = {"cublas": _linear_relu_cublas} if activation == "relu" and not has_shortcut else {}
    tilings = conv.likely_tilings(result.numel() // columns, columns)
    return {LIBRARY: conv.linear_reference, **with_relu, **_tiled(conv.linear, tilings, result)}


def of_attention(result: Tensor) -> Implementations:
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    by_name = {name: partial(_attention_on, backend) for name, backend in backends.items()}
    others = by_name if result.dtype == torch.float16 else {}
    return {LIBRARY: attention.attention_reference, **others, **_tiled(attention.attention, attention.TILINGS, result)}
