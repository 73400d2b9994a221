"""The `cpu` back end's choice between ONNX Runtime and OpenVINO."""

import importlib.util

import numpy as np
import pytest

import reid_fast
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends import build_engine
from reid_fast.runtime.backends.cpu import backend as cpu_choice
from reid_fast.runtime.backends.cpu import processor
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.parity import require_parity, stored_probes
from tests.helpers import each_network, python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")


@each_network
@pytest.mark.parametrize("name", cpu_choice.RUNTIMES)
def test_each_runtime_passes_parity_in_int8_whatever_the_batch(made, network, name):
    if name != cpu_choice.DEFAULT and not processor.has_vnni():
        pytest.skip("OpenVINO's int8 sums saturate without VNNI")
    bundle = Bundle.open(made.bundle(network, "int8"))
    engine = Engine(bundle, name, lambda graph: cpu_choice.RUNTIMES[name](bundle, graph), verify=False)
    assert all(check.passed for check in require_parity(engine, stored_probes(bundle), "int8"))
    probes = stored_probes(bundle)["generated"]
    alone = np.concatenate([engine.embed_pixels(one.images, one.modality) for one in probes.batches(1)])
    np.testing.assert_allclose(engine.embed_pixels(probes.images, probes.modality), alone, atol=2e-3)


def test_the_faster_of_those_that_pass_is_remembered(bundles, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bundle, image = Bundle.open(bundles["fp32"]), np.zeros((9, 9), np.uint8)
    assert cpu_choice.chosen_runtime(bundle, bundle.graphs[0]) == "ONNX Runtime"
    expected = reid_fast.load(bundle.folder, "cpu").embed(image)
    monkeypatch.setattr(cpu_choice, "time_per_image", lambda engine, seconds: 1 if engine.backend == "OpenVINO" else 2)
    assert build_engine(bundle, "cpu", stored_probes(bundle)).notes[0] == "model.onnx runs on OpenVINO."
    np.testing.assert_allclose(reid_fast.load(bundle.folder, "cpu").embed(image), expected, atol=1e-4)

    wrong = Bundle.open(bundles["fp16"])
    monkeypatch.setitem(cpu_choice.RUNTIMES, "OpenVINO", lambda *_: cpu_choice.CpuRunner.open(wrong, wrong.graphs[0]))
    monkeypatch.setitem(cpu_choice.TOLERANCES, "fp32", cpu_choice.TOLERANCES["fp32"]._replace(distance_error=1e-4))
    notes = build_engine(bundle, "cpu", stored_probes(bundle)).notes
    assert (notes[0], "OpenVINO graph is not used: Parity failed" in notes[2]) == (
        "model.onnx runs on ONNX Runtime.",
        True,
    )


def test_openvino_s_telemetry_is_never_loaded():
    code = (
        "import sys; from reid_fast.runtime.backends.cpu.openvino import import_openvino; import_openvino().Core();"
        "print([name for name in sys.modules if 'telemetry' in name])"
    )
    assert python("-c", code).stdout.strip() == "[]"
