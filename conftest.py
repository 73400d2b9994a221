"""Options and markers that tests/ and bench/ share."""

import os

import pytest

from reid_fast.core.cuda import has_gpu

if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined


def pytest_addoption(parser):
    group = parser.getgroup("reid-fast")
    group.addoption("--benchmark", action="store_true", dest="reid_benchmark", help="run the benchmarks in bench/")
    group.addoption("--data", dest="reid_data", help="data set to benchmark on (default: the run's, or generated)")
    group.addoption(
        "--run", action="append", default=[], dest="reid_runs", help="a run to benchmark (default: train one briefly)"
    )
    group.addoption(
        "--bundle", action="append", default=[], dest="reid_bundles", help="a bundle whose names to benchmark"
    )
    group.addoption("--clips", dest="reid_clips", help="folder of the real clips for the tracking benchmarks")
    group.addoption("--pairs", dest="reid_pairs", help="M3SVD's Video/test folder, for the two-camera benchmark")
    group.addoption("--models", dest="reid_models", help="folder of other people's ONNX models, to import")
    group.addoption("--unseen", dest="reid_unseen", help="a second data set, from other cameras, to score them on")
    group.addoption("--thermal", dest="reid_thermal", help="a data set of thermal tracks, to score the starter on")
    group.addoption("--frames", dest="reid_frames", help="the folder that scripts/thermal_set.py wrote")
    group.addoption("--batches", dest="reid_batches", help="batch sizes at which to time engines, such as 1,8,64")
    group.addoption("--keep", dest="reid_keep", help="a folder in which built models outlast a benchmark")
    group.addoption("--full", action="store_true", dest="reid_full", help="the slowest tests and largest sizes too")
    group.addoption("--require-gpu", action="store_true", help="fail where there is no GPU, rather than skip")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError("No NVIDIA GPU or driver was found.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.path.is_relative_to(item.config.rootpath / "bench") and not item.config.getoption("reid_benchmark"):
        pytest.skip("needs --benchmark")
    if item.get_closest_marker("full") and not item.config.getoption("reid_full"):
        pytest.skip("needs --full")
