import json
import re

import pytest

from tests.helpers import ROOT, python

pytest.importorskip("triton")


@pytest.mark.parametrize("chip", [87, pytest.param(90, marks=pytest.mark.full)], ids=["orin", "h100"])
def test_every_kernel_compiles_without_spills(chip, request):
    cases = "all" if request.config.getoption("reid_full") else "fp16"
    result = python("-m", "tests.compile_kernels", chip, cases, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    builds = [json.loads(line) for line in result.stdout.splitlines()]
    defined = {
        f"reid_fast.kernels.{path.stem}.{name}"
        for path in (ROOT / "reid_fast" / "kernels").glob("*.py")
        for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
    }
    assert {build["kernel"] for build in builds} == defined
    assert [build for build in builds if build["stack"] or build["local"]] == []
    assert max(build["shared"] for build in builds) <= 99 * 1024  # the most that any Ampere or later GPU allows


@pytest.mark.parametrize("network", ["hff", "edge", pytest.param("tfcnet", marks=pytest.mark.full)])
def test_the_cuda_back_end_does_its_slow_work_as_it_opens_and_only_once(made, network, tmp_path):
    arguments = "-m", "tests.on_fake_cuda", made.bundle(network, "fp16"), network
    result = python(*arguments, TRITON_INTERPRET="0", XDG_CACHE_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {"_crop_kernel", "_stretch_kernel", "_stem_kernel", "_conv_kernel"} <= set(report["kernels"])
    assert report["opened"]["recordings"] == 4  # batches of 1, 2, 4 and 8
    assert report["opened"]["trials"] > 20
    assert report["used"] == report["opened"]
    assert report["opened again"] == report["opened"] | {"trials": 0}
    assert report["loss on"] == (None if network == "tfcnet" else "cuda:0")
