import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

from reid_fast.cli import main
from reid_fast.data.generated import write_generated
from reid_fast.export.build import build_bundle
from reid_fast.training.loop import train
from tests.helpers import lively_network, run_with, tiny_recipe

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
def run(data, tmp_path_factory):
    return train(tiny_recipe(), data, tmp_path_factory.mktemp("runs") / "tiny").folder


@pytest.fixture(scope="session")
def lively_run(run, tmp_path_factory):
    return run_with(lively_network(), run, tmp_path_factory.mktemp("runs") / "lively")


@pytest.fixture(scope="session")
def bundles(lively_run, tmp_path_factory):
    folders = {precision: tmp_path_factory.mktemp("bundles") / precision for precision in ("fp32", "fp16")}
    for precision, folder in folders.items():
        build_bundle(lively_run, folder, precision, "cpu", max_batch=8)
    return folders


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
