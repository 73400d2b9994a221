import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import reid_fast
from reid_fast import ReidError
from reid_fast.export import fp16
from reid_fast.export.build import build_bundle
from reid_fast.kernels import nca
from reid_fast.models import folded
from reid_fast.runtime.backends import stored_probes
from reid_fast.runtime.bundle import GRAPH, REPORT, Bundle
from reid_fast.runtime.cuda import fold_bundle
from reid_fast.runtime.parity import Probes, compare
from tests.helpers import DEVICE, ROOT, lively_network, python, run_with


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_graph(bundles, precision):
    model = onnx.load(bundles[precision] / GRAPH)
    onnx.checker.check_model(model, full_check=True)
    images = model.graph.input[0].type.tensor_type
    assert images.elem_type == onnx.TensorProto.UINT8
    assert [d.dim_param or d.dim_value for d in images.shape.dim] == ["batch", 64, 32, 3]
    assert (model.ir_version, model.opset_import[0].version) == (10, 18)
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert {node.name.split("/")[0] for node in model.graph.node if node.op_type == "Tanh"} == {
        "layer1",
        "layer2",
    }
    matrices = {onnx.TensorProto.DataType.Name(t.data_type) for t in model.graph.initializer if len(t.dims) > 1}
    assert matrices == {"FLOAT16" if precision == "fp16" else "FLOAT"}


def test_a_bundle_holds_no_local_path(bundles, data):
    for content in contents(bundles["fp16"]).values():
        assert not any(text.encode() in content for text in (str(ROOT), str(data), "site-packages"))


def test_the_report_covers_both_modalities_and_real_rounding(bundles):
    checks = json.loads((bundles["fp16"] / REPORT).read_text())["checks"]
    errors = {(check["engine"], check["inputs"]): check["distance_error"] for check in checks}
    assert set(errors) == {(e, inputs) for e in ("cpu", "emulated fp16") for inputs in ("generated", "data set")}
    assert all(set(check["min_cosine"]) == {"visible", "infrared"} for check in checks)
    assert errors["emulated fp16", "generated"] > errors["cpu", "generated"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_broken_nca_fails_parity_and_the_earlier_bundle_stays(lively_run, bundles, tmp_path, monkeypatch, precision):
    out = shutil.copytree(bundles["fp32"], tmp_path / "bundle")
    monkeypatch.setattr(folded, "nca_split", lambda u, v, t, c, q: nca.nca_split(v, u, t, c, q))
    with pytest.raises(ReidError, match="Parity failed"):
        build_bundle(lively_run, out, precision, "cpu")
    assert contents(out) == contents(bundles["fp32"])
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_distances_catch_what_cosines_miss():
    rng = np.random.default_rng(0)
    want, got = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in 1 + 0.005 * rng.normal(size=(2, 8, 64)))
    result = compare(got, Probes(None, np.arange(8) % 2, want), "fp16", "cpu", "made-up")
    assert min(result.min_cosine.values()) > 0.9999
    assert not result.passed


@pytest.fixture(scope="module")
def overflowing_run(run, tmp_path_factory):
    """The first layer's hidden activations pass 65,504, though no weight and no result is unusual."""
    network = lively_network()
    mlp = network.layers[0].mlp
    with torch.no_grad():
        mlp.fc1.weight[:8] = 4e3 * torch.randn(8, 64).clamp(-3, 3)
        mlp.fc2.weight[:, :8] = 1e-4 * torch.randn(64, 8)
    return run_with(network, run, tmp_path_factory.mktemp("runs") / "overflowing")


def test_overflowing_operations_stay_in_fp32(overflowing_run, tmp_path):
    build_bundle(overflowing_run, tmp_path / "bundle", "fp16", "cpu")
    bundle = Bundle.open(tmp_path / "bundle")
    assert {node.split("/")[0] for node in bundle.manifest.fp32_nodes} == {"layer1"}
    assert len(bundle.manifest.fp32_nodes) < 12

    network, probes = fold_bundle(bundle).to(DEVICE), stored_probes(bundle)["generated"]
    types = [next(stage.parameters()).dtype for stage in network.stages.values()]
    assert types == [torch.float16, torch.float32, torch.float16, torch.float32]
    vectors = network(*(torch.from_numpy(x).to(DEVICE) for x in (probes.images, probes.modality)))
    assert compare(vectors.cpu().numpy(), probes, "fp16", "torch", "generated").passed


def test_emulation_exposes_an_overflow_that_was_missed(overflowing_run, tmp_path, monkeypatch):
    monkeypatch.setattr(fp16, "find_overflows", lambda *_: [])
    with pytest.raises(ReidError, match="Parity failed for emulated fp16"):
        build_bundle(overflowing_run, tmp_path / "bundle", "fp16", "cpu")
    assert list(tmp_path.iterdir()) == []


def test_a_bundle_is_rebuilt_in_place_from_its_own_weights(bundles, tmp_path):
    out = shutil.copytree(bundles["fp16"], tmp_path / "bundle")
    build_bundle(out, out, "fp32", "cpu")
    assert reid_fast.load(out, "cpu").precision == "fp32"
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_building_deletes_nothing_else(lively_run, bundles, tmp_path):
    out = shutil.copytree(bundles["fp32"], tmp_path / "bundle")
    (out / "notes.txt").write_text("mine")
    for target in (out, out / "notes.txt", lively_run):
        with pytest.raises(ReidError, match="another --out"):
            build_bundle(lively_run, target, "fp32", "cpu")
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_tensorrt_builder_through_tensorrt_rtx(bundles, precision):
    pytest.importorskip("tensorrt_rtx")
    result = python("-m", "tests.build_with_rtx", bundles[precision])
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-1]) > (bundles[precision] / GRAPH).stat().st_size / 2
