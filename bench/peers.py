"""What a user would run without reid-fast: the reference network, on the same weights and the same inputs.

Each peer is a function from uint8 images and their modality codes to embeddings, all in host memory.
"""

import copy
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
import torch._inductor.config
import torch.nn.functional as F

from reid_fast.export.trace import trace
from reid_fast.formats.bundle import IMAGES, MODALITY
from reid_fast.models.devices import setting
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cpu.openvino import import_openvino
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


def openvino(model, shape, settings):
    """An ONNX model or one of OpenVINO's own, compiled for one input shape, which is its fastest."""
    core, shapes = import_openvino().Core(), {IMAGES: shape, MODALITY: shape[:1]}
    graph = model.clone() if hasattr(model, "clone") else core.read_model(model.SerializeToString())
    names = [name for tensor in graph.inputs for name in shapes if name in tensor.names]
    graph.reshape({name: shapes[name] for name in names})
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(list(inputs[: len(names)]))[0]


def nncf_int8(model, calibration, **settings):
    """A stock export as NNCF quantises it for OpenVINO. `settings` are those of `nncf.quantize`."""
    os.environ["NNCF_CI"] = "1"  # or it reports its use
    graph = import_openvino().Core().read_model(model.SerializeToString())
    import nncf

    inputs = [[one.images, one.modality][: len(graph.inputs)] for one in calibration.batches(1)]
    return nncf.quantize(graph, nncf.Dataset(inputs), subset_size=len(inputs), **settings)


def onnx_runtime_int8(model, calibration, folder):
    """A stock export as ONNX Runtime's own quantiser gives it, with the steps and types that its manual advises."""
    from onnxruntime import quantization

    names = [tensor.name for tensor in model.graph.input]
    inputs = ({name: one.inputs[name] for name in names} for one in calibration.batches(1))
    stock, prepared, quantised = (folder / f"{name}.onnx" for name in ("stock", "prepared", "quantised"))
    stock.write_bytes(model.SerializeToString())
    quantization.quant_pre_process(stock, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        quantised,
        SimpleNamespace(get_next=partial(next, inputs, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return str(quantised)
