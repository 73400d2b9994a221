"""The `cpu` back end against its peers, from preprocessed uint8 images to embeddings, with mAP in the same run.

    pytest bench/test_cpu_speed.py --benchmark --run RUN [--batches 1,8,64] [--keep DIR] [--full]

It needs the openvino extra and NNCF. --full adds PyTorch, eager and compiled.
"""

import copy
import gc
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
import torch._inductor.config

from bench import cpu_peers, peers
from bench.test_engines import LOWEST_COSINE
from bench.timing import speed_up
from reid_fast.export.probes import calibration_probes, real_probes
from reid_fast.formats.networks import EdgeConfig
from reid_fast.models.devices import setting
from reid_fast.models.registry import create_network
from reid_fast.runtime.parity import Probes

MANY_WEIGHTS = 100_000_000  # from which only one contender is in memory at a time, and in int8 alone
TRAINED_STEPS = 100  # with fewer, mAP means nothing
TURN_SECONDS = 0.03  # short, as a shared host's speed can double from one second to the next


def is_huge(subject):
    return sum(weight.numel() for weight in subject.reference.network.parameters()) > MANY_WEIGHTS


def is_a_smaller_edge(subject):
    model = subject.run.recipe.model
    return isinstance(model, EdgeConfig) and model.size < EdgeConfig().size


def write_peers(subject):
    """The slow work that comes before any timing."""
    modality = subject.reference.modalities[0]
    network = copy.deepcopy(subject.reference.network).cpu()
    calibration = subject.kept("calibration", lambda: calibration_probes(subject.reference, subject.dataset))
    if is_huge(subject):
        calibration = calibration[:4]  # the quantisers hold every activation of every picture
    if network.config.streams_per_modality:
        calibration = calibration.only([modality])
    cpu_peers.write_stock_models(network, modality, calibration, subject.scratch / "stock")
    if is_a_smaller_edge(subject):
        larger = create_network(EdgeConfig(), [modality]).eval()
        noise = np.random.default_rng(0).integers(256, size=(4, *larger.config.size, 3), dtype=np.uint8)
        probes = Probes(noise, np.zeros(4, np.int32), np.zeros((4, 1), np.float32))
        cpu_peers.write_stock_models(larger, modality, probes, subject.scratch / "larger")


def our_name(precision):
    return f"**{precision} engine**"


def openers_for(subject, batch, precisions, with_pytorch):
    """By name, a function from a batch's shape to the contender."""
    openers = cpu_peers.stock_peers(subject.scratch / "stock", batch)
    if with_pytorch:
        network, modality = subject.reference.network, subject.reference.modalities[0]
        compiled = partial(torch.compile, dynamic=False)
        openers["PyTorch eager"] = lambda shape: peers.pytorch(network, modality)
        openers["torch.compile"] = lambda shape: peers.pytorch(network, modality, wrap=compiled)
    return openers | {our_name(each): lambda shape, each=each: subject.engine(each).embed_pixels for each in precisions}


def cosine_to_be_timed(name):
    """The lowest that a contender may have. A peer in int8 is let off lightly, as its mAP stands beside its time."""
    of_ours = {our_name(precision): cosine for precision, cosine in LOWEST_COSINE.items()}
    if name in of_ours:
        return of_ours[name]
    if "int8" in name:
        return 0.8
    return 0.99 if "bf16" in name else 0.999


def checked_call(name, embed, probes):
    cosines = (embed(probes.images, probes.modality) * probes.embeddings).sum(axis=1)
    assert cosines.min() >= cosine_to_be_timed(name), name
    return partial(embed, probes.images, probes.modality)


def larger_edge_calls(subject, batch):
    """Stock int8 of the `edge` recipe's network, whose weights do not matter for its speed."""
    inputs = np.zeros((batch, *EdgeConfig().size, 3), np.uint8), np.zeros(batch, np.int32)
    return {
        f"`edge`, {name}": partial(open_peer(inputs[0].shape), *inputs)
        for name, open_peer in cpu_peers.stock_peers(subject.scratch / "larger", batch).items()
        if name.startswith("NNCF")
    }


def mean_ap(subject, embed, batch):
    """On every test picture, in batches of the size that the contender was opened for."""
    truth = subject.truth
    rows = np.resize(np.arange(len(truth.images)), -(-len(truth.images) // batch) * batch)
    vectors = np.vstack([embed(part.images, part.modality) for part in truth[rows].batches(batch)])
    return round(100 * subject.scores(vectors[: len(truth.images)]).mean_ap, 1)


def can_be_scored(subject):
    """Whether the run has learnt something, and one graph embeds all of its test pictures."""
    recipe = subject.run.recipe
    has_one_stream = len(subject.reference.modalities) == 1 or not recipe.model.streams_per_modality
    return recipe.schedule.steps >= TRAINED_STEPS and has_one_stream


def race(subject, timer, openers, probes):
    """By name, the time of each contender on this batch, and the mAP of those that are scored at its size."""
    batch, calls, times, scores = len(probes.images), {}, {}, {}
    for name, open_contender in openers.items():
        embed = open_contender(probes.images.shape)
        calls[name] = checked_call(name, embed, probes)
        if can_be_scored(subject) and "int8" in name and batch == cpu_peers.PIECE:
            scores[name] = mean_ap(subject, embed, batch)
        if is_huge(subject):  # timed alone, and freed before the next is opened
            times |= timer.race(calls, f"batch {batch}")
            calls.clear()
            del embed
            gc.collect()
    if is_a_smaller_edge(subject):
        calls |= larger_edge_calls(subject, batch)
    if calls:
        times |= timer.race(calls, f"batch {batch}", TURN_SECONDS)
    return times, scores


def test_speed_on_a_cpu(subject, timer, record, batches, full):
    pytest.importorskip("openvino")
    precisions = ["int8"] if is_huge(subject) else ["fp16", "int8"]
    for precision in precisions:  # built now, before the peers take their memory
        subject.bundle(precision)
    write_peers(subject)
    pictures = subject.kept("checked", lambda: real_probes(subject.reference, subject.dataset))
    pictures = pictures.only(subject.reference.modalities[:1])

    cells, mean_aps = defaultdict(dict), {}
    torch.compiler.reset()
    for batch in batches:
        probes = pictures[np.arange(batch) % len(pictures.images)]
        with setting(torch._inductor.config, "freezing", True):
            times, scores = race(subject, timer, openers_for(subject, batch, precisions, full), probes)
        mean_aps |= scores
        for name, time in times.items():
            cells[name][f"Batch {batch}"] = time
        record("CPU speed-ups", {"Model, batch": f"{subject.name}, {batch}"} | speed_ups(times, precisions))
    for name, row in cells.items():
        record("CPU speed", {"Model": subject.name, "Path": name, **row, "mAP": mean_aps.get(name, "")})


def speed_ups(times, precisions):
    """Of our int8 engine over the fastest peer of any precision, and of our fp16 one over the fastest in floats."""
    larger = [name for name in times if name.startswith("`edge`")]
    theirs = [name for name in times if name not in (*map(our_name, precisions), *larger)]
    groups = {
        "int8, over the fastest peer": ("int8", theirs),
        "int8, over the fastest in floats": ("int8", [name for name in theirs if "int8" not in name]),
        "fp16, over the fastest in floats": ("fp16", [name for name in theirs if "int8" not in name]),
        "int8, over `edge` in stock int8": ("int8", larger),
    }
    ratios = {
        title: {name: speed_up(times[our_name(precision)], times[name]) for name in names}
        for title, (precision, names) in groups.items()
        if names and precision in precisions
    }
    of_all = ratios["int8, over the fastest peer"]
    return {"Fastest peer": min(of_all, key=of_all.get)} | {k: f"{min(v.values()):.2f}" for k, v in ratios.items()}
