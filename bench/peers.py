"""What a user would run without reid-fast: the reference network, on the same weights and the same inputs.

Each peer is a function from uint8 images and their modality codes to embeddings, all in host memory.
"""

import copy
from contextlib import contextmanager
from functools import partial

import torch
import torch._inductor.config
import torch.nn.functional as F

from reid_fast.export.trace import trace
from reid_fast.models.devices import setting
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.engine import SessionRunner

TENSORRT_WORKSPACE = 8 * 2**30


class Stock(torch.nn.Module):
    """TFCNet picks its stream by the data, which no compiler can follow, so a peer gets the one stream it needs."""

    def __init__(self, network, modality):
        super().__init__()
        self.network, self.modality = network, modality

    def forward(self, images, codes):
        network = self.network
        images = images.to(network.mean.dtype).permute(0, 3, 1, 2)
        return F.normalize(network.forward_one_modality(images, codes, self.modality).descriptor.float())


def pytorch(network, modality, device="cpu", dtype=torch.float32, wrap=lambda module: module):
    """The network in PyTorch, channels last. `wrap` may compile it, or record it as a CUDA graph."""
    module = Stock(copy.deepcopy(network), modality).to(device, dtype, memory_format=torch.channels_last).eval()
    module = wrap(module)

    @torch.no_grad()
    def embed(pixels, codes):
        return module(torch.from_numpy(pixels).to(device), torch.from_numpy(codes).to(device)).cpu().numpy()

    return embed


def cuda_graphed(module):
    """Records `module` once for each batch size, and from then on replays the recording."""
    recordings = {}

    def replay(*inputs):
        batch = len(inputs[0])
        if batch not in recordings:
            static, graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
            module(*static)
            with torch.cuda.graph(graph):
                recordings[batch] = graph, static, module(*static)
        graph, static, output = recordings[batch]
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return output

    return replay


@contextmanager
def on_gpu(network, modality):
    """PyTorch's three ways by name, in fp16. Meanwhile cuDNN tries its algorithms, and Inductor folds constants."""
    wraps = {
        "PyTorch eager": lambda module: module,
        "Eager in a CUDA graph": cuda_graphed,
        "torch.compile max-autotune": partial(torch.compile, mode="max-autotune", dynamic=False),
    }
    torch.compiler.reset()
    with setting(torch.backends.cudnn, "benchmark", True), setting(torch._inductor.config, "freezing", True):
        yield {name: pytorch(network, modality, "cuda", torch.float16, wrap) for name, wrap in wraps.items()}


def stock_onnx(network, modality):
    """torch.onnx.export as it comes."""
    example = torch.zeros((3, *network.config.size, 3), dtype=torch.uint8, device=network.mean.device)
    return trace(Stock(network, modality).eval(), example)


def onnx_runtime(model):
    return SessionRunner(OnnxRuntimeSession(model)).run


def tensorrt(model, max_batch, folder):
    """Built in `folder` and run as our own engines are, so that only the graph differs."""
    import tensorrt

    from reid_fast.runtime.backends.tensorrt.builder import build_plan
    from reid_fast.runtime.backends.tensorrt.cache import PLAN
    from reid_fast.runtime.backends.tensorrt.session import LOGGER, TensorRTSession

    plan = build_plan(tensorrt, LOGGER, model.SerializeToString(), max_batch, TENSORRT_WORKSPACE)
    (folder / PLAN).write_bytes(plan)
    return SessionRunner(TensorRTSession(folder, max_batch, remedy="")).run
