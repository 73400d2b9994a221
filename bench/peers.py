"""What a user would run without reid-fast: the reference network, on the same weights and the same inputs."""

import copy

import torch
import torch.nn.functional as F

from reid_fast.export.trace import trace
from reid_fast.runtime.cpu import CpuRunner


class Stock(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, modality):
        images = images.to(self.network.mean.dtype).permute(0, 3, 1, 2)
        return F.normalize(self.network(images, modality).descriptor.float())


def pytorch(network, device="cpu", dtype=torch.float32, compile_mode=None):
    """Eager or compiled, channels last."""
    module = Stock(copy.deepcopy(network)).to(device, dtype, memory_format=torch.channels_last).eval()
    if compile_mode:
        module = torch.compile(module, mode=compile_mode, dynamic=False)

    @torch.inference_mode()
    def embed(pixels, codes):
        return module(torch.from_numpy(pixels).to(device), torch.from_numpy(codes).to(device)).cpu().numpy()

    return embed


def stock_onnx(network):
    """torch.onnx.export as it comes, on ONNX Runtime with all its optimisations."""
    model = trace(Stock(network).eval(), torch.zeros((3, *network.config.size, 3), dtype=torch.uint8))
    return CpuRunner(model).run
