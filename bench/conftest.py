"""What every benchmark can ask for: the models under test, a timer, and a place for its results.

def test_something(subject, timer, record):
    times = timer.race({"ours": ours, "theirs": theirs})    # after asserting that both give the same answer
    record("A table's title", {"Model": subject.name, **times})

Right answers are assertions. Times and their ratios are only reported, since they depend on the machine.
"""

from pathlib import Path

import pytest
from torch._inductor.runtime.benchmarking import benchmarker

from bench import tables
from bench.inputs import given_folder
from bench.sharing import SharedMachine, tuning_in_turn
from bench.subject import Subject
from bench.timing import Timer
from reid_fast.core.cuda import has_gpu
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.formats.run import Run
from reid_fast.runtime.backends.cuda import runner
from reid_fast.training.loop import train

TABLES = {}


def default_recipe():
    """The name and settings of what is trained when no --run is given.

    A GPU gets the full-size HFF, from scratch because its host may be offline. A CPU gets a short `edge`, with enough
    people held out to calibrate a gallery.
    """
    if has_gpu():
        return "hff-quick", ["model.pretrained=false", "model.height=256", "model.width=128", "model.last_stride=2"]
    return "edge", ["schedule.steps=200", "validation=0.3", "validations=1"]


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames:
        names = [Path(folder).name for folder in metafunc.config.getoption("reid_runs")] or [default_recipe()[0]]
        metafunc.parametrize("subject", range(len(names)), ids=names, indirect=True)


@pytest.fixture(scope="session")
def subjects(request, tmp_path_factory):
    """A `Subject` for each --run, or else for one run that is trained here."""
    data = request.config.getoption("reid_data")
    data = Path(data) if data else None
    runs = [Run.open(Path(folder)) for folder in request.config.getoption("reid_runs")]
    if not runs:
        name, settings = default_recipe()
        runs = [train(load_recipe(name, settings), data, tmp_path_factory.mktemp("run") / name)]
    kept = request.config.getoption("reid_keep")
    scratch = Path(kept) if kept else tmp_path_factory.mktemp("bundles")
    return [Subject(run, data, scratch / run.folder.name) for run in runs]


@pytest.fixture
def subject(request, subjects):
    """A test that takes this runs once for each of the subjects."""
    return subjects[request.param]


@pytest.fixture(scope="session")
def machine():
    """Every GPU benchmark takes this first, and calls its `wait_until_alone` before it times anything."""
    shared = SharedMachine()
    with pytest.MonkeyPatch.context() as patch:
        for owner, measurement in ((benchmarker, "benchmark_gpu"), (runner, "replay_time")):
            patch.setattr(owner, measurement, tuning_in_turn()(getattr(owner, measurement)))
        yield shared
    shared.leave()


@pytest.fixture
def timer(benchmark):
    return Timer(benchmark)


@pytest.fixture
def batches(request, full):
    default = "1,8,64" if full or has_gpu() else "1,8"
    return [int(batch) for batch in (request.config.getoption("reid_batches") or default).split(",")]


@pytest.fixture
def clips(request):
    """The folder of real clips that docs/benchmarks.md describes."""
    return given_folder(request, "clips")


@pytest.fixture
def full(request):
    """Whether --full asks for the largest sizes. A test or a case marked `full` runs only then."""
    return request.config.getoption("reid_full")


@pytest.fixture(scope="session")
def record():
    """Adds a row, a dict of columns, to the table with a title. It replaces stored rows with the same first cell."""

    def add(title, row):
        TABLES.setdefault(title, []).append(row)
        tables.save({title: TABLES[title]})  # at once, so that a run that is stopped keeps what it has measured

    return add


def pytest_terminal_summary(terminalreporter):
    if TABLES:
        for title, rows in TABLES.items():
            terminalreporter.section(title)
            terminalreporter.line(tables.markdown(rows))
        terminalreporter.line(f"\n{tables.machine()}\nSaved in {tables.FILE}")
