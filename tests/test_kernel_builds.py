import json
import re

import pytest

from tests.helpers import ROOT, python

pytest.importorskip("triton")


def test_every_kernel_compiles_for_orin_and_h100_without_spills():
    result = python("-m", "tests.compile_kernels", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    builds = [json.loads(line) for line in result.stdout.splitlines()]
    defined = {
        f"reid_fast.kernels.{path.stem}.{name}"
        for path in (ROOT / "reid_fast" / "kernels").glob("*.py")
        for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
    }
    assert {(build["kernel"], build["chip"]) for build in builds} == {(k, chip) for k in defined for chip in (87, 90)}
    assert [build for build in builds if build["stack"] or build["local"]] == []
    assert max(build["shared"] for build in builds) <= 99 * 1024  # the most that any Ampere or later GPU allows
