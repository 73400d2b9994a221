"""Engines against their peers: accuracy on the whole test set, then speed. No time is kept without parity."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import reid_fast
from bench import peers
from bench.timing import race
from reid_fast.export.fp16 import emulated
from reid_fast.models.devices import setting
from reid_fast.models.hff import HFF
from reid_fast.runtime import backends
from reid_fast.runtime.bundle import Bundle
from reid_fast.runtime.parity import compare, stored_probes

BATCHES = (1, 8, 64)
MAP_POINTS = {"fp32": 0.1, "fp16": 0.1, "int8": 0.5}


@pytest.fixture
def check_accuracy(truth, mean_ap, record):
    def check(name, engine):
        vectors = engine.embed_pixels(truth.images, truth.modality)
        parity = compare(vectors, truth, engine.precision, name, "test")
        got, want = mean_ap(vectors), mean_ap(truth.embeddings)
        record(
            "Parity on the test set", engine=name, images=parity.images, min_cosine=min(parity.min_cosine.values()),
            mean_cosine=parity.mean_cosine, distance_error=round(parity.distance_error, 6),
            mAP=round(got, 3), reference_mAP=round(want, 3),
        )  # fmt: skip
        assert parity.passed, parity
        assert abs(got - want) <= MAP_POINTS[engine.precision]

    return check


@pytest.fixture
def time_batches(truth, record):
    def measure(table, contenders):
        """Time from preprocessed uint8 images in host memory to embeddings in host memory."""
        results = {}
        for batch in BATCHES:
            rows = np.linspace(0, len(truth.images) - 1, batch).astype(int)
            calls = {name: partial(f, truth.images[rows], truth.modality[rows]) for name, f in contenders.items()}
            for name, call in calls.items():
                assert (call() * truth.embeddings[rows]).sum(axis=1).min() >= (0.97 if "int8" in name else 0.999), name
            times = race(calls)
            results[batch] = {name: time["ms"] for name, time in times.items()}
            for name, time in times.items():
                figures = {key: round(value, 3) for key, value in time.items()}
                speedup = round(results[batch]["PyTorch eager"] / time["ms"], 2)
                record(table, batch=batch, path=name, **figures, times_eager=speedup)
        return results

    return measure


@pytest.mark.parametrize("precision", MAP_POINTS)
def test_accuracy_on_a_cpu(bundles, check_accuracy, precision):
    check_accuracy(f"cpu, {precision} bundle", reid_fast.load(bundles[precision], "cpu"))
    if precision != "fp32":
        check_accuracy(f"GPU graph, emulated {precision}", emulated(Bundle.open(bundles[precision])))


def test_speed_on_a_cpu(reference, bundles, time_batches):
    network = copy.deepcopy(reference.network).cpu()
    contenders = {"PyTorch eager": peers.pytorch(network)}
    if is_hff := isinstance(network, HFF):  # TFCNet picks its stream by the data, which a stock export cannot do
        contenders["stock ONNX export"] = peers.stock_onnx(network)
    contenders |= {f"cpu, {p} bundle": reid_fast.load(bundles[p], "cpu").embed_pixels for p in ("fp32", "int8")}
    ms = time_batches("CPU", contenders)[8]
    if is_hff:
        assert ms["PyTorch eager"] / ms["cpu, fp32 bundle"] >= 2.5
        assert ms["stock ONNX export"] / ms["cpu, fp32 bundle"] >= 1.25


@pytest.mark.gpu
def test_gpu(reference, bundles, check_accuracy, time_batches):
    contenders = {
        "PyTorch eager": peers.pytorch(reference.network, "cuda", torch.float16),
        "torch.compile max-autotune": peers.pytorch(reference.network, "cuda", torch.float16, "max-autotune"),
    }
    bundle = Bundle.open(bundles["fp16"])
    for backend in ("cuda", "tensorrt"):
        if backends.why_missing(backend) is None:
            backends.build_engine(bundle, backend, stored_probes(bundle))
            engine = reid_fast.load(bundle.folder, backend)
            check_accuracy(f"{backend} engine, fp16", engine)
            contenders[f"{backend} engine"] = engine.embed_pixels
    assert "cuda engine" in contenders
    with setting(torch.backends.cudnn, "benchmark", True):
        time_batches("GPU, fp16", contenders)
