"""Fitting a training step into memory: the estimate, recomputed activations, and the refusal."""

import re

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from reid_fast import ReidError
from reid_fast.core.types import MODALITIES
from reid_fast.data.layouts import read_dataset
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.formats.run import WEIGHTS
from reid_fast.training import inputs, loop, memory, trainer
from reid_fast.training.memory import estimate_footprint, free_host_memory, plan_memory
from reid_fast.training.trainer import Trainer
from tests.helpers import each_network, tiny_recipe

CPU = torch.device("cpu")
GB = 10**9


def with_free_memory(monkeypatch, size):
    monkeypatch.setattr(memory, "free_memory", lambda device: size)


@each_network
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recomputing_changes_no_weight_and_no_running_statistic(data, monkeypatch, network, dtype):
    monkeypatch.setattr(trainer, "training_dtype", lambda precision, device: dtype)

    def state_after_two_steps(recompute):
        training = Trainer(tiny_recipe(network=network), read_dataset(data).train, CPU, False, recompute=recompute)
        training.step()
        training.step()
        return training.state()

    torch.testing.assert_close(state_after_two_steps(True), state_after_two_steps(False), rtol=0, atol=0)


def peak_bytes_of_a_step(training):
    """From the allocator's own record of every allocation and release."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        training.step()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@each_network
def test_the_estimate_per_image_is_near_what_a_step_allocates(data, network):
    visible = [sample for sample in read_dataset(data).train if sample.modality == "visible"]
    recipes = [tiny_recipe(f"batch.pairs={pairs}", network=network) for pairs in (8, 12)]
    footprint = estimate_footprint(recipes[0], ["visible"], CPU)
    measured = {}
    for recompute in False, True:
        small, large = (peak_bytes_of_a_step(Trainer(r, visible, CPU, False, recompute=recompute)) for r in recipes)
        measured[recompute] = (large - small) / 32
    # The estimate also allows for the allocator's waste, which this record does not show.
    assert 1 < footprint.per_image / measured[False] < 1.4
    assert 1 < footprint.per_image_recomputed / measured[True] < 1.4
    assert measured[True] < 0.9 * measured[False]


def test_the_published_tfcnet_recomputes_only_where_it_has_to(monkeypatch):
    recipe = load_recipe("tfcnet", ["precision=fp32"])
    footprint = estimate_footprint(recipe, MODALITIES, CPU)
    monkeypatch.setattr(memory, "estimate_footprint", lambda *arguments: footprint)

    def recomputes_with(free, images=64):
        with_free_memory(monkeypatch, free)
        return plan_memory(recipe, MODALITIES, images, CPU)

    assert [recomputes_with(size * GB) for size in (80, 24, 15)] == [False, True, True]
    with pytest.raises(ReidError, match=r"64 images needs about 1\d\.\d GB of memory, and 10\.0 GB is free") as refusal:
        recomputes_with(10 * GB)
    pairs = int(re.search(r"--set batch.pairs=(\d)$", str(refusal.value))[1])
    assert recomputes_with(10 * GB, images=8 * pairs)
    with pytest.raises(ReidError, match="needs about"):
        recomputes_with(10 * GB, images=8 * (pairs + 1))
    with pytest.raises(ReidError, match=r"No batch of this network fits.*--recipe edge"):
        recomputes_with(4 * GB)


@pytest.mark.parametrize("recipe", ["hff", "tfcnet", "edge"])
def test_an_absurd_batch_is_refused_before_any_image_or_weight_is_read(cli, data, tmp_path, monkeypatch, recipe):
    monkeypatch.delattr(inputs, "decode")
    monkeypatch.delattr(inputs, "Trainer")
    settings = "batch.identities=9", "batch.pairs=1024", "model.height=960", "model.width=480"
    result = cli("train", "--recipe", recipe, "--data", data, *(f"--set={setting}" for setting in settings))
    assert re.search(r"A step of 18432 images needs about .* GB is free\. .*Free some", result.err)
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_is_short_of_memory_ends_with_the_same_weights(data, tmp_path, monkeypatch, caplog):
    recipe = tiny_recipe("schedule.steps=2")
    plain = loop.train(recipe, data, tmp_path / "plain")
    with_free_memory(monkeypatch, estimate_footprint(recipe, MODALITIES, CPU).total(16, recompute=False))
    with caplog.at_level("INFO", "reid_fast"):
        short = loop.train(recipe, data, tmp_path / "short")
    assert "Recomputing activations" in caplog.text
    assert short.weights.read_bytes() == plain.weights.read_bytes()


def fail_on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("allocate", "cause"),
    [(lambda: torch.empty(2**58), "out of memory"), (lambda: bytes(2**60), "out of memory"), (fail_on_a_gpu, "GPU")],
)
def test_running_out_during_a_step_gives_the_remedy(data, tmp_path, monkeypatch, allocate, cause):
    monkeypatch.setattr(Trainer, "step", lambda self: allocate())
    with pytest.raises(ReidError, match=rf"{cause}.*--resume.*batch\.pairs \(now 2\)"):
        loop.train(tiny_recipe(network="edge"), data, tmp_path)
    assert not (tmp_path / WEIGHTS).exists()


MACHINE = {"proc/meminfo": "MemTotal:  9000 kB\nMemAvailable:  8000 kB\nHugePages_Total:  0\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "3000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 2000\nfile 1000\nshmem 300\nactive_file 200\ninactive_file 500\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_active_file 20\ntotal_inactive_file 30\n",
}
VERSION_1_UNLIMITED = VERSION_1_IN_A_CONTAINER | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n"}


@pytest.mark.parametrize(
    ("files", "free"),
    [({}, 8000 * 1024), (VERSION_2, 2700), (VERSION_1_IN_A_CONTAINER, 3050), (VERSION_1_UNLIMITED, 8000 * 1024)],
)
def test_free_memory_is_the_least_of_the_machine_s_and_each_control_group_s(tmp_path, files, free):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path) == free
