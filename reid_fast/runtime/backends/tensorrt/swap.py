"""Swapping plugin nodes into a bundle's graph.

The exporter leaves Identity nodes around each operation that has a kernel, named "<stage>/<Plugin>.<n>/in<k>"
and ".../out". They cost nothing, and show here what a plugin replaces.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

DOMAIN = "reid_fast"
_MARK = re.compile(r"(?P<span>(?P<stage>\w+)/(?P<plugin>Reid\w+)\.\d+)/(?P<role>in\d|out)")
_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def _mark(node_name: str, except_stages: Collection[str]) -> re.Match[str] | None:
    mark = _MARK.fullmatch(node_name)
    return mark if mark and mark["stage"] not in except_stages else None


def has_swappable(graph: Path, except_stages: Collection[str]) -> bool:
    return any(_mark(node.name, except_stages) for node in onnx.load(graph).graph.node)


def with_plugins(model: onnx.ModelProto, except_stages: Collection[str]) -> onnx.ModelProto:
    """`except_stages` are left as they are: a plugin has one type, and they mix fp32 operations with fp16 ones."""
    graph = gs.import_onnx(model)
    spans: dict[tuple[str, str], dict[str, gs.Node]] = defaultdict(dict)  # each operation's marks, by their role
    for node in graph.nodes:
        if mark := _mark(node.name, except_stages):
            spans[mark["span"], mark["plugin"]][mark["role"]] = node

    def add(op: str, name: str, inputs: list[gs.Tensor], dtype: np.dtype, **attributes: object) -> gs.Tensor:
        output = gs.Variable(f"{name}/result", dtype)
        domain = DOMAIN if op.startswith("Reid") else None
        graph.nodes.append(gs.Node(op, name, attributes, inputs, [output], domain=domain))
        return output

    for (span, plugin), marks in spans.items():
        end = marks.pop("out")
        inputs, result = [marks[role].outputs[0] for role in sorted(marks)], end.outputs[0]
        attributes: dict[str, object] = {"plugin_version": "1", "plugin_namespace": ""}
        if plugin == "ReidMda":  # plugins take no booleans
            inputs[3] = add("Cast", f"{span}/flags", [inputs[3]], np.dtype(np.int32), to=onnx.TensorProto.INT32)
        if plugin == "ReidResizeConcat":
            attributes["channels"] = result.shape[1] - inputs[1].shape[1]
        on_maps = plugin.startswith("ReidResize")
        if on_maps:
            inputs = [
                add("Transpose", f"{span}/last{k}", [x], x.dtype, perm=_CHANNELS_LAST) for k, x in enumerate(inputs)
            ]
        swapped = add(plugin, span, inputs, result.dtype, **attributes)
        end.inputs = [
            add("Transpose", f"{span}/first", [swapped], result.dtype, perm=_CHANNELS_FIRST) if on_maps else swapped
        ]
    graph.import_domains = [*graph.import_domains, onnx.helper.make_opsetid(DOMAIN, 1)]
    return gs.export_onnx(graph.cleanup().toposort(), ir_version=model.ir_version)
