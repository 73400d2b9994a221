"""Adding nodes to an ONNX graph, and rewiring it."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs


class Rewriter:
    """Adds nodes to `graph`. An input that is no tensor becomes a constant."""

    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph

    def add(self, op: str, name: str, inputs: list[Any], dtype: Any = np.float32, **attributes: Any) -> gs.Tensor:
        tensors = [
            x if isinstance(x, gs.Tensor) else gs.Constant(f"{name}/{k}", np.asarray(x)) for k, x in enumerate(inputs)
        ]
        output = gs.Variable(name, np.dtype(dtype))
        self.graph.nodes.append(gs.Node(op, name, attributes, tensors, [output]))
        return output


def replace_input(tensor: gs.Tensor, new: gs.Tensor, readers: list[gs.Node] | None = None) -> None:
    """Make these nodes read `new` in place of `tensor`. By default, all that read it."""
    for reader in list(tensor.outputs) if readers is None else readers:
        reader.inputs = [new if x is tensor else x for x in reader.inputs]
