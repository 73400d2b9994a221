"""Engines against their peers: accuracy on the whole test set, then speed. No time is kept without parity."""

from functools import partial

import numpy as np
import pytest
import torch

import reid_fast
from bench import peers
from bench.timing import race
from reid_fast.export.fp16 import EmulatedFp16
from reid_fast.runtime import backends
from reid_fast.runtime.bundle import Bundle
from reid_fast.runtime.parity import compare

BATCHES = (1, 8, 64)


@pytest.fixture
def check_accuracy(truth, mean_ap, record):
    def check(name, engine):
        vectors = engine.embed_pixels(truth.images, truth.modality)
        parity = compare(vectors, truth, engine.precision, name, "test")
        got, want = mean_ap(vectors), mean_ap(truth.embeddings)
        record(
            "Parity on the test set", engine=name, images=parity.images, min_cosine=min(parity.min_cosine.values()),
            distance_error=round(parity.distance_error, 6), mAP=round(got, 3), reference_mAP=round(want, 3),
        )  # fmt: skip
        assert parity.passed, parity
        assert abs(got - want) <= 0.1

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
                assert (call() * truth.embeddings[rows]).sum(axis=1).min() >= 0.999, name
            times = race(calls)
            results[batch] = {name: time["ms"] for name, time in times.items()}
            for name, time in times.items():
                figures = {key: round(value, 3) for key, value in time.items()}
                speedup = round(results[batch]["PyTorch eager"] / time["ms"], 2)
                record(table, batch=batch, path=name, **figures, times_eager=speedup)
        return results

    return measure


def test_cpu(reference, bundles, check_accuracy, time_batches):
    engines = {f"cpu engine, {p} bundle": reid_fast.load(bundles[p], "cpu") for p in ("fp32", "fp16")}
    for name, engine in engines.items():
        check_accuracy(name, engine)
    network = reference.network.cpu()
    contenders = {"PyTorch eager": peers.pytorch(network), "stock ONNX export": peers.stock_onnx(network)}
    network.to(reference.device)
    ms = time_batches("CPU", contenders | {name: engine.embed_pixels for name, engine in engines.items()})[8]
    assert ms["PyTorch eager"] / ms["cpu engine, fp32 bundle"] >= 2.5
    assert ms["stock ONNX export"] / ms["cpu engine, fp32 bundle"] >= 1.25


def test_emulated_fp16(bundles, check_accuracy):
    check_accuracy("emulated fp16", EmulatedFp16(Bundle.open(bundles["fp16"])))


@pytest.mark.gpu
def test_gpu(reference, bundles, check_accuracy, time_batches):
    contenders = {
        "PyTorch eager": peers.pytorch(reference.network, "cuda", torch.float16),
        "torch.compile max-autotune": peers.pytorch(reference.network, "cuda", torch.float16, "max-autotune"),
    }
    bundle = Bundle.open(bundles["fp16"])
    for backend in ("cuda", "tensorrt"):
        if backends.why_missing(backend) is None:
            backends.build_engine(bundle, backend, backends.stored_probes(bundle))
            engine = reid_fast.load(bundle.folder, backend)
            check_accuracy(f"{backend} engine, fp16", engine)
            contenders[f"{backend} engine"] = engine.embed_pixels
    assert "cuda engine" in contenders
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        time_batches("GPU, fp16", contenders)
