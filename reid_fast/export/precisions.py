"""One of a bundle's graphs, from the network to its files in the precision asked for."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from reid_fast.core.types import Modality
from reid_fast.export import fp16, int8
from reid_fast.export.int8_stem import quantise_stem
from reid_fast.export.ranges import Ranges, measure_ranges
from reid_fast.export.trace import to_model
from reid_fast.formats.bundle import Graph, Precision
from reid_fast.runtime.parity import Probes

logger = logging.getLogger(__name__)

_IMAGES_TO_EQUALISE, _IMAGES_PER_SENSITIVITY_TRIAL = 24, 6


@dataclass(frozen=True)
class GraphWriter:
    folder: Path
    precision: Precision
    range_probes: list[Probes]  # for int8, the last are the training images that calibrate it
    skips_narrow_layers: bool = False  # in int8; see `int8.find_narrow`
    quantises_stem: bool = False  # in int8 on a CPU

    def write(self, graph: gs.Graph, name: str, modalities: tuple[Modality, ...]) -> Graph:
        """`graph` is in fp32, and stays as it is."""
        graph, file = graph.copy(), f"{name}.onnx"
        cpu_file = f"{name}.cpu.onnx" if self.precision == "int8" else file
        fp32_nodes: list[str] = []
        float_layers: list[str] = []
        if self.precision == "int8":
            int8.equalise(graph, self._calibration_images(modalities, _IMAGES_TO_EQUALISE))
        if self.precision != "fp32":
            ranges = measure_ranges(graph, [probes.only(modalities) for probes in self.range_probes])
            if fp32_nodes := fp16.find_overflows(graph, ranges):
                logger.info(f"{file}: {len(fp32_nodes)} operations stay in fp32, as fp16 would overflow.")
            if self.precision == "int8":
                float_layers = self._quantise(graph, ranges, modalities, fp32_nodes, cpu_file)
            fp16.lower_except(graph, fp32_nodes)
        onnx.save(to_model(graph), self.folder / file)
        return Graph(modalities, file, cpu_file, tuple(fp32_nodes), tuple(float_layers))

    def _calibration_images(self, modalities: tuple[Modality, ...], count: int) -> Probes:
        real = self.range_probes[-1].only(modalities)
        return real[np.unique(np.linspace(0, len(real.images) - 1, count).astype(int))]

    def _quantise(
        self, graph: gs.Graph, ranges: Ranges, modalities: tuple[Modality, ...], fp32_nodes: list[str], cpu_file: str
    ) -> list[str]:
        """Write the CPU's graph, and turn `graph` into TensorRT's. Gives the nodes left in floating point there."""
        layers = int8.find_layers(graph)
        images = self._calibration_images(modalities, _IMAGES_PER_SENSITIVITY_TRIAL)
        narrow = int8.find_narrow(graph) if self.skips_narrow_layers else ()
        float_on_gpu, float_on_cpu = int8.find_sensitive(graph, ranges, images, narrow)
        if self.quantises_stem:  # the next layer reads its rounded output, so floats there would only cost time
            float_on_cpu -= {next(iter(layers))}
        float_on_gpu |= {key for key, nodes in layers.items() if any(node.name in fp32_nodes for node in nodes)}
        logger.info(
            f"Of {len(layers)} layers, {len(float_on_gpu)} stay out of int8 for TensorRT, "
            f"and {len(float_on_cpu)} on a CPU."
        )
        for_cpu = graph.copy()
        int8.quantise_for_cpu(for_cpu, ranges, float_on_cpu)
        if self.quantises_stem:
            quantise_stem(for_cpu, ranges)
        onnx.save(to_model(for_cpu), self.folder / cpu_file)
        int8.quantise_for_tensorrt(graph, ranges, float_on_gpu)
        return [node.name for key, nodes in layers.items() if key in float_on_gpu for node in nodes]
