"""Open a bundle on the `cuda` back end and take a training pass, on fake CUDA tensors and through Triton's real JIT.

Fake tensors have devices, shapes, types and strides, and no values. So this finds a tensor left on the host, a launch
that Triton refuses, and work left for the middle of a stream. It proves nothing about results or speed. It runs as a
script, as a process either interprets its kernels or compiles them, and prints what it counted as JSON.
"""

import json
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from reid_fast.core.types import MODALITIES
from reid_fast.formats.bundle import Bundle
from reid_fast.kernels import attention, conv
from reid_fast.models.losses import TrainingSet
from reid_fast.models.registry import create_network, create_objective
from reid_fast.runtime.backends.cuda import runner, tuning
from reid_fast.training.augment import augment
from tests import stub_gpu
from tests.helpers import tiny_recipe

counts, compiled = Counter(), {}


def launch(kernel, arguments, options):
    assert {x.device.type for x in arguments if torch.is_tensor(x)} == {"cuda"}, f"{kernel} got a host tensor"
    pointers = [
        SimpleNamespace(dtype=x.dtype, data_ptr=lambda x=x: x.storage_offset() * x.itemsize)
        if torch.is_tensor(x)
        else x
        for x in arguments
    ]
    compiled[id(stub_gpu.jit(kernel, pointers, options))] = kernel.fn.__name__


def trial(self, call, expected):
    """There are no values to compare or time, so a kernel wins wherever it gives the right shapes."""
    counts["trials"] += 1
    is_kernel = call.func.__module__.startswith("reid_fast.kernels") and "reference" not in call.func.__name__
    if not is_kernel:
        return 2.0
    results = tuning._as_list(call())
    assert [(x.shape, x.dtype, x.device) for x in results] == [(x.shape, x.dtype, x.device) for x in expected]
    return 1.0


def unpinned_zeros(*shape, pin_memory=False, _zeros=torch.zeros, **options):
    """Pinning memory needs a real driver."""
    return _zeros(*shape, **options)


def record(*_, **__):
    counts["recordings"] += 1
    return nullcontext()


def to_cuda(module):
    """`Module.cuda` keeps each parameter object, and a real one cannot become fake."""
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            setattr(owner, name, torch.nn.Parameter(parameter.detach().cuda(), parameter.requires_grad))
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.cuda())
    return module


def work_so_far():
    return {"trials": counts["trials"], "recordings": counts["recordings"], "kernels": len(compiled)}


def embed(bundle):
    graph, size = bundle.graphs[0], bundle.manifest.model.size
    frame = np.zeros((200, 300, 3), np.uint8)
    folded = runner.fold_bundle(bundle, graph)
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = runner.CudaRunner(folded, size, bundle.manifest.max_batch)
        for example in (frame, frame[..., 0].astype(np.uint16)):  # as the parity check does when an engine opens
            engine.run_boxes(example, np.array([[0, 0, 64, 64]], np.int32), "visible", "bgr")
        report = {"opened": work_so_far()}
        for count in (1, 2, 3, 5, 8):
            vectors = engine.run(np.zeros((count, *size, 3), np.uint8), np.zeros(count, np.int32))
            assert vectors.shape == (count, bundle.manifest.dimension)
            rects = np.array([[k, k, 17 * count, 40] for k in range(2 * count)], np.int32)
            for source, color in ((frame, "rgb"), (frame[..., 0], "black-hot"), (frame.astype(np.uint16), "bgr")):
                assert len(engine.run_boxes(source, rects, "infrared", color)) == len(rects)
        return report | {"used": work_so_far(), "kernels": sorted(set(compiled.values()))}


def train(network_name):
    """The forward pass and the loss. Autograd's engine needs a real device for the backward one."""
    recipe = tiny_recipe(network=network_name)
    network = create_network(recipe.model, MODALITIES, fused=True)
    objective = create_objective(recipe, network.dimension, TrainingSet(4, True))
    count = 2 * recipe.batch.identities * recipe.batch.pairs
    with FakeTensorMode(allow_non_fake_inputs=True):
        pixels = torch.zeros((count, *recipe.model.size, 3), dtype=torch.uint8, device="cuda")
        codes, labels = (torch.zeros(count, dtype=dtype, device="cuda") for dtype in (torch.int32, torch.int64))
        features = to_cuda(network)(augment(pixels, recipe.augment, np.random.default_rng(0)), codes)
        strangers = torch.ones((count, 4), dtype=torch.bool, device="cuda")
        return str(to_cuda(objective)(features, labels, strangers)["loss"].device)


if __name__ == "__main__":
    stub_gpu.on_every_launch(launch)
    tuning.Tuner._trial, torch.nn.Module.cuda = trial, to_cuda
    conv.TILINGS, attention.TILINGS = conv.TILINGS[:1], attention.TILINGS[:1]  # compile_kernels.py has the others
    torch.zeros = unpinned_zeros
    FakeTensor.numpy = lambda self: np.zeros(self.shape, str(self.dtype).removeprefix("torch."))
    vars(torch.cuda).update(
        Stream=lambda: SimpleNamespace(synchronize=lambda: None),
        stream=nullcontext,
        CUDAGraph=lambda: SimpleNamespace(replay=lambda: None),
        graph=record,
        graph_pool_handle=object,
        get_device_name=lambda: "Fake",
    )
    bundle = Bundle.open(Path(sys.argv[1]))
    report = embed(bundle)
    counts.clear()
    report["opened again"] = embed(bundle)["opened"]
    # TFCNet sorts a batch between its streams by the codes' values, which fake tensors lack.
    report["loss on"] = None if bundle.manifest.model.streams_per_modality else train(sys.argv[2])
    print(json.dumps(report))
