"""Run the TensorRT builder on a bundle through TensorRT-RTX, which needs no GPU, and print the engine's size.

It runs as a script because some of TensorRT's faults abort the process.
"""

import sys
from pathlib import Path

import tensorrt_rtx as trt

from reid_fast.runtime.bundle import Bundle
from reid_fast.runtime.trt_builder import build_plan


def for_ampere(config):
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)


if __name__ == "__main__":
    print(len(build_plan(trt, trt.Logger(trt.Logger.WARNING), Bundle.open(Path(sys.argv[1])), for_ampere)))
