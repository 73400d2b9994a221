"""Fusing a folded network's operations for one batch size, where that is faster on the device at hand.

The network is traced, and each group of operations that a kernel can replace becomes one node. `choose` then gets
every way to compute that node, the library's own first, and its real arguments.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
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

Ways = Mapping[str, Callable[..., Any]]
Choose = Callable[[Ways, tuple[Any, ...]], str]


def _conv_library(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *geometry: Any) -> Tensor:
    y = F.conv2d(x, weight, bias, *geometry)
    return (y if shortcut is None else y.add_(shortcut)).relu_()


def _conv_triton(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *geometry: Any) -> Tensor:
    return epilogue.epilogue_(F.conv2d(x, weight, None, *geometry), bias, shortcut)


def _conv_cudnn(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *geometry: Any) -> Tensor:
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, bias, *geometry)


CONV: Ways = {"library": _conv_library, "triton": _conv_triton, "cudnn": _conv_cudnn}
LINEAR: Ways = {"library": linear.linear_reference, "triton": linear.linear}
ADD_NORM: Ways = {"library": norm.add_norm_reference, "triton": norm.add_norm}
UNIT: Ways = {"library": norm.unit_stripes_reference, "triton": norm.unit_stripes}


class _Group(NamedTuple):
    ways: Ways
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


def _groups(node: fx.Node) -> Iterator[_Group]:
    """The group that ends in this node, if there is one."""
    source: Any = node.args[0] if node.args else None
    activation = _ACTIVATIONS.get(node.target) if not node.kwargs and len(node.args) == 1 else None
    if activation == "relu":
        summed = _is_sum(source) and len(source.users) == 1
        conv, shortcut = source.args if summed else (source, None)
        if _feeds_alone(conv, aten.conv2d.default) and (given := _named(conv))["bias"] is not None:
            geometry = (given[name] for name in ("stride", "padding", "dilation", "groups"))
            arguments = given["input"], given["weight"], given["bias"], shortcut, *geometry
            yield _Group(CONV, arguments, [conv, *[source] * summed, node], [node])
    if node.target == aten.layer_norm.default and _is_sum(source) and _value(node).dim() == 3:
        given = _named(node)
        if given["weight"] is not None and given["bias"] is not None and source.target == aten.add.Tensor:
            yield _Group(
                ADD_NORM, (*source.args, given["weight"], given["bias"], given["eps"]), [source, node], [source, node]
            )
    product = source if activation and _feeds_alone(source, aten.linear.default) else node
    if product.target == aten.linear.default and _value(node).dim() == 3 and _value(node).dtype == torch.float16:
        given = _named(product)
        # Alone, a product gains only where the library would copy its tokens first.
        if given["bias"] is not None and (activation or not _value(given["input"]).is_contiguous()):
            arguments = given["input"], given["weight"], given["bias"], activation or "none"
            yield _Group(LINEAR, arguments, list(dict.fromkeys([product, node])), [node])
    if node.target == torch.ops.reid_fast.unit_stripes.default:
        yield _Group(UNIT, node.args, [node], [node])


class _Chooser(fx.Interpreter):
    """Runs the graph once, settling each fused node when its arguments are at hand."""

    def __init__(self, module: fx.GraphModule, choose: Choose) -> None:
        super().__init__(module)
        self.choose = choose

    def run_node(self, n: fx.Node) -> Any:
        if ways := n.meta.get("ways"):
            n.target = ways[self.choose(ways, self.fetch_args_kwargs_from_env(n)[0])]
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
        for ways, arguments, nodes, results in _groups(node):
            with graph.inserting_before(results[0]):
                # A weight is looked up where it is first used, which may be further down.
                own = [graph.node_copy(x) if isinstance(x, fx.Node) and x.op == "get_attr" else x for x in arguments]
                fused = graph.call_function(ways["library"], tuple(own))
                fused.meta["ways"] = ways
                for index, result in enumerate(results):
                    part = graph.call_function(operator.getitem, (fused, index)) if len(results) > 1 else fused
                    part.meta["val"] = _value(result)
                    result.replace_all_uses_with(part)
            for replaced in reversed(nodes):
                graph.erase_node(replaced)
    _Chooser(module, choose).run(*inputs)
    module.recompile()
    return module
