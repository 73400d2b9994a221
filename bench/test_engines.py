"""Engines against their peers: accuracy on the whole test set, then speed. No time is kept without parity."""

import copy
import importlib.util
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch._inductor.config

import reid_fast
from bench import peers
from bench.report import FRONTIER
from reid_fast.core.cuda import has_gpu
from reid_fast.export.fp16 import emulated
from reid_fast.formats.bundle import Bundle
from reid_fast.formats.networks import EdgeConfig, HFFConfig
from reid_fast.models.devices import setting
from reid_fast.models.hff import HFF
from reid_fast.runtime import backends
from reid_fast.runtime.backends.cpu.backend import RUNTIMES, chosen_runtime
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.engine import SessionRunner
from reid_fast.runtime.load import build_engine
from reid_fast.runtime.parity import compare, stored_probes

MAP_POINTS = {"fp32": 0.1, "fp16": 0.1, "int8": 0.5}


def check_accuracy(subject, record, name, vectors, precision):
    parity = compare(vectors, subject.truth, precision, name, "test")
    got, want = (100 * subject.scores(x).mean_ap for x in (vectors, subject.truth.embeddings))
    cosines = {"Lowest cosine": f"{min(parity.min_cosine.values()):.6f}", "Mean cosine": f"{parity.mean_cosine:.6f}"}
    record(
        "Parity", {"Model": subject.name, "Engine": name, **cosines, "mAP": f"{got:.2f}", "Reference": f"{want:.2f}"}
    )
    assert parity.passed, parity
    assert abs(got - want) <= MAP_POINTS[precision]


def runtime_of(folder):
    bundle = Bundle.open(folder)
    return chosen_runtime(bundle, bundle.graphs[0])


@pytest.mark.parametrize("precision", MAP_POINTS)
def test_accuracy_on_a_cpu(subject, record, precision):
    name = f"{precision} on {runtime_of(subject.bundle(precision))}"
    check_accuracy(subject, record, name, subject.vectors(precision), precision)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_accuracy_of_the_graph_for_tensorrt(subject, record, precision):
    engine = emulated(Bundle.open(subject.bundle(precision)))
    vectors = engine.embed_pixels(subject.truth.images, subject.truth.modality)
    check_accuracy(subject, record, engine.backend, vectors, precision)


def time_batches(subject, timer, batches, contenders_for):
    """Each path's times by batch, from preprocessed uint8 images in host memory to embeddings in host memory."""
    truth, table = subject.truth.only(subject.reference.modalities[:1]), {}
    for batch in batches:
        probes, calls = truth[np.linspace(0, len(truth.images) - 1, batch).astype(int)], {}
        for name, embed in contenders_for(probes.images.shape).items():
            try:
                cosine = (embed(probes.images, probes.modality) * probes.embeddings).sum(axis=1).min()
            except (torch.OutOfMemoryError, reid_fast.ReidError) as error:
                if "memory" not in str(error):
                    raise
                table.setdefault(name, {})[batch] = "out of memory"
                continue
            assert cosine >= (0.97 if "int8" in name else 0.99 if "default" in name else 0.999), name
            calls[name] = partial(embed, probes.images, probes.modality)
        for name, time in timer.race(calls, f"batch {batch}").items():
            table.setdefault(name, {})[batch] = time
    return table


def record_speed(record, title, subject, table, ratios):
    """`ratios` gives, for some of our paths, the peers whose fastest it is measured against."""
    for name, times in table.items():
        row = {"Model": subject.name, "Path": name, **{f"Batch {batch}": time for batch, time in times.items()}}
        if name in ratios:
            fastest = {b: min(t["ms"] for p in ratios[name] if isinstance(t := table[p][b], dict)) for b in times}
            row["Speed-up"] = ", ".join(f"{fastest[batch] / time['ms']:.2f}" for batch, time in times.items())
        record(title, row)


@pytest.fixture
def batches(request, full):
    default = "1,8,64" if full or has_gpu() else "1,8"
    return [int(batch) for batch in (request.config.getoption("reid_batches") or default).split(",")]


def test_speed_on_a_cpu(subject, timer, record, batches):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs the openvino extra")
    for precision in MAP_POINTS:  # before the peers take their memory
        subject.bundle(precision)
    network, modality = copy.deepcopy(subject.reference.network).cpu(), subject.reference.modalities[0]
    stock, fp32 = peers.stock_onnx(network, modality), Bundle.open(subject.bundle("fp32"), modality)
    fixed = {
        "PyTorch eager": peers.pytorch(network, modality),
        "torch.compile": peers.pytorch(network, modality, wrap=partial(torch.compile, dynamic=False)),
        "Stock, ONNX Runtime": SessionRunner(OnnxRuntimeSession(stock)).run,
    }
    ours = {f"**fp32, {name}**": RUNTIMES[name](fp32, fp32.graphs[0]).run for name in ("ONNX Runtime", "OpenVINO")}
    ours |= {f"**{precision} engine**": subject.engine(precision).embed_pixels for precision in ("fp16", "int8")}

    def contenders(shape):
        forms = {"Stock, OpenVINO in fp32": {"INFERENCE_PRECISION_HINT": "f32"}, "Stock, OpenVINO by default": {}}
        return fixed | {name: peers.openvino(stock, shape, settings) for name, settings in forms.items()} | ours

    torch.compiler.reset()
    with setting(torch._inductor.config, "freezing", True):
        table = time_batches(subject, timer, batches, contenders)
    every_peer = [name for name in table if name not in ours]
    against = [["Stock, ONNX Runtime"], ["Stock, OpenVINO in fp32"], every_peer, every_peer]
    record_speed(record, "CPU speed", subject, table, dict(zip(ours, against, strict=True)))
    if isinstance(network, HFF) and 8 in batches:
        ms = {name: times[8]["ms"] for name, times in table.items()}
        assert ms["PyTorch eager"] / ms["**fp32, ONNX Runtime**"] >= 2.5
        assert ms["Stock, ONNX Runtime"] / ms["**fp32, ONNX Runtime**"] >= 1.25


def test_accuracy_against_latency(subjects, timer, record):
    """All in one race, beside the yardstick: a stock export of the published HFF, whose weights do not matter."""
    yardstick = SessionRunner(OnnxRuntimeSession(peers.stock_onnx(HFF(HFFConfig()).eval(), "visible")))
    calls = {"stock": partial(yardstick.run, np.zeros((1, *HFFConfig().size, 3), np.uint8), np.zeros(1, np.int32))}
    for subject in subjects:
        one = subject.truth[:1]
        for precision in MAP_POINTS:
            embed = subject.engine(precision).embed_pixels
            calls[f"{subject.name} {precision}"] = partial(embed, one.images, one.modality)
    times = timer.race(calls)
    stock = times["stock"]["ms"]
    for subject, precision in product(subjects, MAP_POINTS):
        time = times[f"{subject.name} {precision}"]
        scores, config = subject.scores(subject.vectors(precision)), subject.run.recipe.model
        row = {"Model": subject.name, "Network": config.__struct_config__.tag, "Data": subject.data.name}
        row |= {"Precision": precision, "Rank-1": round(100 * scores.rank1, 1), "mAP": round(100 * scores.mean_ap, 1)}
        record(FRONTIER, row | {"ms": time, "Of stock HFF": f"{time['ms'] / stock:.3f}"})
        if config == EdgeConfig() and precision == "int8":
            assert time["ms"] / stock <= 0.044


def stock_tensorrt(bundle, network, modality):
    """The stock export in fp16, through the same runner as our engine, so that only the graph differs."""
    import tensorrt

    from reid_fast.runtime.backends.tensorrt.builder import build_plan
    from reid_fast.runtime.backends.tensorrt.runner import LOGGER, TensorRTRunner

    graph = peers.stock_onnx(copy.deepcopy(network).half(), modality).SerializeToString()
    return TensorRTRunner(bundle, build_plan(tensorrt, LOGGER, graph, bundle.manifest.max_batch)).run


@pytest.mark.gpu
def test_gpu(subject, timer, record, batches):
    network, modality = subject.reference.network, subject.reference.modalities[0]
    wraps = {
        "PyTorch eager": lambda module: module,
        "Eager in a CUDA graph": peers.cuda_graphed,
        "torch.compile max-autotune": partial(torch.compile, mode="max-autotune", dynamic=False),
    }
    others = {name: peers.pytorch(network, modality, "cuda", torch.float16, wrap) for name, wrap in wraps.items()}
    bundle, ours = Bundle.open(subject.bundle("fp16")), {}
    for backend in ("cuda", "tensorrt"):
        if backends.BACKENDS[backend].why_missing() is None:
            engine = build_engine(bundle, backend, stored_probes(bundle)).engine
            vectors = engine.embed_pixels(subject.truth.images, subject.truth.modality)
            check_accuracy(subject, record, f"fp16 on {backend}", vectors, "fp16")
            ours[f"**{backend} engine**"] = engine.embed_pixels
    assert "**cuda engine**" in ours
    if backends.BACKENDS["tensorrt"].why_missing() is None and max(batches) <= bundle.manifest.max_batch:
        others["Stock TensorRT"] = stock_tensorrt(bundle, network, modality)
    torch.compiler.reset()
    with setting(torch.backends.cudnn, "benchmark", True):
        table = time_batches(subject, timer, batches, lambda shape: others | ours)
    record_speed(record, "GPU speed", subject, table, dict.fromkeys(ours, others))
