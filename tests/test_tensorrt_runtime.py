"""The `tensorrt` back end's own logic, on the real cuda-bindings over the stand-ins in tests/standin.

None of this shows that an engine runs on a GPU; the tests marked `gpu` do.
"""

import json
import os
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from reid_fast.onboard.detection.thermal import draw_figure
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY
from tests.helpers import ROOT, python, unpack_bundle

pytest.importorskip("cuda.bindings")
pytest.importorskip("triton")


@pytest.fixture
def on_standin(standin, tmp_path):
    def call(*arguments, **variables):
        result = python(*arguments, **standin | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | variables)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return call


@pytest.fixture
def without_kernels(made, tmp_path):
    """A bundle as it is built where Triton is missing. The stand-in opens it quickly, having no kernel to interpret."""
    bundle = shutil.copytree(made.bundle("edge", "fp32"), tmp_path / "bundle", ignore=shutil.ignore_patterns("kernels"))
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"] = {name: file for name, file in manifest["files"].items() if not name.startswith("kernels/")}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    return bundle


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
    used = on_standin(ROOT / "tests" / "standin" / "embed.py", bundle, "cuda-bindings")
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


@pytest.mark.full
@pytest.mark.skipif("REID_PYCUDA" not in os.environ, reason="make test ARGS=--full compiles pycuda")
def test_the_pycuda_adapter(on_standin, standin, made):
    bundle = made.bundle("edge", "fp32")
    assert json.loads(on_standin(*check(bundle)).stdout)["passed"]
    path = os.pathsep.join([standin["PYTHONPATH"], os.environ["REID_PYCUDA"]])
    result = on_standin(ROOT / "tests" / "standin" / "embed.py", bundle, "pycuda", PYTHONPATH=path)
    assert (result.returncode, "PyCUDA" in result.stderr) == (0, False), result.stderr


def test_a_bundle_without_kernels_has_its_frames_cropped_on_the_cpu(on_standin, without_kernels):
    """Those on the GPU too. Its cache cannot be written either, so the engine lasts for one process."""
    code = """if True:
        import pathlib, sys, types, numpy, reid_fast
        from reid_fast.formats.bundle import Bundle
        from reid_fast.runtime.backends import BACKENDS
        from reid_fast.runtime.check import check_bundle

        print(check_bundle(Bundle.open(pathlib.Path(sys.argv[1])), "tensorrt", [1], 0).notes)
        view = numpy.random.default_rng(0).integers(256, size=(90, 120, 3), dtype="u1")[5:, ::2, ::-1]
        on_device = types.SimpleNamespace(__cuda_array_interface__=view.__array_interface__)
        got = reid_fast.load(sys.argv[1], "tensorrt").embed_boxes(on_device, [(3, 4, 50, 80)], "visible")
        want = reid_fast.load(sys.argv[1], "cpu").embed_boxes(view, [(3, 4, 50, 80)], "visible")
        assert numpy.allclose(got, want, atol=1e-4)
        assert BACKENDS["tensorrt"].uploader(reid_fast.load(sys.argv[1], "cpu")).upload(view) is view
    """
    result = on_standin("-c", code, without_kernels, XDG_CACHE_HOME=str(without_kernels / "manifest.json"))
    assert "kept the plain graph" in result.stdout
    assert "plugins" not in result.stdout  # the edge network has nothing for them to replace


def test_a_bundle_of_0_1_0_which_lacks_the_16_bit_kernel_still_runs(on_standin, tmp_path):
    bundle, _ = unpack_bundle("0.1.0-hff-fp16", tmp_path)
    result = on_standin(*check(bundle))
    report = json.loads(result.stdout)
    assert (report["passed"], report["backend"], len(report["parity"])) == (True, "tensorrt", 3)
    assert "so the CPU crops" in result.stderr


# It finds one person, and has a product for fp16 to speed up.
DETECTOR = """
<ir_version: 10, opset_import: ["": 19],
 metadata_props: ["task": "detect", "end2end": "True", "names": "{0: 'person'}"]>
detector (float[1, 3, 64, 64] images) => (float[1, 1, 6] output0)
<float[1, 3, 1, 1] weight = {0, 0, 0}, float[1, 1, 6] person = {10, 5, 30, 60, 0.9, 0}>
{
    features = Conv(images, weight)
    nothing = ReduceMax<keepdims = 0>(features)
    output0 = Add(person, nothing)
}
"""


def test_check_gallery_and_track_never_import_onnx_runtime(on_standin, without_kernels, tmp_path):
    """On a Jetson with cores turned off, that import aborts the process."""

    def command(*arguments):
        result = on_standin("-m", "reid_fast", *arguments, STANDIN_NO_ONNXRUNTIME="1")
        assert result.returncode == 0, result.stderr
        return result

    bundle, frames, gallery = without_kernels, tmp_path / "frames", tmp_path / "team.db"
    onnx.save(onnx.parser.parse_model(DETECTOR), tmp_path / "d.onnx")
    frames.mkdir()
    for number in range(18):
        Image.fromarray(np.full((64, 64), 90, np.uint8)).save(frames / f"{number + 1}.png")
    assert json.loads(command(*check(bundle)[2:]).stdout)["backend"] == "tensorrt"
    command("gallery", "add", gallery, "ann", frames / "1.png", "--model", bundle, "--modality", "infrared")
    track = "track", bundle, frames, "--modality", "infrared", "--gallery", gallery, "--detector", tmp_path / "d.onnx"
    first, second = command(*track), command(*track)
    (found,) = json.loads(second.stdout.splitlines()[-1])["tracks"]
    assert (found["box"], found["nearest"]) == ([10, 5, 30, 60], "ann")
    assert all(f"Detector: The {precision} graph takes" in first.stderr for precision in ("fp32", "fp16"))
    assert "Building" not in second.stderr
    assert "Detector: " not in second.stderr


# Its one person moves with the mean of each colour, and would be far off if two were swapped or the padding were wrong.
COLOUR_DETECTOR = """
<ir_version: 10, opset_import: ["": 19],
 metadata_props: ["task": "detect", "end2end": "True", "names": "{0: 'person'}"]>
detector (float[1, 3, 32, 32] images) => (float[1, 1, 6] output0)
<int64[2] sides = {2, 3}, int64[4] picked = {0, 1, 2, 0}, float[4] reach = {8, 8, 16, 12},
 float[4] corners = {0, 0, 14, 10}, float[1, 2] score_and_class = {0.9, 0}, int64[1] first = {0}>
{
    colours = ReduceMean<keepdims = 0>(images, sides)
    spread = Gather<axis = 1>(colours, picked)
    moves = Mul(spread, reach)
    box = Add(corners, moves)
    row = Concat<axis = 1>(box, score_and_class)
    output0 = Unsqueeze(row, first)
}
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("modality", "detector"), [("visible", "exported"), ("infrared", "exported"), ("infrared", "built-in")]
)
def test_track_uploads_a_frame_once_and_finds_the_cpu_s_boxes(on_standin, cli, bundles, tmp_path, modality, detector):
    picture = np.random.default_rng(0).integers(50, 60, size=(90, 150), dtype=np.uint8)
    draw_figure(picture, x=60, y=45, height=40, level=230)
    frame = picture if modality == "infrared" else (picture[..., None] * [1, 0.6, 0.1]).astype(np.uint8)
    (tmp_path / "frames").mkdir()
    for number in range(1, 5):
        Image.fromarray(np.roll(frame, number, axis=1)).save(tmp_path / "frames" / f"{number}.png")
    onnx.save(onnx.parser.parse_model(COLOUR_DETECTOR), tmp_path / "d.onnx")
    options = ["--modality", modality, *(["--detector", tmp_path / "d.onnx"] if detector == "exported" else [])]
    arguments = bundles["fp32"], tmp_path / "frames", *options, "--backend"

    assert on_standin(*check(bundles["fp32"])).returncode == 0
    on_gpu = on_standin(ROOT / "tests" / "standin" / "track.py", *arguments, "tensorrt")
    (got,), (expected,) = (
        json.loads(output.splitlines()[-1])["tracks"] for output in (on_gpu.stdout, cli("track", *arguments, "cpu").out)
    )
    np.testing.assert_allclose(got["box"], expected["box"], atol=0.5)
    assert "wrongly" not in on_gpu.stderr
    *_, third, fourth = (json.loads(line[5:]) for line in on_gpu.stderr.splitlines() if line.startswith("GPU: "))
    assert fourth["kernels"] == ["crop_u8", "detector_input_fp32"]
    assert frame.nbytes < fourth["bytes"] < frame.nbytes + 3200  # the rest is the tables of levels, and the box
    assert fourth["allocations"] == third["allocations"]
