"""Fusing a folded network's operations for one batch size, where that is faster on the device at hand.

The network is traced, and each group of operations that a kernel can replace becomes one node. `choose` then gets
that node's implementations and its real arguments, and names the one to use.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.operator_schemas import normalize_function

from reid_fast.kernels import epilogue, linear, norm

aten = torch.ops.aten
_ADDS = (aten.add.Tensor, aten.add_.Tensor)
_ACTIVATIONS: dict[Any, str] = {aten.relu.default: "relu", aten.relu_.default: "relu", aten.gelu.default: "gelu"}

LIBRARY = "library"  # the name of PyTorch's own implementation, which every group has
Implementations = Mapping[str, Callable[..., Any]]
Choose = Callable[[Implementations, tuple[Any, ...]], str]


def _conv_library(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *geometry: Any) -> Tensor:
    y = F.conv2d(x, weight, bias, *geometry)
    return (y if shortcut is None else y.add_(shortcut)).relu_()


def _conv_triton(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *geometry: Any) -> Tensor:
    return epilogue.epilogue_(F.conv2d(x, weight, None, *geometry), bias, shortcut)


def _conv_cudnn(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *geometry: Any) -> Tensor:
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, bias, *geometry)


CONV: Implementations = {LIBRARY: _conv_library, "triton": _conv_triton, "cudnn": _conv_cudnn}
LINEAR: Implementations = {LIBRARY: linear.linear_reference, "triton": linear.linear}
ADD_NORM: Implementations = {LIBRARY: norm.add_norm_reference, "triton": norm.add_norm}
UNIT: Implementations = {LIBRARY: norm.unit_stripes_reference, "triton": norm.unit_stripes}


class _Group(NamedTuple):
    implementations: Implementations
    arguments: tuple[Any, ...]
    nodes: list[fx.Node]  # in order; the fused node goes before the first of the `results`
    results: list[fx.Node]


def _named(node: fx.Node) -> dict[str, Any]:
    """A node's arguments by name, with their defaults."""
    found = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert found is not None
    return dict(found.kwargs)


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _feeds_alone(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1


def _is_sum(node: Any) -> bool:
    is_add = isinstance(node, fx.Node) and node.target in _ADDS and not node.kwargs
    return is_add and all(isinstance(x, fx.Node) for x in node.args)


def _activation(node: fx.Node) -> str | None:
    has_options = node.kwargs or len(node.args) != 1  # such as GELU's approximation
    return None if has_options else _ACTIVATIONS.get(node.target)


def _conv_group(node: fx.Node) -> _Group | None:
    """A convolution with a bias, then perhaps a shortcut, then ReLU."""
    if _activation(node) != "relu":
        return None
    source: Any = node.args[0]
    has_shortcut = _is_sum(source) and len(source.users) == 1
    conv, shortcut = source.args if has_shortcut else (source, None)
    if not _feeds_alone(conv, aten.conv2d.default) or _named(conv)["bias"] is None:
        return None
    given = _named(conv)
    geometry = [given[name] for name in ("stride", "padding", "dilation", "groups")]
    arguments = given["input"], given["weight"], given["bias"], shortcut, *geometry
    return _Group(CONV, arguments, [conv, source, node] if has_shortcut else [conv, node], [node])


def _add_norm_group(node: fx.Node) -> _Group | None:
    """A residual sum of tokens, and the LayerNorm that reads it."""
    if node.target != aten.layer_norm.default or _value(node).dim() != 3:
        return None
    total: Any = node.args[0]
    given = _named(node)
    is_new_sum = _is_sum(total) and total.target == aten.add.Tensor  # not one in place
    if not is_new_sum or given["weight"] is None or given["bias"] is None:
        return None
    return _Group(ADD_NORM, (*total.args, given["weight"], given["bias"], given["eps"]), [total, node], [total, node])


def _linear_group(node: fx.Node) -> _Group | None:
    """A linear layer on fp16 tokens, and any activation after it."""
    activation = _activation(node)
    product: Any = node.args[0] if activation and _feeds_alone(node.args[0], aten.linear.default) else node
    if product.target != aten.linear.default or _value(node).dim() != 3 or _value(node).dtype != torch.float16:
        return None
    given = _named(product)
    # Without an activation, the kernel gains only where the library would copy its tokens first.
    can_gain = activation or not _value(given["input"]).is_contiguous()
    if given["bias"] is None or not can_gain:
        return None
    arguments = given["input"], given["weight"], given["bias"], activation or "none"
    return _Group(LINEAR, arguments, [product, node] if activation else [node], [node])


def _unit_group(node: fx.Node) -> _Group | None:
    is_unit = node.target == torch.ops.reid_fast.unit_stripes.default
    return _Group(UNIT, node.args, [node], [node]) if is_unit else None


def _group_ending_in(node: fx.Node) -> _Group | None:
    return _conv_group(node) or _add_norm_group(node) or _linear_group(node) or _unit_group(node)


def _replace(graph: fx.Graph, group: _Group) -> None:
    """With one node, which runs the library's implementation until another is chosen."""
    with graph.inserting_before(group.results[0]):
        # A weight is looked up where it is first used, which may be further down.
        arguments = [graph.node_copy(x) if getattr(x, "op", "") == "get_attr" else x for x in group.arguments]
        fused = graph.call_function(group.implementations[LIBRARY], tuple(arguments))
        fused.meta["implementations"] = group.implementations
        for index, result in enumerate(group.results):
            part = graph.call_function(operator.getitem, (fused, index)) if len(group.results) > 1 else fused
            part.meta["val"] = _value(result)
            result.replace_all_uses_with(part)
    for replaced in reversed(group.nodes):
        graph.erase_node(replaced)


class _Chooser(fx.Interpreter):
    """Runs the graph once, settling each fused node when its arguments are at hand."""

    def __init__(self, module: fx.GraphModule, choose: Choose) -> None:
        super().__init__(module)
        self.choose = choose

    def run_node(self, n: fx.Node) -> Any:
        if implementations := n.meta.get("implementations"):
            n.target = implementations[self.choose(implementations, self.fetch_args_kwargs_from_env(n)[0])]
        return super().run_node(n)


@torch.no_grad()
def fuse(network: nn.Module, inputs: tuple[Tensor, ...], choose: Choose) -> fx.GraphModule:
    """The network for inputs of these shapes. It shares the network's weights."""
    module = make_fx(network, pre_dispatch=True)(*inputs)
    graph = module.graph
    for node in list(graph.nodes):
        if node.target == aten.dropout.default:  # it does nothing in eval mode
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in list(graph.nodes):
        if group := _group_ending_in(node):
            _replace(graph, group)
    _Chooser(module, choose).run(*inputs)
    module.recompile()
    return module
