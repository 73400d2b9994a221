import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import settings

from reid_fast.cli import main
from reid_fast.core.files import cache_folder, cached_folder, staged
from reid_fast.data.generated import write_generated
from reid_fast.export.build import Options, build_bundle
from reid_fast.kernels.aot import compiled_kernels
from reid_fast.training.loop import train
from tests.helpers import ROOT, environment, lively_network, run_with, tiny_recipe
from tests.interpreter import skip_unused_overflow_checks

skip_unused_overflow_checks()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for all the workers of a parallel run, so that what is slow to make is made once.

    REID_TEST_CACHE names a folder in which the test runs and bundles outlast the session.
    """
    base = tmp_path_factory.getbasetemp()
    fresh = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache_folder().parent / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", os.environ.get("REID_TEST_CACHE", str(fresh)))
        yield


@pytest.fixture(scope="session")
def data():
    return cached_folder("people", partial(write_generated, train=12, test=5, images=3))


@pytest.fixture(scope="session")
def made(data, request):
    """Runs and bundles of each network, each made when a test first asks for it."""

    def trained(network, steps):
        def write(folder):
            with staged(folder) as draft:
                train(tiny_recipe(f"schedule.steps={steps}", network=network), data, draft)

        return cached_folder(f"{network}-{steps}", write)

    def run(network):
        return trained(network, 30)

    def lively_run(network):
        def write(folder):
            with staged(folder) as draft:
                run_with(lively_network(network=network), run(network), draft)

        return cached_folder(f"{network}-lively", write)

    def source(network, precision):
        """Random weights amplify every rounding error, so int8 gets a network that has learnt something."""
        return trained(network, 150) if precision == "int8" else lively_run(network)

    def bundle(network, precision):
        is_slow_variant = network == "tfcnet" and precision != "fp16"  # each of its bundles has two graphs
        if is_slow_variant and not request.config.getoption("reid_full"):
            pytest.skip("needs --full")
        options = Options(precision, "cpu", max_batch=8)
        return cached_folder(
            f"{network}-{precision}", lambda out: build_bundle(source(network, precision), out, options)
        )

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
