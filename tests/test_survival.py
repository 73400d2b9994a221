"""Training that is killed, runs out of disk, or is shared between processes."""

import json
import math
import resource
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reid_fast.formats.run import METADATA, METRICS, STATE, WEIGHTS
from tests.helpers import RECIPES, ROOT, environment, python

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
TWO_PROCESSES = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"


def command(data, folder):
    options = "--set", "validations=6", "--set", "optimizer.name=nesterov", "--steps", 30, "--resume"
    return [
        str(x)
        for x in ("-m", "reid_fast.train", "--recipe", RECIPES["tfcnet"], "--data", data, "--out", folder, *options)
    ]


def kill_when(arguments, happened):
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment(**ON_CPU), stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not happened():
            time.sleep(0.0005)
        process.kill()
    return process.returncode


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert python(*command(data, folder), **ON_CPU).returncode == 0
    return folder


def test_sigkill_and_a_full_disk_lose_nothing(undisturbed, data, tmp_path):
    arguments = command(data, tmp_path)
    assert kill_when(arguments, (tmp_path / METADATA).exists) == -9
    assert kill_when(arguments, lambda: (tmp_path / STATE).exists() and any(tmp_path.glob(f".{STATE}.*"))) == -9

    checkpoint = (tmp_path / STATE).read_bytes()
    full = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment(**ON_CPU), capture_output=True, text=True, check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint) // 2,) * 2),
    )  # fmt: skip
    assert ("with --resume" in full.stderr, "Traceback" in full.stderr) == (True, False)
    assert (tmp_path / STATE).read_bytes() == checkpoint

    assert python(*arguments, **ON_CPU).returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(path.name for path in undisturbed.iterdir())
    for name in (WEIGHTS, METRICS):
        assert (tmp_path / name).read_bytes() == (undisturbed / name).read_bytes()

    events = EventAccumulator(str(tmp_path)).Reload()
    lines = [json.loads(line) for line in (tmp_path / METRICS).read_text().splitlines()]
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [
        (x["step"], pytest.approx(x["loss"])) for x in lines
    ]
    assert len(events.Scalars("validation/mean_ap")) == 6


@pytest.mark.parametrize(
    "network", ["hff", *(pytest.param(name, marks=pytest.mark.full) for name in ("tfcnet", "edge"))]
)
def test_two_processes_mine_across_ranks_and_get_the_gradient_of_the_whole_batch(data, tmp_path, network):
    for launcher, name in ((), "one"), (TWO_PROCESSES, "two"):
        result = python(*launcher, "-m", "tests.one_step", network, data, tmp_path / name, **ON_CPU)
        assert result.returncode == 0, result.stderr
    torch.testing.assert_close(load_file(tmp_path / "two"), load_file(tmp_path / "one"), atol=1e-4, rtol=1e-3)


def test_torchrun_writes_one_run(data, tmp_path):
    result = python(
        *TWO_PROCESSES, "-m", "reid_fast.train", "--recipe", RECIPES["hff"], "--data", data, cwd=tmp_path, **ON_CPU
    )
    assert result.returncode == 0, result.stderr
    (run,) = (tmp_path / "runs").iterdir()
    assert result.stdout.split() == [f"runs/{run.name}"]
    lines = [json.loads(line) for line in (run / METRICS).read_text().splitlines()]
    assert [line["step"] for line in lines] == [10, 15, 20, 30]
    # The first steps' cross-entropy is that of a guess among nine identities: a mean over the processes, not a sum.
    assert lines[0]["identity"] == pytest.approx(math.log(9), rel=0.1)
    assert (run / WEIGHTS).is_file()
