"""Compile every kernel launch for a real chip through Triton's JIT, with no GPU, and print its resources as JSON.

It runs as a script because a process either interprets its kernels or compiles them:

    compile_kernels.py 87 fp16|all
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from reid_fast.kernels import (
    attention,
    conv,
    crop,
    decouple,
    detector_input,
    epilogue,
    mda,
    nca,
    norm,
    pcl,
    resize,
    stem,
)
from tests import stub_gpu


def launches(dtype, N, D, C):
    """What the ops launch, forward and backward, for a batch of 64."""
    recorded = []
    stub_gpu.on_every_launch(lambda *launch: recorded.append(launch))

    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def maps(channels, height):
        return zeros(2, height, height // 2, channels).permute(0, 3, 1, 2)

    frame, crops = torch.zeros((1080, 1920, 3), dtype=torch.uint8), torch.zeros((1, 256, 128, 3), dtype=torch.uint8)
    for depth in (torch.uint8, torch.uint16):
        crop.crop_into(crops, frame.to(depth), torch.zeros((1, 4), dtype=torch.int32), "visible", "bgr")
    if dtype != torch.bfloat16:
        sizes = 3, 640, 640, 360, 640, *frame.shape[:2], *frame.stride()[:2], 2, -1, 0, 114
        arguments = frame, zeros(3, 256), zeros(3, 640, 640), *sizes, detector_input.BLOCK_P
        recorded.append((detector_input._input_kernel, arguments, {}))
    with torch.no_grad():
        epilogue.epilogue_(maps(D, 8), zeros(D), maps(D, 8))
        norm.add_norm(zeros(2, N, 4 * C), zeros(1, N, 4 * C), zeros(4 * C), zeros(4 * C), 1e-6)
        decouple.decouple_fused(zeros(64, D), zeros(64, D), zeros(64, 2), zeros(64, 1) > 0)
        norm.unit_stripes(zeros(2, 6, C))
        if dtype == torch.float16:
            stem.pool(stem.stem(crops, zeros(3, 1, 1), zeros(64, 7, 7, 3).permute(0, 3, 1, 2), zeros(64), 2))
            for tiling in conv.TILINGS:
                conv.conv(maps(D, 8), zeros(C, 3, 3, D).permute(0, 3, 1, 2), zeros(C), None, "relu", 1, tiling)
            for tiling in attention.TILINGS:
                attention.attention(*[zeros(2, 12, 3 * N, 64)] * 3, tiling)
    mda_weights = zeros(D, 2 * D).float(), zeros(D).float(), zeros(2 * D, 2).float()
    for value in (
        resize.resize_concat_fused(maps(D, 72), maps(C, 36), C),
        resize.resize_add_fused(maps(4 * C, 18), maps(4 * C, 18), maps(2 * C, 18)),
        nca.nca_fused(zeros(64, N, D), zeros(64, N, D), zeros(64, N, D), zeros(64, D), zeros(D).float()),
        mda.mda_fused(zeros(64, D), zeros(64, D), torch.zeros(64, dtype=torch.int32), *mda_weights),
        pcl.pcl_fused(zeros(32, N, C), zeros(32, N, C), 0.75),
        pcl.pcl_fused(zeros(2, C, 5 * N).mT, zeros(2, C, 5 * N).mT, 0.75),
        pcl.pcl_fused(zeros(1, 40 * N, C), zeros(1, 40 * N, C), 0.75),  # too many pixels to keep their cosines
    ):
        value.backward(torch.ones_like(value))
    return recorded


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = {name: int(re.search(rf"{name.upper()}:(\d+)", report)[1]) for name in ("reg", "stack", "local")}
    return usage | {"shared": compiled.metadata.shared}


if __name__ == "__main__":
    stub_gpu.DRIVER.chip = int(sys.argv[1])
    # The published sizes in each type, then 288x144's 45 pixels with widths that align with nothing.
    cases = [(dtype, 32, 256, 512) for dtype in (torch.float16, torch.float32, torch.bfloat16)]
    cases.append((torch.bfloat16, 45, 250, 500))
    for dtype, *sizes in cases if sys.argv[2] == "all" else cases[:1]:
        for kernel, arguments, options in launches(dtype, *sizes):
            compiled = stub_gpu.jit(kernel, arguments, options)
            name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
            print(json.dumps({"kernel": name, "dtype": str(dtype), **resources(compiled)}))
