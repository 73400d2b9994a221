"""Changes to a bundle's graph that spare it most of bf16's error on OpenVINO, at almost no cost in time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reid_fast.formats.bundle import HEAD

_SIGNIFICANT_BITS = 8  # of bf16
_SMALL_HEAD = 1 << 17  # weights, as the edge network has. A larger head would be slow without a matrix product


def reduce_bf16_error(graph: Any, ops: Any) -> None:
    """Rewrite an `openvino.Model` in place. `ops` is the module of one of OpenVINO's operation sets."""
    nodes = graph.get_ordered_ops()
    stem = next((node for node in nodes if node.get_type_name() == "Convolution"), None)
    if stem is not None and (weight := _weight_of(stem)) is not None:
        stem.input(1).replace_source_output(ops.constant(rounded_keeping_sums(weight)).output(0))
    for node in nodes:
        if node.get_type_name() == "MatMul" and node.friendly_name.startswith(f"{HEAD}/"):
            _write_out_projection(node, ops)


def rounded_keeping_sums(weight: NDArray[Any]) -> NDArray[Any]:
    """A convolution's weight in values that bf16 holds, where each rounding error is passed on within its filter.

    The first layer reads large and even areas, over which independent errors would add up.
    """
    filters = weight.astype(np.float32).reshape(*weight.shape[:2], -1)
    error = np.zeros(weight.shape[:2], np.float32)
    for place in range(filters.shape[2]):
        wanted = filters[..., place] + error
        fraction, exponent = np.frexp(wanted)
        filters[..., place] = np.ldexp(np.rint(np.ldexp(fraction, _SIGNIFICANT_BITS)), exponent - _SIGNIFICANT_BITS)
        error = wanted - filters[..., place]
    return filters.reshape(weight.shape).astype(weight.dtype)


def _write_out_projection(node: Any, ops: Any) -> None:
    """The projection of S stripes, (S, B, C) by (S, C, D), as a multiplication and a sum. Any other product stays.

    OpenVINO keeps whatever follows a graph's last convolution or matrix product in fp32. Written out, the projection
    and the pooling before it do. In bf16 they cause over half of the error, as no later layer averages theirs away.
    """
    weight = _weight_of(node)
    if weight is None or weight.size > _SMALL_HEAD:
        return
    is_one_product_per_stripe = weight.ndim == 3 and len(node.get_input_partial_shape(0)) == 3
    if not is_one_product_per_stripe:
        return
    rows, columns = ops.unsqueeze(node.input_value(0), 2), np.ascontiguousarray(weight.transpose(0, 2, 1)[:, None])
    node.output(0).replace(ops.reduce_sum(ops.multiply(rows, columns), 3).output(0))


def _weight_of(node: Any) -> NDArray[Any] | None:
    source = node.input_value(1).get_node()
    return np.asarray(source.get_data()) if source.get_type_name() == "Constant" else None
