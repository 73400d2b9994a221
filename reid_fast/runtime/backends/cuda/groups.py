"""Finding the groups of operations in a traced network that one kernel can replace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.operator_schemas import normalize_function

from reid_fast.kernels.conv import Activation
from reid_fast.runtime.backends.cuda import implementations
from reid_fast.runtime.backends.cuda.implementations import Implementations

aten = torch.ops.aten
_ADDS = (aten.add.Tensor, aten.add_.Tensor)
_ACTIVATIONS: dict[Any, Activation] = {aten.relu.default: "relu", aten.relu_.default: "relu", aten.gelu.default: "gelu"}


class Group(NamedTuple):
    implementations: Implementations
    arguments: tuple[Any, ...]
    nodes: list[fx.Node]  # in order; the fused node goes before the first of the `results`
    results: list[fx.Node]


def group_from(node: fx.Node) -> Group | None:
    """The group that is built around this node, if there is one."""
    finders: dict[object, Callable[[fx.Node], Group | None]] = {
        aten.conv2d.default: _conv_group,
        aten.linear.default: _linear_group,
        aten.max_pool2d.default: _pool_group,
        aten.scaled_dot_product_attention.default: _attention_group,
        aten.layer_norm.default: _add_norm_group,
        torch.ops.reid_fast.unit_stripes.default: lambda node: Group(implementations.UNIT, node.args, [node], [node]),
    }
    return finders[node.target](node) if node.target in finders else None


def value_of(node: Any) -> Any:
    """A tensor with the shape and the type of the node's result."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _named(node: fx.Node) -> dict[str, Any]:
    """A node's arguments by name, with their defaults."""
    found = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert found is not None
    return dict(found.kwargs)


def _feeds_alone(node: Any, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target == target and len(node.users) == 1


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_sum(node: Any) -> bool:
    is_add = isinstance(node, fx.Node) and node.target in _ADDS and not node.kwargs
    return is_add and all(isinstance(x, fx.Node) for x in node.args)


def _epilogue(product: fx.Node) -> tuple[list[fx.Node], Any, Activation]:
    """The nodes from a product to the end of its group, which may add a shortcut and may end in an activation."""
    nodes, shortcut, total = [product], None, _only_user(product)
    if total and _is_sum(total):
        other = total.args[1] if total.args[0] is product else total.args[0]
        overwrites_other = total.target == aten.add_.Tensor and total.args[0] is other
        suits_norm = value_of(total).dim() == 3 and any(user.target == aten.layer_norm.default for user in total.users)
        has_same_layout = all(
            (x.shape, x.stride()) == (value_of(total).shape, value_of(total).stride())
            for x in map(value_of, total.args)
        )
        if has_same_layout and not overwrites_other and not suits_norm:
            nodes, shortcut = [product, total], other
    last = _only_user(nodes[-1])
    # An activation with options, such as GELU's approximation, is another function.
    if last and last.target in _ACTIVATIONS and not last.kwargs and len(last.args) == 1:
        return [*nodes, last], shortcut, _ACTIVATIONS[last.target]
    return nodes, shortcut, "none"


def _conv_group(node: fx.Node) -> Group | None:
    """A dense, square convolution with a bias, padded by half its side."""
    given, (height, width) = _named(node), value_of(node.args[1]).shape[2:]
    is_plain = given["groups"] == 1 and set(given["dilation"]) == {1} and len(set(given["stride"])) == 1
    is_centred = height == width and height % 2 and set(given["padding"]) == {height // 2}
    if given["bias"] is None or not (is_plain and is_centred):
        return None
    nodes, shortcut, activation = _epilogue(node)
    weights, stride = (given["weight"], given["bias"]), given["stride"][0]
    if (start := _centring(given["input"])) and shortcut is None and activation == "relu":
        images, mean = start[0].args[0], start[-1].args[1]
        return Group(implementations.STEM, (images, mean, *weights, stride), start + nodes, nodes[-1:])
    arguments = given["input"], *weights, shortcut, activation, stride
    return Group(implementations.of_conv(value_of(node), activation), arguments, nodes, nodes[-1:])


def _centring(node: Any) -> list[fx.Node] | None:
    """The nodes that turn the network's images into fp16 maps less their mean, if they end in this one."""
    nodes: list[fx.Node] = []
    for target in (aten.sub.Tensor, aten.permute.default, aten.to.dtype):
        if not _feeds_alone(node, target):
            return None
        nodes.insert(0, node)
        node = node.args[0]
    return nodes if node.op == "placeholder" and value_of(nodes[0]).dtype == torch.float16 else None


def _linear_group(node: fx.Node) -> Group | None:
    """A linear layer with a bias, on fp16 tokens."""
    given, result = _named(node), value_of(node)
    if given["bias"] is None or result.dim() not in (2, 3) or result.dtype != torch.float16:
        return None
    nodes, shortcut, activation = _epilogue(node)
    arguments = given["input"], given["weight"], given["bias"], shortcut, activation
    return Group(implementations.of_linear(result, activation, shortcut is not None), arguments, nodes, nodes[-1:])


def _pool_group(node: fx.Node) -> Group | None:
    is_resnet_s = node.args[1:] == ([3, 3], [2, 2], [1, 1]) and not node.kwargs
    return Group(implementations.POOL, node.args[:1], [node], [node]) if is_resnet_s else None


def _attention_group(node: fx.Node) -> Group | None:
    is_unmasked = len(node.args) == 3 and not node.kwargs
    return Group(implementations.of_attention(value_of(node)), node.args, [node], [node]) if is_unmasked else None


def _add_norm_group(node: fx.Node) -> Group | None:
    """A residual sum of tokens, and the LayerNorm that reads it. One term may be a class token joined to the rest."""
    total: Any = node.args[0]
    given = _named(node)
    is_new_sum = _is_sum(total) and total.target == aten.add.Tensor  # not one in place
    if not is_new_sum or value_of(node).dim() != 3 or given["weight"] is None or given["bias"] is None:
        return None
    (a, b), norm = total.args, (given["weight"], given["bias"], given["eps"])
    is_joined = _feeds_alone(b, aten.cat.default) and b.args[1:] == (1,) and len(b.args[0]) == 2
    if is_joined and value_of(b.args[0][0]).shape[1] == 1 and value_of(a).shape == value_of(b).shape:
        first, rest = b.args[0]
        return Group(implementations.ADD_NORM, (a, rest, *norm, first), [b, total, node], [total, node])
    return Group(implementations.ADD_NORM, (a, b, *norm), [total, node], [total, node])
