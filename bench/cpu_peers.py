"""A run's peers on a CPU: a stock export on ONNX Runtime and OpenVINO, as it is and as their tools quantise it."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np

from bench.peers import stock_onnx
from reid_fast.formats.bundle import IMAGES, MODALITY
from reid_fast.formats.networks import EdgeConfig
from reid_fast.runtime.backends.cpu import processor
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cpu.openvino import import_openvino
from reid_fast.runtime.engine import SessionRunner

STOCK, NNCF, ORT_INT8 = "stock.onnx", "nncf.xml", "quantised.onnx"
PIECE = 8  # a batch of 64 may outgrow the processor's cache, so OpenVINO is also given it in pieces of this size


def write_stock_models(network, modality, calibration, folder):
    """Those that `folder` does not hold yet. `calibration` has the pictures that the quantisers get."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / STOCK).exists():
        (folder / STOCK).write_bytes(stock_onnx(network, modality).SerializeToString())
    if not (folder / NNCF).exists():
        _quantise_with_nncf(folder, calibration, has_attention=not isinstance(network.config, EdgeConfig))
    if not (folder / ORT_INT8).exists():
        _quantise_with_onnx_runtime(folder, calibration)


def _quantise_with_nncf(folder, calibration, has_attention):
    os.environ["NNCF_CI"] = "1"  # or it reports its use
    openvino = import_openvino()
    import nncf

    graph = openvino.Core().read_model(folder / STOCK)
    inputs = [[one.images, one.modality] for one in calibration.batches(1)]
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    quantised = nncf.quantize(graph, nncf.Dataset(inputs), subset_size=len(inputs), model_type=kind)
    openvino.save_model(quantised, folder / NNCF, compress_to_fp16=False)


def _quantise_with_onnx_runtime(folder, calibration):
    """With the steps and types that its manual advises for x86."""
    from onnxruntime import quantization

    inputs, prepared = (one.inputs for one in calibration.batches(1)), folder / "prepared.onnx"
    quantization.quant_pre_process(folder / STOCK, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        folder / ORT_INT8,
        SimpleNamespace(get_next=partial(next, inputs, None)),
        op_types_to_quantize=["Conv", "MatMul", "Gemm", "Relu", "MaxPool", "Add"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    prepared.unlink()


def on_onnx_runtime(file, shape):
    return SessionRunner(OnnxRuntimeSession(str(file))).run


def on_openvino(file, floats, shape):
    """Compiled for one input shape and given its arrays without a copy, which is its fastest."""
    core = import_openvino().Core()
    graph = core.read_model(file)
    graph.reshape({IMAGES: shape, MODALITY: shape[:1]})
    request = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": floats}).create_infer_request()
    return lambda *inputs: request.infer(list(inputs), share_inputs=True)[0]


def in_pieces(open_peer, shape):
    embed = open_peer((PIECE, *shape[1:]))
    return lambda *inputs: np.vstack([*map(embed, *(np.split(x, shape[0] // PIECE) for x in inputs))])


def stock_peers(folder, batch):
    """By name, a function that opens the peer for a batch's shape. Those in int8 say so in their names."""
    floats = ["f32", "bf16"] if processor.has_bf16() else ["f32"]
    peers = {
        "ONNX Runtime": partial(on_onnx_runtime, folder / STOCK),
        "ONNX Runtime int8": partial(on_onnx_runtime, folder / ORT_INT8),
        **{f"OpenVINO {kind}": partial(on_openvino, folder / STOCK, kind) for kind in floats},
        **{f"NNCF int8 and {kind}": partial(on_openvino, folder / NNCF, kind) for kind in floats},
    }
    if batch > PIECE and batch % PIECE == 0:
        quick = [name for name in peers if name.startswith("NNCF") or name == "OpenVINO bf16"]
        peers |= {f"{name}, in eights": partial(in_pieces, peers[name]) for name in quick}
    return peers
