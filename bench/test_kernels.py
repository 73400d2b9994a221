"""Each kernel, forward and backward, against its reference in eager mode and under torch.compile."""

from functools import partial

import pytest
import torch

from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.kernels.mda import mda, mda_reference
from reid_fast.kernels.nca import nca, nca_reference
from reid_fast.kernels.pcl import pcl, pcl_reference
from reid_fast.kernels.resize import resize_add, resize_add_reference, resize_concat, resize_concat_reference
from reid_fast.kernels.support import worst_error
from reid_fast.runtime.backends.cuda.tuning import replay_time
from reid_fast.training.replay import EAGER_STEPS
from reid_fast.training.trainer import Trainer

pytestmark = pytest.mark.gpu
KERNEL, ROUNDS = "**Kernel**", 3


def cases(pixels):
    """Each kernel, its reference and their arguments, in the paper's letters, for feature maps of `pixels` pixels.

    The sizes are the published batch's: 64 images, node width 256, 512 channels.
    """
    torch.manual_seed(0)

    def random(*shape, scale=1.0):
        return (scale * torch.randn(shape, device="cuda", dtype=torch.float16)).requires_grad_()

    def maps(channels, height):
        return random(64, height, height // 2, channels).detach().permute(0, 3, 1, 2).requires_grad_()

    c, W, b = random(64, 256), random(256, 512, scale=0.04), random(256)
    modality = torch.arange(64, device="cuda") % 2
    return {
        "concat": (resize_concat, resize_concat_reference, (maps(256, 72), maps(512, 36), 512)),
        "add": (resize_add, resize_add_reference, (maps(2048, 18), maps(2048, 18), maps(1024, 18))),
        "nca": (nca, nca_reference, (random(64, pixels, 256), c, W, b, random(256, scale=0.06))),
        "mda": (mda, mda_reference, (c, random(64, 256), modality, W, b, random(512, 2, scale=0.04))),
        "pcl": (
            pcl,
            pcl_reference,
            (random(32, pixels, 512, scale=0.01), random(32, pixels, 512, scale=0.01), 0.75),
        ),
    }


def forward_and_backward(operation, arguments, upstream):
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    torch.autograd.grad(operation(*arguments), leaves, upstream)


def race_on_gpu(machine, timer, calls, stream):
    """Each call's time on the GPU inside a CUDA graph, as in a training step. Launching from Python takes longer."""
    machine.wait_until_alone()
    rounds = [{name: replay_time(stream, call) / 1e3 for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: timer.add(name, [seconds[name] for seconds in rounds]) for name in calls}


def peak_megabytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return round((torch.cuda.max_memory_allocated() - before) / 1e6, 1)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("nca", 32), ("nca", 128), ("mda", 32), ("pcl", 32), ("pcl", 128), ("pcl", 648), ("concat", 648), ("add", 162)],
)
def test_kernel(machine, name, pixels, timer, record):
    stream = torch.cuda.Stream()  # autograd goes back to the stream of a forward pass, so all use the recording's
    with torch.cuda.stream(stream):
        fused, reference, arguments = cases(pixels)[name]
        assert worst_error(fused, reference, arguments) <= 0.01  # the products around the kernel are fp16 too
        operations = {
            "Eager": reference,
            "torch.compile max-autotune": torch.compile(reference, mode="max-autotune-no-cudagraphs", dynamic=False),
            KERNEL: fused,
        }
        calls = {
            path: partial(forward_and_backward, operation, arguments, torch.randn_like(operation(*arguments)))
            for path, operation in operations.items()
        }
        for call in calls.values():
            call()
        memory = " and ".join(str(peak_megabytes(calls[path])) for path in ("Eager", KERNEL))
        times = race_on_gpu(machine, timer, calls, stream)
    speed_up = min(time["ms"] for path, time in times.items() if path != KERNEL) / times[KERNEL]["ms"]
    row = {
        "Operation": f"{name}, {pixels} pixels",
        **times,
        "Speed-up": f"{speed_up:.2f}",
        "MB, eager and kernel": memory,
    }
    record("Kernels", row)


@torch.no_grad()
def test_resize_concat_against_a_copy(machine, timer, record):
    """The kernel only moves memory, so a plain copy is its limit."""
    fused, reference, (a, b, channels) = cases(32)["concat"]
    out = fused(a, b, channels)
    torch.testing.assert_close(out, reference(a, b, channels), atol=0.01, rtol=0.01)
    calls = {"kernel": partial(fused, a, b, channels), "copy": partial(out.copy_, torch.empty_like(out))}
    bytes_moved = {"kernel": a.nbytes + b.nbytes + out.nbytes, "copy": 2 * out.nbytes}
    times = race_on_gpu(machine, timer, calls, torch.cuda.Stream())
    bandwidth = {name: bytes_moved[name] / times[name]["ms"] for name in calls}
    share = bandwidth["kernel"] / bandwidth["copy"]
    record("Resize-concat", {"Batch": len(a), "Share of a copy's bandwidth": f"{share:.0%}"})


@pytest.mark.parametrize("recipe", ["hff", "tfcnet"])
def test_training_step(machine, recipe, timer, record):
    samples = read_dataset(generated_set()).train
    trainers = {
        path: Trainer(load_recipe(recipe, [f"kernels={kernels}"]), samples, torch.device("cuda"), pretrained=False)
        for path, kernels in (("Plain eager loop", "false"), ("**Ours**", "true"))
    }
    machine.wait_until_alone()  # a step takes much of the GPU's memory
    for _ in range(EAGER_STEPS + 2):
        plain, fused = (trainer.step()["loss"].item() for trainer in trainers.values())
        assert fused == pytest.approx(plain, rel=0.02)
    times = timer.race({path: trainer.step for path, trainer in trainers.items()})
    plain, ours = (time["ms"] for time in times.values())
    record("Training step", {"Recipe": recipe, **times, "Speed-up": f"{plain / ours:.2f}"})
