"""Run the TensorRT builder on ONNX files through TensorRT-RTX, which needs no GPU, and print each engine's size.

It runs as a script because some of TensorRT's faults abort the process.
"""

import sys
from pathlib import Path

import tensorrt_rtx as trt

from reid_fast.runtime.backends.tensorrt.builder import build_plan


def for_ampere(config):
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)


if __name__ == "__main__":
    logger = trt.Logger(trt.Logger.WARNING)
    for graph in sys.argv[1:]:
        print("built", len(build_plan(trt, logger, Path(graph).read_bytes(), 8, 1 << 30, configure=for_ampere)))
