"""What a user would run without reid-fast: the reference network, on the same weights and the same inputs."""

import copy

import torch
import torch.nn.functional as F

from reid_fast.export.trace import trace
from reid_fast.formats.bundle import IMAGES, MODALITY
from reid_fast.runtime.backends.cpu.openvino import import_openvino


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
    """Channels last. `wrap` compiles or records it."""
    module = Stock(copy.deepcopy(network), modality).to(device, dtype, memory_format=torch.channels_last).eval()
    module = wrap(module)

    @torch.no_grad()
    def embed(pixels, codes):
        return module(torch.from_numpy(pixels).to(device), torch.from_numpy(codes).to(device)).cpu().numpy()

    return embed


def cuda_graphed(module):
    recordings = {}

    def replay(*inputs):
        if len(inputs[0]) not in recordings:
            static, graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
            module(*static)
            with torch.cuda.graph(graph):
                recordings[len(inputs[0])] = graph, static, module(*static)
        graph, static, output = recordings[len(inputs[0])]
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return output

    return replay


def stock_onnx(network, modality):
    """torch.onnx.export as it comes."""
    example = torch.zeros((3, *network.config.size, 3), dtype=torch.uint8, device=network.mean.device)
    return trace(Stock(network, modality).eval(), example)


def openvino(model, shape, settings):
    """Compiled for one input shape, which is its fastest."""
    core, shapes = import_openvino().Core(), {IMAGES: shape, MODALITY: shape[:1]}
    graph = core.read_model(model.SerializeToString())
    names = [name for tensor in graph.inputs for name in shapes if name in tensor.names]
    graph.reshape({name: shapes[name] for name in names})
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(list(inputs[: len(names)]))[0]
