"""Engines against their peers: accuracy on the whole test set, and TensorRT's speed. No time is kept without parity."""

import copy
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch._inductor.config

import reid_fast
from bench import peers
from bench.report import ACCURACY_AGAINST_LATENCY
from reid_fast.export.fp16 import emulated
from reid_fast.formats.bundle import Bundle
from reid_fast.formats.networks import HFFConfig
from reid_fast.models.hff import HFF
from reid_fast.runtime.backends import BACKENDS
from reid_fast.runtime.backends.cpu.backend import chosen_runtime
from reid_fast.runtime.load import build_engine
from reid_fast.runtime.parity import compare, stored_probes

PRECISIONS = "fp32", "fp16", "int8"
# How far an engine may be from the PyTorch reference, on the test images.
LOWEST_COSINE = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.97}
MEAN_COSINE = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.99}
DISTANCE_ERROR = {"fp32": 0.001, "fp16": 0.02, "int8": 0.15}
MAP_POINTS = {"fp32": 0.1, "fp16": 0.1, "int8": 0.5}
OUT_OF_MEMORY = "out of memory"


def check_accuracy(subject, record, name, vectors, precision):
    parity = compare(vectors, subject.truth, precision, name, "test")
    lowest_cosine = min(parity.min_cosine.values())
    mean_ap = 100 * subject.scores(vectors).mean_ap
    reference_mean_ap = 100 * subject.scores(subject.truth.embeddings).mean_ap
    row = {
        "Model": subject.name,
        "Engine": name,
        "Lowest cosine": f"{lowest_cosine:.6f}",
        "Mean cosine": f"{parity.mean_cosine:.6f}",
        "mAP": f"{mean_ap:.2f}",
        "Reference": f"{reference_mean_ap:.2f}",
    }
    record("Parity", row)
    assert lowest_cosine >= LOWEST_COSINE[precision]
    assert parity.mean_cosine >= MEAN_COSINE[precision]
    assert parity.distance_error <= DISTANCE_ERROR[precision]
    assert abs(mean_ap - reference_mean_ap) <= MAP_POINTS[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_accuracy_on_a_cpu(subject, record, precision):
    bundle = Bundle.open(subject.bundle(precision))
    name = f"{precision} on {chosen_runtime(bundle, bundle.graphs[0])}"
    check_accuracy(subject, record, name, subject.vectors(precision), precision)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_accuracy_of_the_graph_for_tensorrt(subject, record, precision):
    engine = emulated(Bundle.open(subject.bundle(precision)))
    vectors = engine.embed_pixels(subject.truth.images, subject.truth.modality)
    check_accuracy(subject, record, engine.backend, vectors, precision)


def time_batches(subject, timer, batches, contenders_for):
    """Times by contender and batch size, from preprocessed uint8 images in host memory to embeddings in host memory.

    `contenders_for` is given a batch's shape, and returns names with their functions of images and modality codes.
    """
    truth, times = subject.truth.only(subject.reference.modalities[:1]), {}
    for batch in batches:
        probes, calls = truth[np.linspace(0, len(truth.images) - 1, batch).astype(int)], {}
        for name, embed in contenders_for(probes.images.shape).items():
            try:
                vectors = embed(probes.images, probes.modality)
            except (torch.OutOfMemoryError, reid_fast.ReidError) as error:
                if "memory" not in str(error):
                    raise
                times.setdefault(name, {})[batch] = OUT_OF_MEMORY
                continue
            assert (vectors * probes.embeddings).sum(axis=1).min() >= 0.999, name
            calls[name] = partial(embed, probes.images, probes.modality)
        for name, time in timer.race(calls, f"batch {batch}").items():
            times.setdefault(name, {})[batch] = time
    return times


def speed_up_cell(ours, theirs):
    """Over the fastest of `theirs`."""
    finished = [time["ms"] for time in theirs if time != OUT_OF_MEMORY]
    return f"{min(finished) / ours['ms']:.2f}" if finished and ours != OUT_OF_MEMORY else "-"


def record_speed(record, title, subject, times, peers_of):
    """`peers_of` names, for each of our contenders, the peers that its speed-up is measured against."""
    for name, by_batch in times.items():
        row = {"Model": subject.name, "Path": name} | {f"Batch {batch}": time for batch, time in by_batch.items()}
        if name in peers_of:
            row["Speed-up"] = ", ".join(
                speed_up_cell(time, [times[peer][batch] for peer in peers_of[name]]) for batch, time in by_batch.items()
            )
        record(title, row)


def test_accuracy_against_latency(subjects, timer, record):
    """All in one race, beside a yardstick: a stock export of the published HFF, whose weights do not matter."""
    yardstick = peers.onnx_runtime(peers.stock_onnx(HFF(HFFConfig()).eval(), "visible"))
    calls = {"stock HFF": partial(yardstick, np.zeros((1, *HFFConfig().size, 3), np.uint8), np.zeros(1, np.int32))}
    for subject, precision in product(subjects, PRECISIONS):
        embed, one = subject.engine(precision).embed_pixels, subject.truth[:1]
        calls[f"{subject.name} {precision}"] = partial(embed, one.images, one.modality)
    times = timer.race(calls)
    for subject in subjects:
        scores = {precision: subject.scores(subject.vectors(precision)) for precision in PRECISIONS}
        row = {"Model": subject.name, "Data": subject.data.name, "Rank-1, fp32": round(100 * scores["fp32"].rank1, 1)}
        row |= {f"mAP, {precision}": round(100 * scores[precision].mean_ap, 1) for precision in PRECISIONS}
        row |= {f"ms, {precision}": times[f"{subject.name} {precision}"] for precision in PRECISIONS}
        row["int8 over stock HFF"] = f"{row['ms, int8']['ms'] / times['stock HFF']['ms']:.3f}"
        record(ACCURACY_AGAINST_LATENCY, row)


def gpu_engine(subject, backend):
    if reason := BACKENDS[backend].why_missing():
        pytest.skip(reason)
    bundle = Bundle.open(subject.bundle("fp16"))
    return build_engine(bundle, backend, stored_probes(bundle)).engine


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_accuracy_on_a_gpu(machine, subject, record, backend):
    vectors = gpu_engine(subject, backend).embed_pixels(subject.truth.images, subject.truth.modality)
    check_accuracy(subject, record, f"fp16 on {backend}", vectors, "fp16")


@pytest.mark.gpu
def test_speed_of_tensorrt(machine, subject, timer, record, batches, tmp_path):
    machine.wait_until_alone()  # TensorRT times its own kernels as it builds
    ours = {"**tensorrt engine**": gpu_engine(subject, "tensorrt").embed_pixels}
    network, modality = subject.reference.network, subject.reference.modalities[0]
    stock = peers.stock_onnx(copy.deepcopy(network).half(), modality)
    with peers.on_gpu(network, modality) as theirs:
        theirs["Stock TensorRT"] = peers.tensorrt(stock, max(batches), tmp_path)
        times = time_batches(subject, timer, batches, lambda shape: theirs | ours)
    record_speed(record, "TensorRT speed", subject, times, dict.fromkeys(ours, theirs))
