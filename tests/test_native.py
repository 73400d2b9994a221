"""The kernels inside TensorRT: compiled images, the launcher, the plugins and the graph swap."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from reid_fast.formats.bundle import Bundle
from reid_fast.kernels.aot import compiled_kernels
from reid_fast.models.operations import PLAIN
from reid_fast.runtime.backends.cpu.widen import widen
from reid_fast.runtime.backends.tensorrt.plugins import LIBRARY
from reid_fast.runtime.backends.tensorrt.swap import DOMAIN, has_swappable, with_plugins
from reid_fast.runtime.parity import compare, stored_probes
from tests.helpers import ROOT, python

triton = pytest.importorskip("triton")


def cmake(folder, *options):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for arguments in (["-S", ROOT, "-B", folder, *options], ["--build", folder]):
        result = subprocess.run(
            [shutil.which("cmake", path=path), *arguments], capture_output=True, text=True, check=False
        )
        assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    return folder


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return cmake(tmp_path_factory.mktemp("build"), f"-DREID_PYTHON={sys.executable}")


def test_the_images_cover_three_chips_and_spill_nothing():
    cubins = sorted(compiled_kernels().glob("*.cubin"))
    assert {path.suffixes[0] for path in cubins} == {".sm_87", ".sm_90", ".sm_110"}
    for path in cubins:
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        assert ("STACK:0 " in report, "LOCAL:0 " in report) == (True, True), path.name


def test_cuda_12_6_accepts_the_ptx_for_orin(tmp_path):
    package = importlib.util.find_spec("nvidia.cuda_nvcc")
    if package is None:
        pytest.skip("needs nvidia-cuda-nvcc-cu12")
    ptxas = Path(package.submodule_search_locations[0]) / "bin" / "ptxas"
    assert "release 12.6" in subprocess.check_output([ptxas, "--version"], text=True)
    codes = [
        subprocess.call([ptxas, "-arch=sm_87", p, "-o", tmp_path / "out"]) for p in compiled_kernels().glob("*.ptx")
    ]
    assert codes == [0] * 22


def test_without_a_context_the_launcher_returns_an_error(build):
    code = f"import ctypes; print(ctypes.CDLL('{build}/libreid_launcher.so').reid_mda(0, *[None] * 5, 1, 1, None))"
    assert int(python("-c", code).stdout) in (3, 201)


@pytest.mark.gpu
def test_the_launcher_on_a_gpu(build):
    result = python("-m", "tests.call_launcher", build / "libreid_launcher.so")
    assert result.returncode == 0, result.stderr


def test_the_launcher_built_from_a_bundle_passes_what_the_kernels_expect(bundles, standin, tmp_path):
    built = cmake(tmp_path, f"-DREID_KERNELS={bundles['fp16']}/kernels", "-DREID_PYTHON=/no/python")
    result = python("-m", "tests.call_launcher", built / "libreid_launcher.so", **standin)
    assert result.returncode == 0, result.stderr


def test_the_plugins_load_in_tensorrt(build):
    """Set TENSORRT_INCLUDE_DIR, and install tensorrt or tensorrt-lean. No GPU is needed."""
    module = next((name for name in ("tensorrt", "tensorrt_lean") if importlib.util.find_spec(name)), None)
    if module is None or not (build / LIBRARY).exists():
        pytest.skip("needs TensorRT's headers and its Python package")
    result = python("-m", "tests.create_plugins", module, build / LIBRARY)
    assert result.stdout.split() == ["ReidMda", "ReidNca", "ReidResizeAdd", "ReidResizeConcat"], result.stderr


def as_node(name, operation):
    """A plugin's contract, run as its reference: dense inputs in the launcher's order, maps channels last."""

    def run(self, *inputs, channels=None, **_):
        tensors = [torch.from_numpy(np.array(x)) for x in inputs]
        if name == "ReidMda":
            assert tensors[3].dtype == torch.int32
            tensors[3] = tensors[3] > 0
        if "Resize" not in name:
            return (operation(*tensors).numpy(),)
        maps = [x.permute(0, 3, 1, 2) for x in tensors]
        return (operation(*maps, *([int(channels)] if channels else [])).permute(0, 2, 3, 1).numpy(),)

    return type(name, (OpRun,), {"op_domain": DOMAIN, "_run": run})


@pytest.mark.parametrize("network", ["hff", "tfcnet"])
@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.full), "fp16"])
def test_the_swapped_graph_computes_the_same(made, network, precision):
    bundle = Bundle.open(made.bundle(network, precision))
    graph = bundle.graphs[-1]
    swapped = with_plugins(onnx.load(bundle.file(graph.file)), graph.fp32_stages)
    ops = [node.op_type for node in swapped.graph.node]
    expected = (
        ["ReidMda", "ReidNca"] * 2 if network == "hff" else ["ReidResizeAdd", "ReidResizeConcat", "ReidResizeConcat"]
    )
    assert sorted(op for op in ops if op.startswith("Reid")) == sorted(expected)
    assert "Tanh" not in ops

    names = "ReidNca", "ReidMda", "ReidResizeConcat", "ReidResizeAdd"
    evaluator = ReferenceEvaluator(widen(swapped), new_ops=list(map(as_node, names, PLAIN)))
    probes = stored_probes(bundle, graph.modalities)["generated"][::5]
    inputs = {"images": probes.images, "modality": probes.modality}
    (vectors,) = evaluator.run(None, {name: inputs[name] for name in evaluator.input_names})
    assert compare(vectors, probes, precision, "swapped", "generated").passed


def test_a_stage_with_fp32_operations_gets_no_plugin(bundles):
    assert has_swappable(bundles["fp16"] / "model.onnx", {"layer1"})
    assert not has_swappable(bundles["fp16"] / "model.onnx", {"layer1", "layer2"})


@pytest.mark.parametrize("kernel", ["nca_theta", "nca_gather", "mda", "resize_concat", "resize_add2"])
def test_an_aligned_kernel_loads_several_values_at_once(kernel):
    def loads_of_one_value(name):
        return (compiled_kernels() / f"{name}.sm_87.ptx").read_text().count("ld.global.b16")

    assert loads_of_one_value(f"{kernel}_fp16_aligned") < loads_of_one_value(f"{kernel}_fp16")
