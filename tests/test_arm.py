"""The drone's install, from a wheel, on an emulated Jetson Orin. `make test-arm` creates it and runs these tests."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

import reid_fast
from reid_fast.data.layouts import read_dataset
from tests.doubles import constant_detector
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif("REID_ARM_ENV" not in os.environ, reason="make test-arm provides the emulated Orin")
each_power_mode = pytest.mark.parametrize("mode", ["all-cores", "cores-off"])


@pytest.fixture
def orin(tmp_path):
    """Runs the emulated Python in a power mode, away from the checkout and with an empty cache."""

    def run(mode, *arguments):
        command = [ROOT / os.environ["REID_ARM_ENV"] / "bin" / f"python-{mode}", *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def command(orin):
    def run(mode, *arguments):
        result = orin(mode, "-m", "reid_fast", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_the_install_is_what_a_jetson_gets(orin):
    script = """if True:
        import importlib.metadata, json, os, platform, sys
        packages = [package.metadata["Name"].replace("_", "-") for package in importlib.metadata.distributions()]
        print(json.dumps([[platform.machine(), *sys.version_info[:2], os.cpu_count()], packages]))
    """
    machine, packages = json.loads(orin("cores-off", "-c", script).stdout)
    assert machine == ["aarch64", 3, 10, 4]
    assert {"cuda-bindings", "onnx-graphsurgeon", "reid-fast"} <= set(packages)
    assert not [name for name in packages if name.startswith(("tensorrt", "torch", "triton", "spectral"))]


def test_onnx_runtime_alone_aborts_with_cores_off(orin):
    """As on a real Orin. Without this, the tests with cores off would show nothing."""
    assert orin("cores-off", "-c", "import onnxruntime").returncode == -signal.SIGABRT


def test_where_onnx_runtime_cannot_be_kept_from_aborting_the_remedy_is_given(made, orin):
    result = orin("cores-off-with-a-gap", "-m", "reid_fast", "check", made.bundle("edge", "int8"))
    assert (result.returncode, "sudo nvpmodel" in result.stderr) == (1, True), result.stderr


@each_power_mode
def test_check(made, command, mode):
    report = json.loads(command(mode, "check", made.bundle("edge", "int8"), "--batch", 1, "--seconds", 0, "--json"))
    assert (report["passed"], report["backend"], report["precision"]) == (True, "cpu", "int8")


@each_power_mode
def test_enrol_and_track(made, data, command, tmp_path, mode):
    bundle = made.bundle("edge", "int8")
    crops = {sample.identity: sample.path for sample in read_dataset(data).train if sample.modality == "visible"}
    ann, bob = list(crops.values())[:2]
    model = reid_fast.load(bundle, "cpu")
    with reid_fast.Gallery(tmp_path / "team.db", model) as gallery:
        gallery.add("bob", model.embed([bob], "visible"), "visible")

    command(mode, "gallery", "add", "team.db", "ann", ann, "--model", bundle, "--modality", "visible")
    with reid_fast.Gallery(tmp_path / "team.db", model) as gallery:
        (best, _), *_ = gallery.search(model.embed([ann], "visible"), "visible", k=2)
    assert (best.name, best.score) == ("ann", pytest.approx(1, abs=0.01))  # as this machine embeds her

    box = [80, 64, 144, 192]
    frame = Image.new("RGB", (384, 256), "grey")
    frame.paste(Image.open(ann).resize((64, 128)), box)
    (tmp_path / "frames").mkdir()
    for number in range(1, 7):
        frame.save(tmp_path / "frames" / f"{number}.png")
    end_to_end_yolo = np.zeros((300, 6))
    end_to_end_yolo[0] = [*np.divide(box, 4), 0.9, 0]  # the detector's input is a quarter of the frame's size
    detector = constant_detector(tmp_path / "detector.onnx", [end_to_end_yolo])
    options = "--modality", "visible", "--detector", detector, "--gallery", "team.db", "--video", "out.mp4"
    frames = [json.loads(line) for line in command(mode, "track", bundle, "frames", *options).splitlines()]
    (track,) = frames[-1]["tracks"]
    assert (len(frames), track["box"], track["nearest"]) == (6, pytest.approx(box, abs=1), "ann")
    assert (tmp_path / "out.mp4").stat().st_size > 1000
