"""The `tensorrt` back end's own logic, on the real cuda-bindings over the stand-ins in tests/standin.

None of this shows that an engine runs on a GPU; the tests marked `gpu` do.
"""

import json
import shutil

import pytest

from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY
from tests.helpers import ROOT, python

pytest.importorskip("cuda.bindings")
pytest.importorskip("triton")


@pytest.fixture
def on_standin(standin, tmp_path):
    def call(*arguments, **variables):
        result = python(*arguments, **standin | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | variables)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return call


def check(bundle):
    return "-m", "reid_fast", "check", bundle, "--seconds", 0, "--batch", 1, "--json"


def test_an_engine_from_missing_to_built_to_stale_to_damaged(on_standin, bundles, data, tmp_path):
    bundle = bundles["fp32"]
    evaluate = "-m", "reid_fast", "evaluate", bundle, "--data", data, "--json"
    assert "No TensorRT engine has been built" in on_standin(*evaluate, "--backend", "tensorrt").stderr
    passed_over = on_standin(*evaluate)
    assert (json.loads(passed_over.stdout)["backend"], "Run: reid-fast check" in passed_over.stderr) == ("cpu", True)

    report = json.loads(on_standin(*check(bundle)).stdout)
    assert [parity["engine"] for parity in report["parity"]] == ["tensorrt", "tensorrt crops", "tensorrt 16-bit crops"]
    assert "kept the plain graph" in report["notes"][0]
    assert "The plugins graph is not used" in report["notes"][2]
    used = on_standin(ROOT / "tests" / "standin" / "embed.py", bundle)
    assert (used.returncode, "Building" in used.stderr) == (0, False)

    strictly = *evaluate, "--backend", "tensorrt"
    assert "stale: it is for Stand-in (sm_87), TensorRT 10.3.0" in on_standin(*strictly, STANDIN_ARCH="90").stderr
    assert "and this is Stand-in (sm_87), TensorRT 11.1" in on_standin(*strictly, STANDIN_VERSION="11.1").stderr
    assert "too little memory" in on_standin(*strictly, STANDIN_MEMORY="5000").stderr
    assert "Parity failed" in on_standin(*strictly, STANDIN_ERROR="0.05").stderr
    (plan,) = (tmp_path / "cache").rglob("engine.plan")
    plan.write_bytes(plan.read_bytes()[:-9])
    assert "engine.plan is missing or damaged. Run: reid-fast check" in on_standin(*strictly).stderr


def test_an_engine_that_fails_parity_is_not_cached(on_standin, bundles, tmp_path):
    result = on_standin(*check(bundles["fp32"]), STANDIN_ERROR="0.05")
    assert (result.returncode, json.loads(result.stdout)["passed"]) == (1, False)
    assert "Parity failed" in result.stderr
    assert not list((tmp_path / "cache").rglob("engine.plan"))


def test_a_plugin_build_that_aborts_leaves_the_plain_engine(on_standin, standin, made, tmp_path):
    library = shutil.copy(f"{standin['LD_LIBRARY_PATH']}/libcuda.so.1", tmp_path / LIBRARY)
    arguments = [str(x) for x in (*check(made.bundle("tfcnet", "fp16"))[2:], "--modality", "infrared")]
    code = (
        "import pathlib, sys; from reid_fast.runtime.backends.tensorrt import backend; from reid_fast.cli import main;"
        f"backend.compile_plugins = lambda *_: pathlib.Path('{library}'); sys.argv[1:] = {arguments}; main()"
    )
    report = json.loads(on_standin("-c", code).stdout)
    assert (report["passed"], report["backend"]) == (True, "tensorrt")
    assert "infrared.onnx on Stand-in" in report["notes"][0]
    assert "its build ended with status -6" in report["notes"][2]
