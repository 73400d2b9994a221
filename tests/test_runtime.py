import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reid_fast
from reid_fast import ReidError
from reid_fast.data.preprocess import decode
from reid_fast.embedder import batches
from reid_fast.formats.bundle import MANIFEST, PROBES, WEIGHTS, Bundle
from reid_fast.runtime import backends
from reid_fast.runtime.engine import padded_size, padded_sizes
from reid_fast.runtime.load import build_engine
from reid_fast.runtime.parity import stored_probes
from tests.helpers import each_network, python

BACKENDS = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("tensorrt", marks=pytest.mark.gpu),
]
GRAPH = "model.onnx"
FRAME = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model(bundles):
    return reid_fast.load(bundles["fp32"], "cpu")


@pytest.fixture(scope="module")
def paths(data):
    return sorted((data / "train" / "visible").rglob("*.png"))[:21]


def ready(folder, backend):
    if backend == "tensorrt":
        if reason := backends.BACKENDS[backend].why_missing():
            pytest.skip(reason)
        bundle = Bundle.open(folder)
        build_engine(bundle, backend, stored_probes(bundle), rebuild=False)
    return reid_fast.load(folder, backend)


@each_network
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_engine_agrees_with_its_run_at_any_batch_from_any_thread(made, data, backend, precision, network):
    engine, reference = (
        ready(made.bundle(network, precision), backend),
        reid_fast.load(made.source(network, precision), "cpu"),
    )
    assert (engine.backend, reference.backend, engine.max_batch) == (backend, "pytorch", 8)
    modalities = ["visible", "infrared", "infrared"] * 7
    paths = [sorted((data / "train" / modality).rglob("*.png"))[row] for row, modality in enumerate(modalities)]
    expected = reference.embed(paths, modalities)
    lowest_cosine = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.97}[precision]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: engine.embed(paths[:n], modalities[:n]), [21, 1, 3, 8, 9, 2]))
    for vectors in results:
        assert vectors.dtype == np.float32
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
        assert (vectors * expected[: len(vectors)]).sum(axis=1).min() >= lowest_cosine


def test_every_form_of_input_gives_the_same_rows(model, paths):
    expected = model.embed(paths[:3], "visible")
    arrays = [decode(path) for path in paths[:3]]
    for images in (map(str, paths[:3]), arrays, np.stack(arrays), np.array(list(map(str, paths[:3])))):
        np.testing.assert_array_equal(model.embed(images, "visible"), expected)
    np.testing.assert_array_equal(model.embed([a[..., ::-1] for a in arrays], "visible", color="bgr"), expected)
    for one in (paths[0], arrays[0]):
        np.testing.assert_allclose(model.embed(one, "visible"), expected[:1], atol=1e-5)
    assert model.embed([], "visible").shape == model.embed_boxes(FRAME, [], "visible").shape == (0, 64)


def test_a_modality_is_never_guessed_from_three_channels(model):
    grey = FRAME[..., 0]
    np.testing.assert_array_equal(model.embed([grey]), model.embed([grey], "infrared"))
    with pytest.raises(ReidError, match="visible or infrared"):
        model.embed([grey, np.dstack([grey] * 3)])
    with pytest.raises(ReidError, match="no modality 'uv'"):
        model.embed([grey], "uv")


def test_boxes_are_clipped_and_unusable_ones_give_zeros(model):
    boxes = [
        [200, 0, 300, 50],
        [10, 5, 40, 80],
        [40, 5, 10, 80],
        [-9, -9, 20.5, np.inf],
        [np.nan, 0, 9, 9],
        [5, 5, 5, 9],
    ]
    vectors = model.embed_boxes(FRAME, boxes, "visible")
    np.testing.assert_array_equal(vectors[[1, 3]], model.embed([FRAME[5:80, 10:40], FRAME[:, :21]], "visible"))
    assert not vectors[[0, 2, 4, 5]].any()
    with pytest.raises(ReidError, match="x1, y1, x2, y2"):
        model.embed_boxes(FRAME, [[1, 2, 3]], "visible")


@given(st.integers(0, 300), st.integers(1, 100))
def test_batches_hold_every_row_with_little_padding(count, max_batch):
    parts = [range(count)[rows] for rows in batches(count, max_batch)]
    assert [row for rows in parts for row in rows] == list(range(count))
    for rows in parts:
        assert len(rows) <= padded_size(len(rows), max_batch) <= min(len(rows) + 7, max_batch)
        assert padded_size(len(rows), max_batch) in padded_sizes(max_batch)


@each_network
def test_an_int8_embedding_does_not_depend_on_its_batch(made, paths, network):
    engine = reid_fast.load(made.bundle(network, "int8"), "cpu")
    among_others = engine.embed([paths[0], FRAME, 0 * FRAME], "visible")[:1]
    np.testing.assert_allclose(among_others, engine.embed(paths[0], "visible"), atol=2e-3)


def test_one_modality_loads_only_its_own_graph(made, data, tmp_path):
    paths = sorted((data / "train" / "infrared").rglob("*.png"))
    folder = shutil.copytree(made.bundle("tfcnet", "fp16"), tmp_path / "bundle")
    with reid_fast.load(folder, "cpu") as both:
        expected = both.embed(paths[:2], "infrared")
        assert [graph.file for graph in both._runners] == ["infrared.onnx"]
    assert not both._runners
    (folder / "visible.onnx").unlink()
    np.testing.assert_array_equal(reid_fast.load(folder, "cpu", modality="infrared").embed(paths[:2]), expected)
    with pytest.raises(ReidError, match=r"visible\.onnx is missing"):
        reid_fast.load(folder, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_boxes_on_a_gpu_from_host_and_device_frames(bundles, model, backend):
    import torch

    engine, boxes = ready(bundles["fp32"], backend), [[k, 2 * k, 30 + 4 * k, 85] for k in range(19)]
    for frame, color in ((FRAME, "bgr"), (FRAME[..., 0].copy(), "rgb")):
        expected = model.embed_boxes(frame, boxes, "visible", color)
        for source in (frame, torch.from_numpy(frame).cuda()):
            assert (engine.embed_boxes(source, boxes, "visible", color) * expected).sum(axis=1).min() >= 0.9999


def test_the_cpu_back_end_refuses_a_frame_on_the_gpu(model):
    frame = type("OnGpu", (), {"__cuda_array_interface__": {"shape": (9, 9, 3), "typestr": "|u1", "data": (1, False)}})
    with pytest.raises(ReidError, match="Copy it to a NumPy array"):
        model.embed_boxes(frame(), [[0, 0, 5, 5]], "visible")


def test_the_cpu_back_end_and_evaluation_import_no_torch(bundles, data):
    code = (
        "import sys; sys.modules['torch'] = None; from reid_fast.cli import main;"
        f"sys.argv[1:] = ['evaluate', '{bundles['fp16']}', '--data', '{data}', '--json', '--backend', 'cpu']; main()"
    )
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["backend"] == "cpu"


@pytest.mark.parametrize("name", [MANIFEST, GRAPH, WEIGHTS, PROBES])
@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_a_damaged_bundle(bundles, tmp_path, name, damage):
    path = shutil.copytree(bundles["fp32"], tmp_path / "bundle") / name
    path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ReidError, match=r"damaged.*Copy the bundle again"):
        reid_fast.load(path.parent, "cpu")


def test_one_flipped_bit_in_the_weights(bundles, tmp_path):
    path = shutil.copytree(bundles["fp32"], tmp_path / "bundle") / GRAPH
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ReidError, match="checksum"):
        reid_fast.load(path.parent, "cpu")


def test_a_bundle_from_a_later_version(bundles, tmp_path):
    path = shutil.copytree(bundles["fp32"], tmp_path / "bundle") / MANIFEST
    path.write_text('{"format": 99}')
    with pytest.raises(ReidError, match="Upgrade"):
        reid_fast.load(path.parent)


def test_without_a_gpu_auto_says_cpu_and_a_named_back_end_fails(bundles, monkeypatch, caplog):
    caplog.set_level("INFO")
    for backend in ("cuda", "tensorrt"):
        monkeypatch.setattr(f"reid_fast.runtime.backends.{backend}.backend.has_gpu", lambda: False)
    assert reid_fast.load(bundles["fp16"]).backend == "cpu"
    assert "cpu back end" in caplog.text
    for backend, cause in (("cuda", "no NVIDIA GPU"), ("tensorrt", "no NVIDIA GPU"), ("gpu", "no back end")):
        with pytest.raises(ReidError, match=cause):
            reid_fast.load(bundles["fp16"], backend)
