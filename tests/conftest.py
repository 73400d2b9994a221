import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

from reid_fast.cli import main
from reid_fast.data.generated import write_generated
from reid_fast.export.build import Options, build_bundle
from reid_fast.export.kernels import compiled_kernels
from reid_fast.training.loop import train
from tests.helpers import ROOT, environment, lively_network, run_with, tiny_recipe

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_generated(tmp_path_factory.mktemp("data") / "people", train=12, test=5, images=3)


@pytest.fixture(scope="session")
def made(data, tmp_path_factory):
    """Runs and bundles of either network, each made when a test first asks for it."""

    @functools.cache
    def run(network):
        return train(tiny_recipe(network=network), data, tmp_path_factory.mktemp("run")).folder

    @functools.cache
    def lively_run(network):
        return run_with(lively_network(network=network), run(network), tmp_path_factory.mktemp("runs") / "lively")

    @functools.cache
    def source(network, precision):
        """Random weights amplify every rounding error, so int8 gets a network that has learnt something."""
        if precision != "int8":
            return lively_run(network)
        return train(tiny_recipe("schedule.steps=150", network=network), data, tmp_path_factory.mktemp("run")).folder

    @functools.cache
    def bundle(network, precision):
        folder = tmp_path_factory.mktemp("bundle")
        build_bundle(source(network, precision), folder, Options(precision, "cpu", max_batch=8))
        return folder

    return SimpleNamespace(run=run, lively_run=lively_run, source=source, bundle=bundle)


@pytest.fixture(scope="session")
def run(made):
    return made.run("hff")


@pytest.fixture(scope="session")
def lively_run(made):
    return made.lively_run("hff")


@pytest.fixture(scope="session")
def bundles(made):
    return {precision: made.bundle("hff", precision) for precision in ("fp32", "fp16")}


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run `reid-fast` in this process and an empty folder. Anything but an exit is a traceback, and fails."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["reid-fast", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(ok=not stop.value.code, out=out, err=f"{err}{stop.value.code or ''}")

    return call


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """Variables for a process that should find tests/standin in place of the CUDA driver and TensorRT."""
    source, folder = ROOT / "tests" / "standin", tmp_path_factory.mktemp("driver")
    link = "-Wl,-soname,libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", link, source / "libcuda.c", "-o", folder / "libcuda.so.1", "-ldl"], check=True
    )
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join([str(source), environment()["PYTHONPATH"]]),
        "STANDIN_KERNELS": str(compiled_kernels()),
        "TRITON_INTERPRET": "1",
    }
