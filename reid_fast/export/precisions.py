"""One of a bundle's graphs, from the network to its files in the precision asked for."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from reid_fast.data.dataset import Modality
from reid_fast.export import fp16, int8
from reid_fast.export.ranges import measure_ranges
from reid_fast.export.trace import to_model
from reid_fast.progress import say
from reid_fast.runtime.bundle import Graph, Precision
from reid_fast.runtime.parity import Probes

_IMAGES_PER_SENSITIVITY_TRIAL = 6


@dataclass(frozen=True)
class GraphWriter:
    folder: Path
    precision: Precision
    probe_sets: list[Probes]
    calibration: Probes | None  # int8 needs it

    def write(self, graph: gs.Graph, name: str, modalities: tuple[Modality, ...]) -> Graph:
        """`graph` is in fp32, and stays as it is."""
        graph, file, cpu_file = graph.copy(), f"{name}.onnx", f"{name}.onnx"
        fp32_nodes: list[str] = []
        float_layers: list[str] = []
        if self.precision != "fp32":
            probe_sets = [p.only(modalities) for p in (*self.probe_sets, self.calibration) if p is not None]
            ranges = measure_ranges(graph, [probes for probes in probe_sets if len(probes.images)])
            if self.calibration is not None:
                spread = np.linspace(0, len(probe_sets[-1].images) - 1, _IMAGES_PER_SENSITIVITY_TRIAL).astype(int)
                sensitive = int8.find_sensitive(graph, ranges[-1], probe_sets[-1][np.unique(spread)])
                layers = int8.find_layers(graph)
                float_layers = [node.name for key, nodes in layers.items() if key in sensitive for node in nodes]
                say(f"{file}: {len(layers) - len(sensitive)} of {len(layers)} layers go to int8.")
                for_cpu, cpu_file = graph.copy(), f"{name}.cpu.onnx"
                int8.quantise_for_cpu(for_cpu, ranges[-1], sensitive)
                onnx.save(to_model(for_cpu), self.folder / cpu_file)
            fp32_nodes = fp16.find_overflows(graph, ranges)
            if fp32_nodes:
                say(f"{file}: {len(fp32_nodes)} operations stay in fp32, as fp16 would overflow.")
            if self.calibration is not None:
                unsafe = {key for key, nodes in layers.items() if any(node.name in fp32_nodes for node in nodes)}
                int8.quantise_for_tensorrt(graph, ranges[-1], sensitive | unsafe)
            fp16.lower(graph, fp32_nodes)
        onnx.save(to_model(graph), self.folder / file)
        return Graph(modalities, file, cpu_file, tuple(fp32_nodes), tuple(float_layers))
