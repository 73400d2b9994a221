"""The models under test, and the record of results."""

from pathlib import Path

import pytest

from bench import tables
from bench.subject import Subject
from reid_fast.core.cuda import has_gpu
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.formats.run import Run
from reid_fast.training.loop import train

TABLES = {}


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames:
        names = [Path(folder).name for folder in metafunc.config.getoption("reid_runs")] or ["hff-quick"]
        metafunc.parametrize("subject", range(len(names)), ids=names, indirect=True)


@pytest.fixture(scope="session")
def subjects(request, tmp_path_factory):
    """Each --run, or else hff-quick trained here. A GPU host may be offline, so there it starts from scratch."""
    data = request.config.getoption("reid_data")
    data = Path(data) if data else None
    runs = [Run.open(Path(folder)) for folder in request.config.getoption("reid_runs")]
    if not runs:
        full_size = ["model.pretrained=false", "model.height=256", "model.width=128", "model.last_stride=2"]
        settings = full_size if has_gpu() else [] if data else ["schedule.steps=60", "validations=1"]
        runs = [train(load_recipe("hff-quick", settings), data, tmp_path_factory.mktemp("run") / "hff-quick")]
    return [Subject(run, data, tmp_path_factory.mktemp("bundles")) for run in runs]


@pytest.fixture
def subject(request, subjects):
    return subjects[request.param]


@pytest.fixture
def clips(request):
    """The folder of real clips that docs/benchmarks.md describes."""
    if not request.config.getoption("reid_clips"):
        pytest.skip("needs --clips")
    return Path(request.config.getoption("reid_clips"))


@pytest.fixture(scope="session")
def record():
    """Adds a row to a table. Its first column says which earlier rows of that table it replaces."""
    return lambda table, row: TABLES.setdefault(table, []).append(row)


def pytest_terminal_summary(terminalreporter):
    if TABLES:
        for title, rows in TABLES.items():
            terminalreporter.section(title)
            terminalreporter.line(tables.markdown(rows))
        tables.save(TABLES)
        terminalreporter.line(f"\n{tables.machine()}\nSaved in {tables.FILE}")
