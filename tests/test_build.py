import json
import shutil
from collections import defaultdict

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch

import reid_fast
from reid_fast import ReidError
from reid_fast.export import fp16, int8, portable
from reid_fast.export.build import Options, build_bundle
from reid_fast.export.precisions import GraphWriter
from reid_fast.export.probes import generated_probes
from reid_fast.export.trace import export_graph
from reid_fast.formats.bundle import REPORT, Bundle
from reid_fast.kernels import nca
from reid_fast.models.trained import Reference
from reid_fast.runtime.backends.cpu.backend import ONNX_RUNTIME, RUNTIMES
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cuda.runner import fold_bundle
from reid_fast.runtime.parity import Probes, compare, stored_probes
from tests.helpers import DEVICE, ROOT, each_network, lively_network, run_with, through_rtx

GRAPH = "model.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_graph(bundles, precision):
    model = onnx.load(bundles[precision] / GRAPH)
    onnx.checker.check_model(model, full_check=True)
    images = model.graph.input[0].type.tensor_type
    assert images.elem_type == onnx.TensorProto.UINT8
    assert [d.dim_param or d.dim_value for d in images.shape.dim] == ["batch", 64, 32, 3]
    assert (model.ir_version, model.opset_import[0].version) == (10, 19)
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


def test_every_file_is_as_readable_as_the_user_s_others(bundles, run):
    assert len({path.stat().st_mode for path in (*bundles["fp16"].glob("*.*"), *run.glob("[!.]*"))}) == 1


def test_the_report_covers_both_modalities_and_real_rounding(bundles):
    checks = json.loads((bundles["fp16"] / REPORT).read_text())["checks"]
    errors = {(check["engine"], check["inputs"]): check["distance_error"] for check in checks}
    assert set(errors) == {(e, inputs) for e in ("cpu", "emulated fp16") for inputs in ("generated", "data set")}
    assert all(set(check["min_cosine"]) == {"visible", "infrared"} for check in checks)
    # The report's "cpu" is whichever runtime was fastest, which may be bf16, so the yardstick is run here in fp32.
    bundle = Bundle.open(bundles["fp16"])
    probes = stored_probes(bundle)["generated"]
    unrounded = RUNTIMES[ONNX_RUNTIME](bundle, bundle.graphs[0]).run(probes.images, probes.modality)
    assert errors["emulated fp16", "generated"] > compare(unrounded, probes, "fp16", "cpu", "generated").distance_error


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_broken_nca_fails_parity_and_the_earlier_bundle_stays(lively_run, bundles, tmp_path, monkeypatch, precision):
    out = shutil.copytree(bundles["fp32"], tmp_path / "bundle")
    swapped = portable.PLAIN._replace(nca=lambda u, v, t, c, q: nca.nca_split(v, u, t, c, q))
    monkeypatch.setattr(portable, "PLAIN", swapped)
    with pytest.raises(ReidError, match="Parity failed"):
        build_bundle(lively_run, out, Options(precision, "cpu", overwrite=True))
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
    build_bundle(overflowing_run, tmp_path / "bundle", Options("fp16", "cpu"))
    bundle = Bundle.open(tmp_path / "bundle")
    assert bundle.graphs[0].fp32_stages == {"layer1"}
    assert len(bundle.graphs[0].fp32_nodes) < 12

    network, probes = fold_bundle(bundle, bundle.graphs[0]).to(DEVICE), stored_probes(bundle)["generated"]
    types = [next(stage.parameters()).dtype for stage in network.stages.values()]
    assert types == [torch.float16, torch.float32, torch.float16, torch.float32]
    vectors = network(*(torch.from_numpy(x).to(DEVICE) for x in (probes.images, probes.modality)))
    assert compare(vectors.cpu().numpy(), probes, "fp16", "torch", "generated").passed


def test_a_layer_norm_whose_variance_would_overflow_stays_in_fp32(tmp_path):
    """Tokens of about 400 fit into fp16 easily, and their squares do not."""
    network = lively_network()
    with torch.no_grad():
        network.position[..., :2] += torch.tensor([400.0, -400.0])
    graph = export_graph(network, "visible")
    probes = generated_probes(Reference(network, ["visible"]), extremes=True)
    written = GraphWriter(tmp_path, "fp16", [probes]).write(graph, "model", ("visible",))
    model = onnx.load(tmp_path / written.file)
    types = {x.name: x.type.tensor_type.elem_type for x in model.graph.value_info}
    norms = [node for node in model.graph.node if node.op_type == "LayerNormalization"]
    assert [types[node.input[0]] for node in norms] == [onnx.TensorProto.FLOAT] * 5
    assert written.fp32_stages == set()  # so the plugins and the cuda back end keep their fp16


def test_emulation_exposes_an_overflow_that_was_missed(overflowing_run, tmp_path, monkeypatch):
    monkeypatch.setattr(fp16, "find_overflows", lambda *_: [])
    with pytest.raises(ReidError, match="Parity failed for emulated fp16"):
        build_bundle(overflowing_run, tmp_path / "bundle", Options("fp16", "cpu"))
    assert list(tmp_path.iterdir()) == []


def test_an_earlier_bundle_is_replaced_by_one_from_another_bundles_weights(bundles, tmp_path):
    out = shutil.copytree(bundles["fp16"], tmp_path / "bundle")
    build_bundle(bundles["fp16"], out, Options("fp32", "cpu", overwrite=True))
    assert reid_fast.load(out, "cpu").precision == "fp32"
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_building_deletes_nothing_else(lively_run, bundles, tmp_path):
    out = shutil.copytree(bundles["fp32"], tmp_path / "bundle")
    (out / "notes.txt").write_text("mine")
    for target in (out, out / "notes.txt", lively_run):
        with pytest.raises(ReidError, match="another --out"):
            build_bundle(lively_run, target, Options("fp32", "cpu", overwrite=True))
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.full
def test_batches_are_split_by_the_memory_budget(made, tmp_path):
    build_bundle(made.lively_run("tfcnet"), tmp_path / "bundle", Options(backend="cpu", memory=3))
    assert 1 <= reid_fast.load(tmp_path / "bundle", "cpu").max_batch < 8


@each_network
def test_the_int8_graph_is_what_tensorrt_asks_for(made, network):
    bundle = Bundle.open(made.bundle(network, "int8"))
    model = onnx.load(bundle.file(bundle.graphs[0].file))
    onnx.checker.check_model(model, full_check=True)
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    pairs = [node for node in model.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    assert len(pairs) > 20
    for node in pairs:
        scale, zero = values[node.input[1]], values[node.input[2]]
        assert (scale > 0).all()
        assert (zero.dtype, zero.any()) == (np.int8, False)


def test_both_kinds_of_shortcut_reach_their_sum_in_int8(made):
    """With no layer left out, as which ones a tiny run leaves out varies with its rounding."""
    graph = export_graph(reid_fast.load(made.run("edge"), "cpu").network, "visible")
    int8.quantise_for_tensorrt(graph, defaultdict(lambda: (0.0, 1.0)), sensitive=())
    shortcuts = [node.i(1) for node in graph.nodes if node.name.startswith("backbone/Add")]
    assert {shortcut.op for shortcut in shortcuts} == {"DequantizeLinear"}
    assert {shortcut.i().i().op for shortcut in shortcuts} == {"Conv", "MaxPool"}


def test_a_bundle_s_shortcut_stays_in_floats_only_beside_a_layer_that_was_left_out(made):
    bundle = Bundle.open(made.bundle("edge", "int8"))
    nodes, left_out = onnx.load(bundle.file("model.onnx")).graph.node, bundle.graphs[0].float_layers
    producer = {node.output[0]: node for node in nodes}
    sums = [[producer[name] for name in node.input] for node in nodes if node.name.startswith("backbone/Add")]
    assert sums
    for main, shortcut in sums:
        assert shortcut.op_type != "Conv" or {main.name, shortcut.name} & set(left_out)


def test_rounding_keeps_each_filter_s_sum_and_moves_no_weight_by_a_whole_step():
    weight = np.random.default_rng(0).normal(0, 20, (6, 5, 3, 3)).astype(np.float32)
    rounded = int8._rounded(weight)
    assert (rounded == np.rint(rounded)).all()
    assert np.abs(rounded - weight).max() < 1
    assert np.abs((rounded - weight).sum(axis=(2, 3))).max() <= 0.5 + 1e-4


def test_edge_s_stem_and_the_layer_that_reads_it_are_in_int8_on_a_cpu(made, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "BUDGET", 0)  # so that every layer counts as sensitive
    model = reid_fast.load(made.source("edge", "int8"), "cpu")
    writer = GraphWriter(tmp_path, "int8", [generated_probes(model, extremes=False)], quantises_stem=True)
    written = writer.write(export_graph(model.network, "visible"), "model", model.modalities)
    graph = gs.import_onnx(onnx.load(tmp_path / written.cpu_file))
    stem, second, *others = (node for node in graph.nodes if node.op == "Conv")
    rounding = stem.i(0).i(), stem.i(1), stem.o().o(), second.i(0), second.i(1)
    assert {node.op for node in rounding} == {"QuantizeLinear", "DequantizeLinear"}
    assert all(isinstance(node.inputs[1], gs.Constant) for node in others)
    assert "Sub" not in {node.op for node in graph.nodes}


def test_a_sensitive_layer_is_found_and_left_in_floating_point(made, tmp_path, monkeypatch):
    """One hidden unit is made huge and given no say, so a shared scale would wipe out the rest."""
    network = reid_fast.load(made.source("hff", "int8"), "cpu").network
    with torch.no_grad():
        mlp = network.layers[0].mlp
        mlp.fc2.weight *= 300
        mlp.fc1.bias[0], mlp.fc2.weight[:, 0] = 3000, 0
    run = run_with(network, made.run("hff"), tmp_path / "run")
    build_bundle(run, tmp_path / "bundle", Options("int8", "cpu"))
    assert "layer1" in {name.split("/")[0] for name in Bundle.open(tmp_path / "bundle").graphs[0].float_layers}
    monkeypatch.setattr(int8, "BUDGET", np.inf)
    with pytest.raises(ReidError, match="Parity failed"):
        build_bundle(run, tmp_path / "other", Options("int8", "cpu"))


def test_int8_asks_for_training_images(bundles, tmp_path):
    with pytest.raises(ReidError, match="--data"):
        build_bundle(bundles["fp32"], tmp_path / "bundle", Options("int8", "cpu"))


@each_network
def test_the_tensorrt_builder_through_tensorrt_rtx(made, network):
    built = [Bundle.open(made.bundle(network, precision)) for precision in ("fp32", "fp16", "int8")]
    graphs = [bundle.file(bundle.graphs[0].file) for bundle in built]
    for size, graph in zip(through_rtx(*graphs), graphs, strict=True):
        assert size > graph.stat().st_size / 4


def test_deepstream_gets_an_fp16_graph_with_fp32_ends_and_a_block_that_describes_it(lively_run, tmp_path):
    yaml = pytest.importorskip("yaml")
    build_bundle(lively_run, tmp_path / "bundle", Options("fp16", "cpu", deepstream=True))
    block = yaml.safe_load((tmp_path / "bundle" / "deepstream" / "infrared.yml").read_text())["ReID"]
    assert block["networkMode"] == 1
    assert block["modelEngineFile"] == "bundle/deepstream/infrared.onnx_b64_gpu0_fp16.engine"
    graph = onnx.load(tmp_path / block["onnxFile"]).graph
    assert {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)} == {onnx.TensorProto.FLOAT}
    assert {x.data_type for x in graph.initializer if len(x.dims) == 4} == {onnx.TensorProto.FLOAT16}

    probes = stored_probes(Bundle.open(tmp_path / "bundle"), ["infrared"])["generated"]
    fed = block["netScaleFactor"] * (probes.images - block["offsets"]).transpose(0, 3, 1, 2).astype(np.float32)
    vectors = OnnxRuntimeSession(str(tmp_path / block["onnxFile"])).run({"images": fed})["embeddings"]
    assert (list(fed.shape[1:]), vectors.shape[1]) == (block["inferDims"], block["reidFeatureSize"])
    assert (vectors * probes.embeddings).sum(axis=1).min() > 0.999
    assert through_rtx(tmp_path / block["onnxFile"])
