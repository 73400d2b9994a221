"""The operations that have more than one implementation, as sets that a network can be given."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels import decouple, nca, norm, resize


class Operations(NamedTuple):
    """`PLAIN` holds PyTorch's forms, and `FUSED` the kernels. Export has a set of its own, which suits ONNX."""

    nca: Callable[..., Tensor]
    mda: Callable[..., Tensor]
    resize_concat: Callable[..., Tensor]
    resize_add: Callable[..., Tensor]
    attention: Callable[..., Tensor] = F.scaled_dot_product_attention  # stores no N x N matrix on CPU or GPU
    unit_stripes: Callable[..., Tensor] = norm.unit_stripes_reference

    def attend(self, qkv: Tensor, heads: int) -> Tensor:
        """Multi-head self-attention, from queries, keys and values side by side (B, N, 3C) to (B, N, C)."""
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in qkv.chunk(3, dim=2))
        return self.attention(q, k, v).transpose(1, 2).flatten(2)


PLAIN = Operations(
    nca.nca_split_reference, decouple.decouple_reference, resize.resize_concat_reference, resize.resize_add_reference
)
FUSED = Operations(
    nca.nca_split, decouple.decouple, resize.resize_concat, resize.resize_add, unit_stripes=norm.unit_stripes_op
)
