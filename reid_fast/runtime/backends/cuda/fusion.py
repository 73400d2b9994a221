"""Fusing a folded network's operations for one batch size, where that is faster on the device at hand.

The network is traced, and each group of operations that a kernel can replace becomes one node. `choose` then gets
that node's implementations and its real arguments, and names the one to use.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from reid_fast.runtime.backends.cuda.groups import Group, group_from, value_of
from reid_fast.runtime.backends.cuda.implementations import LIBRARY, Implementations

Choose = Callable[[Implementations, tuple[Any, ...]], str]


def _changes_nothing(node: fx.Node) -> bool:
    """Dropout in eval mode, or a conversion to the type that a tensor has."""
    is_idle_conversion = node.target == torch.ops.aten.to.dtype and value_of(node.args[0]).dtype == node.args[1]
    return is_idle_conversion or node.target == torch.ops.aten.dropout.default


def _replace(graph: fx.Graph, group: Group) -> None:
    """With one node, which runs the library's implementation until another is chosen."""
    with graph.inserting_before(group.results[0]):
        # A weight is looked up where it is first used, which may be further down.
        arguments = [graph.node_copy(x) if getattr(x, "op", "") == "get_attr" else x for x in group.arguments]
        fused = graph.call_function(group.implementations[LIBRARY], tuple(arguments))
        fused.meta["implementations"] = group.implementations
        for index, result in enumerate(group.results):
            part = graph.call_function(operator.getitem, (fused, index)) if len(group.results) > 1 else fused
            part.meta["val"] = value_of(result)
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
            chosen = implementations[self.choose(implementations, self.fetch_args_kwargs_from_env(n)[0])]
            n.target = lambda *arguments: chosen(*arguments)  # fx names a target in its code, and a partial has no name
        return super().run_node(n)


@torch.no_grad()
def fuse(network: nn.Module, inputs: tuple[Tensor, ...], choose: Choose) -> fx.GraphModule:
    """The network for inputs of these shapes. It shares the network's weights."""
    module = make_fx(network, pre_dispatch=True)(*inputs)
    graph = module.graph
    for node in list(graph.nodes):
        if _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in list(graph.nodes):
        if group := group_from(node):
            _replace(graph, group)
    graph.eliminate_dead_code()
    _Chooser(module, choose).run(*inputs)
    module.recompile()
    return module
