"""The `cpu` back end's choice between ONNX Runtime and OpenVINO."""

import importlib.util
import os
import sys

import numpy as np
import pytest

import reid_fast
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends.cpu import backend as cpu
from reid_fast.runtime.backends.cpu import compiled_models, onnx_runtime, processor
from reid_fast.runtime.backends.cpu.bf16 import rounded_keeping_sums
from reid_fast.runtime.backends.cpu.openvino import OpenVinoSession
from reid_fast.runtime.engine import Engine
from reid_fast.runtime.load import build_engine
from reid_fast.runtime.parity import require_parity, stored_probes
from tests.helpers import each_network, python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")


@each_network
@pytest.mark.parametrize("name", cpu.RUNTIMES)
def test_each_runtime_passes_parity_in_int8_whatever_the_batch(made, network, name):
    if name == cpu.OPENVINO_BF16 and not processor.has_bf16():
        pytest.skip("needs a processor with bf16")
    bundle = Bundle.open(made.bundle(network, "int8"))
    engine = Engine(bundle, name, lambda graph: cpu.RUNTIMES[name](bundle, graph), verify=False)
    assert all(check.passed for check in require_parity(engine, stored_probes(bundle), "int8"))
    probes = stored_probes(bundle)["generated"]
    alone = np.concatenate([engine.embed_pixels(one.images, one.modality) for one in probes.batches(1)])
    np.testing.assert_allclose(engine.embed_pixels(probes.images, probes.modality), alone, atol=2e-3)


WITHOUT_VNNI = """
import sys, numpy, onnx_graphsurgeon as gs
from reid_fast.export import int8
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cpu.openvino import OpenVinoSession

for op, shape, weight_shape in [
    ("Conv", (1, 32, 8, 8), (32, 32, 3, 3)), ("Conv", (1, 5, 8, 8), (32, 5, 3, 3)), ("MatMul", (1, 8, 32), (32, 32)),
]:
    weight = gs.Constant("w", numpy.random.default_rng(0).uniform(0.5, 1, weight_shape).astype("f4"))
    x, y, z = gs.Variable("x", "f4", shape), gs.Variable("y", "f4"), gs.Variable("z", "f4", [None] * len(shape))
    nodes = [gs.Node(op, "body/product", {}, [x, weight], [y]), gs.Node("Neg", "body/end", {}, [y], [z])]
    graph = gs.Graph(nodes, [x], [z], opset=19)
    int8.quantise_for_cpu(graph, {"x": (0, 1), "y": (0, 300)}, ())
    model, white = gs.export_onnx(graph, ir_version=10), {"x": numpy.ones(shape, "f4")}
    expected = OnnxRuntimeSession(model, optimize=False).run(white)["z"]
    print(abs(OpenVinoSession(model.SerializeToString(), "f32", [1], 1).run(white)["z"] / expected - 1).max())
"""


def test_the_largest_sums_do_not_saturate_without_vnni():
    result = python("-c", WITHOUT_VNNI, ONEDNN_MAX_CPU_ISA="AVX2")
    assert [float(error) < 0.04 for error in result.stdout.split()] == [True] * 3, (result.stdout, result.stderr)


def test_rounding_to_bf16_keeps_each_filter_s_sum():
    weight = np.random.default_rng(0).uniform(-1, 1, (16, 3, 7, 7)).astype(np.float32)
    rounded, half_a_step = rounded_keeping_sums(weight), 2**-8
    assert not (rounded.view(np.uint32) & 0xFFFF).any()
    assert np.abs(rounded - weight).max() <= 2 * half_a_step
    assert np.abs((rounded - weight).sum(axis=(2, 3))).max() <= half_a_step


def test_the_graph_for_bf16_computes_the_same_and_its_head_stays_in_fp32(made):
    bundle = Bundle.open(made.bundle("edge", "fp16"))
    probes, file = stored_probes(bundle)["generated"], bundle.file("model.onnx")
    vectors = OpenVinoSession(file, "f32", [1, 4], 1, rewrite_for_bf16=True).run(probes.inputs)["embeddings"]
    assert (vectors * probes.embeddings).sum(axis=1).min() > 0.9999

    if processor.has_bf16():
        (request,) = OpenVinoSession(file, "bf16", [1], 1, rewrite_for_bf16=True)._requests.values()
        floats = {layer.node_type: layer.exec_type.rpartition("_")[2] for layer in request._request.profiling_info}
        assert (floats["Convolution"], floats["AvgPool"]) == ("bf16", "f32")
        assert "FullyConnected" not in floats


def test_a_damaged_compiled_model_is_replaced_and_old_ones_make_room(bundles, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bundle = Bundle.open(bundles["fp32"])
    probes = stored_probes(bundle)["generated"]

    def embed(threads=1):
        return cpu.RUNTIMES[cpu.OPENVINO](bundle, bundle.graphs[0], threads, True).run(probes.images, probes.modality)

    monkeypatch.setattr(cpu, "_BATCH_SIZES_OF_A_SMALL_GRAPH", [1])
    compiled = embed()
    (stored,) = tmp_path.rglob("*.blob")
    written, size = stored.stat().st_mtime_ns, stored.stat().st_size
    np.testing.assert_array_equal(embed(), compiled)
    assert stored.stat().st_mtime_ns == written
    stored.write_bytes(stored.read_bytes()[: size // 2])
    np.testing.assert_array_equal(embed(), compiled)
    assert stored.stat().st_size > size // 2
    monkeypatch.setattr(compiled_models, "_MAX_BYTES", 1.5 * size)
    embed(threads=2)
    assert [path != stored for path in tmp_path.rglob("*.blob")] == [True]


class Negated(onnx_runtime.OnnxRuntimeSession):
    def run(self, inputs):
        return {name: -output for name, output in super().run(inputs).items()}


def test_the_faster_of_those_that_pass_is_remembered(bundles, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bundle, image = Bundle.open(bundles["fp32"]), np.zeros((9, 9), np.uint8)
    assert cpu.chosen_runtime(bundle, bundle.graphs[0]) == "ONNX Runtime"
    expected = reid_fast.load(bundle.folder, "cpu").embed(image)
    monkeypatch.setattr(cpu, "time_per_image", lambda engine, seconds: 1 if engine.backend == "OpenVINO" else 2)
    assert build_engine(bundle, "cpu", stored_probes(bundle)).notes[0] == "model.onnx runs on OpenVINO."
    np.testing.assert_allclose(reid_fast.load(bundle.folder, "cpu").embed(image), expected, atol=1e-4)

    monkeypatch.setattr(cpu, "OpenVinoSession", lambda path, *_: Negated(str(path)))
    notes = build_engine(bundle, "cpu", stored_probes(bundle)).notes
    assert notes[0] == "model.onnx runs on ONNX Runtime."
    assert "OpenVINO graph is not used: Parity failed" in notes[2]


def test_check_works_with_a_cache_that_cannot_be_written(cli, bundles, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # permissions do not bind root, but nobody can make a folder in a file
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(cpu, "time_per_image", lambda engine, seconds: 1 if engine.backend == "OpenVINO" else 2)
    result = cli("check", bundles["fp32"], "--backend", "cpu", "--seconds", 0)
    assert result.ok, result.err
    assert "model.onnx runs on OpenVINO." in result.out
    assert result.err.count("set XDG_CACHE_HOME") == 1


FORKING = """
import os, pathlib, signal, sys, numpy
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends.cpu.backend import RUNTIMES
from reid_fast.runtime.engine import Engine

bundle, images = Bundle.open(pathlib.Path(sys.argv[1])), numpy.zeros((8, 9, 9), "u1")
with Engine(bundle, "cpu", lambda graph: RUNTIMES[sys.argv[2]](bundle, graph, 2), verify=False) as model:
    expected = model.embed(images)
    if os.fork() == 0:
        signal.alarm(30)
        sys.exit(0 if numpy.allclose(model.embed(images), expected) else 1)
    print(os.wait()[1])
"""


@pytest.mark.parametrize("runtime", ["ONNX Runtime", "OpenVINO"])
def test_a_forked_child_can_embed_and_exit(bundles, runtime):
    result = python("-c", FORKING, bundles["fp32"], runtime)
    assert result.stdout.strip() == "0", result.stderr


SIGNALLED = """
import concurrent.futures, gc, signal, sys
from reid_fast.runtime.backends.cpu.openvino import OpenVinoSession

sessions = [OpenVinoSession(sys.argv[1], "f32", [1], 1) for _ in range(3)]
signal.signal(signal.SIGINT, lambda *_: print("handled"))
other_thread = concurrent.futures.ThreadPoolExecutor()
for end_one in (lambda: sessions.pop(1), sessions.pop, lambda: other_thread.submit(sessions.clear).result()):
    end_one()
    gc.collect()
    signal.raise_signal(signal.SIGINT)
"""


def test_ctrl_c_is_handled_in_whatever_order_and_thread_openvino_s_sessions_end(bundles):
    result = python("-c", SIGNALLED, bundles["fp32"] / "model.onnx")
    assert (result.returncode, result.stdout.split()) == (0, ["handled"] * 3), result.stderr


def test_where_onnx_runtime_would_abort_openvino_runs_or_the_remedy_is_given(bundles, monkeypatch, tmp_path):
    """`make test-arm` has the real thing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(onnx_runtime, "make_onnx_runtime_safe", lambda: False)
    monkeypatch.setattr(onnx_runtime, "why_unusable", onnx_runtime.why_unusable.__wrapped__)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert reid_fast.load(bundles["fp32"], "cpu").embed(np.zeros((9, 9), np.uint8)).shape == (1, 64)
    monkeypatch.setattr(cpu, "_version", lambda package: None)
    with pytest.raises(reid_fast.ReidError, match=r"cores turned off.*pip install openvino"):
        reid_fast.load(bundles["fp32"], "cpu")


def test_openvino_s_telemetry_is_never_loaded():
    code = (
        "import sys; from reid_fast.runtime.backends.cpu.openvino import import_openvino; import_openvino().Core();"
        "print([name for name in sys.modules if 'telemetry' in name])"
    )
    assert python("-c", code).stdout.strip() == "[]"


def test_onnx_runtime_s_telemetry_never_starts(bundles, tmp_path, monkeypatch):
    """When it does, it writes a device identifier and its queue of events under the home folder."""
    for name in ("ORT_DISABLE_TELEMETRY", "CI"):
        monkeypatch.delenv(name, raising=False)
    code = "import reid_fast, sys; print(reid_fast.load(sys.argv[1], 'cpu').dimension)"
    assert python("-c", code, bundles["fp32"], HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)).stdout == "64\n"
    assert list(tmp_path.iterdir()) == []


WORKING_THREADS = """
import pathlib, sys, numpy, reid_fast
from reid_fast.runtime.backends.cpu import backend

def nanoseconds():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {task: int((task / "schedstat").read_text().split()[0]) for task in tasks}

backend.chosen_runtime = lambda *_: sys.argv[2]
model, images = reid_fast.load(sys.argv[1], "cpu", threads=int(sys.argv[3])), numpy.zeros((8, 9, 9), "u1")
model.embed(images)
before = nanoseconds()
for _ in range(50):
    model.embed(images)
print(sum(spent - before.get(task, 0) > 500_000 for task, spent in nanoseconds().items()))
"""


@pytest.mark.parametrize("runtime", ["ONNX Runtime", "OpenVINO"])
def test_one_thread_means_that_no_other_works(bundles, runtime):
    """OpenVINO starts threads that then sleep, so it is their time that counts, and not their number."""
    command = "-c", WORKING_THREADS, bundles["fp32"], runtime
    one, two = (int(python(*command, threads, OPENBLAS_NUM_THREADS="1").stdout) for threads in (1, 2))
    assert one == 1
    assert one < two or os.cpu_count() == 1
