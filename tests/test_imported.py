"""Bundles of networks that came as ONNX files."""

import json
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import reid_fast
from reid_fast import ReidError
from reid_fast.core.files import cached_folder
from reid_fast.core.types import MODALITIES
from reid_fast.export.build import Options, build_bundle
from reid_fast.export.imported import ImportedModel, ImportOptions
from reid_fast.export.probes import generated_probes
from reid_fast.export.trace import quiet, to_model
from reid_fast.formats.bundle import MAX_BATCH, Bundle
from reid_fast.formats.imported import PRESETS, Normalisation
from reid_fast.runtime.backends import BACKENDS
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.parity import stored_probes
from tests.helpers import RECIPES, through_rtx

SIZE = (32, 16)
TORCHREID = ImportOptions(PRESETS["torchreid"], modalities=MODALITIES)
WEIGHTS = {"first": (16, 3, 3, 3), "second": (32, 16, 3, 3), "gate": (32, 32, 1, 1), "dense": (32, 24), "gain": (16,)}
BACKBONE = """
    a = Conv <strides = [2, 2]> (x, first)
    b = Relu (a)
    c = Conv (b, second)
    d = Relu (c)
    e = GlobalAveragePool (d)
    f = Conv (e, gate)
    g = Sigmoid (f)
    h = Mul (d, g)
    pooled = GlobalAveragePool (h)
"""
PLAIN = BACKBONE + "flat = Flatten (pooled) y = MatMul (flat, dense)"
# As a converter from TensorFlow writes it: channels last, and normalised over every axis of a batch of one.
CONVERTED = """
    shape = Constant <value = int64[2] {1, -1}> ()
    red, green, blue = Split <axis = 3> (x)
    reversed = Concat <axis = 3> (blue, green, red)
    planar = Transpose <perm = [0, 3, 1, 2]> (reversed)
    a = Conv <strides = [2, 2]> (planar, first)
    last = Transpose <perm = [0, 2, 3, 1]> (a)
    mean = ReduceMean <axes = [0, 1, 2, 3]> (last)
    centred = Sub (last, mean)
    scaled = Mul (centred, gain)
    b = Relu (scaled)
    back = Transpose <perm = [0, 3, 1, 2]> (b)
    c = Conv (back, second)
    d = Relu (c)
    pooled = GlobalAveragePool (d)
    flat = Reshape (pooled, shape)
    y = MatMul (flat, dense)
"""
# The batch leaves the first axis, as in torch's MultiheadAttention.
BATCH_INSIDE = (
    BACKBONE
    + """
    shape = Constant <value = int64[2] {32, -1}> ()
    moved = Transpose <perm = [1, 0, 2, 3]> (pooled)
    flat = Reshape (moved, shape)
    y = Gemm <transA = 1> (flat, dense)
"""
)
MIXES_THE_BATCH = BACKBONE + "m = ReduceMean <axes = [0]> (pooled) n = Sub (pooled, m) y = Flatten (n)"


def network(path, body=PLAIN, inputs="float[N, 3, 32, 16] x", outputs="float[N, 24] y", opset=11, **saving):
    model = onnx.parser.parse_model(
        f'<ir_version: 7, opset_import: ["" : {opset}]> theirs ({inputs}) => ({outputs}) {{ {body} }}'
    )
    rng = np.random.RandomState(0)
    for name, shape in WEIGHTS.items():
        values = rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))
        if name in body:
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path, **saving)
    return path


def pictures(count=5):
    colours = np.random.RandomState(1).randint(256, size=(count, 4, 2, 3)).astype(np.uint8)
    return colours.repeat(8, axis=1).repeat(8, axis=2)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def as_torchreid_does(pixels):
    return ((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2).astype(np.float32)


def own_embeddings(file, values, batch=1):
    """Each image by itself, repeated to fill the batch."""
    session = OnnxRuntimeSession(str(file))
    return unit(np.stack([session.run({"x": np.stack([image] * batch)})["y"][0] for image in values]))


def converted(file, options=TORCHREID):
    """The bundle's graph, its largest batch, and its embeddings of `pictures()`."""
    model = ImportedModel.from_file(file, options)
    graph, _, max_batch = model.convert(generated_probes(model, extremes=True), "fp32")
    session, pixels = OnnxRuntimeSession(to_model(graph)), pictures()
    parts = [session.run({"images": pixels[k : k + max_batch]})["embeddings"] for k in range(0, len(pixels), max_batch)]
    return graph, max_batch, np.vstack(parts)


@pytest.fixture
def theirs(tmp_path):
    return network(tmp_path / "theirs.onnx")


@pytest.fixture
def imported(theirs, data):
    def bundle(precision):
        options = Options(precision, "cpu", data, 8, deepstream=precision == "fp16", imported=TORCHREID)
        return cached_folder(f"imported-{precision}", lambda out: build_bundle(theirs, out, options))

    return bundle


@pytest.mark.parametrize(("precision", "lowest_cosine"), [("fp16", 0.999), ("int8", 0.99)])
def test_a_bundle_gives_the_embeddings_of_the_file(imported, theirs, precision, lowest_cosine):
    model = reid_fast.load(imported(precision), "cpu")
    expected = own_embeddings(theirs, as_torchreid_does(pictures()))
    assert (model.embed(pictures(), "visible") * expected).sum(axis=1).min() > lowest_cosine
    assert (model.size, model.dimension, model.calibration().people) == (SIZE, 24, 5)


def test_int8_takes_the_wide_layer_and_leaves_the_gate(imported):
    nodes = onnx.load(imported("int8") / "model.onnx").graph.node
    producer = {node.output[0]: node.op_type for node in nodes}
    is_int8 = [producer.get(node.input[1]) == "DequantizeLinear" for node in nodes if node.op_type == "Conv"]
    assert is_int8 == [False, True, False]


def test_tensorrt_builds_each_graph(imported, tmp_path):
    files = [imported("fp16") / "model.onnx", imported("int8") / "model.onnx"]
    files.append(imported("fp16") / "deepstream" / "visible.onnx")
    files.append(tmp_path / "padded.onnx")
    padded = converted(network(files[-1], BATCH_INSIDE, "float[2, 3, 32, 16] x", "float[2, 24] y"))[0]
    onnx.save(to_model(padded), files[-1])
    assert len(through_rtx(*files)) == 4


def test_deepstream_feeds_plain_rgb_and_the_graph_normalises(imported):
    probes = stored_probes(Bundle.open(imported("fp16")), ["visible"])["generated"]
    session = OnnxRuntimeSession(str(imported("fp16") / "deepstream" / "visible.onnx"))
    vectors = session.run({"images": probes.images.transpose(0, 3, 1, 2).astype(np.float32)})["embeddings"]
    assert (vectors * probes.embeddings).sum(axis=1).min() > 0.999


@pytest.mark.parametrize("batch", [1, "N"])
def test_a_converted_graph_gets_an_open_batch_in_which_people_do_not_mix(tmp_path, batch):
    file = network(tmp_path / "m.onnx", CONVERTED, f"float[{batch}, 32, 16, 3] x", f"float[{batch}, 24] y")
    graph, max_batch, vectors = converted(file, ImportOptions(PRESETS["intel"]))
    np.testing.assert_allclose(vectors, own_embeddings(file, pictures()[..., ::-1].astype(np.float32)), atol=1e-5)
    assert max_batch == MAX_BATCH
    assert [node.op for node in graph.nodes].count("Transpose") == 1


@pytest.mark.parametrize(
    ("body", "batch", "opset", "largest"),
    [
        (PLAIN, 1, 7, MAX_BATCH),
        (PLAIN, 4, 21, MAX_BATCH),
        (BATCH_INSIDE, "N", 11, MAX_BATCH),
        (BATCH_INSIDE, 1, 11, 1),
        (BATCH_INSIDE, 3, 11, 3),
    ],
    ids=["old", "new", "kept open", "kept at 1", "padded to 3"],
)
def test_batches_and_opsets(tmp_path, body, batch, opset, largest):
    file = network(tmp_path / "m.onnx", body, f"float[{batch}, 3, 32, 16] x", f"float[{batch}, 24] y", opset)
    _, max_batch, vectors = converted(file)
    expected = own_embeddings(file, as_torchreid_does(pictures()), 1 if batch == "N" else batch)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert max_batch == largest


def test_a_network_that_standardises_each_picture_is_not_judged_on_flat_ones(cli, tmp_path):
    standardise = """
        mean = ReduceMean <axes = [1, 2, 3]> (x)
        centred = Sub (x, mean)
        deviation = ReduceL2 <axes = [1, 2, 3]> (centred)
        level = Div (centred, deviation)
    """
    file = network(tmp_path / "m.onnx", standardise + PLAIN.replace("(x,", "(level,"))
    result = cli("build", file, "--preset", "intel", "--backend", "cpu")
    assert result.ok, result.err


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 64, 8, 8), nn.Parameter(torch.randn(1, 1, 64) / 10)
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, images):
        x = torch.cat([self.token.expand(len(images), -1, -1), self.patches(images).flatten(2).transpose(1, 2)], 1)
        q, k, v = self.qkv(self.norm(x)).reshape(len(x), -1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return (x + nn.functional.gelu(self.out(attended)))[:, 0]


def test_a_transformer_as_torch_exports_it_by_default(cli, data, tmp_path):
    """With a fixed batch, a class token, local paths in its notes, and its weights in a second file."""
    torch.manual_seed(0)
    module = Transformer().eval()
    with quiet():
        torch.onnx.export(module, (torch.zeros(2, 3, *SIZE),), tmp_path / "vit.onnx", verbose=False)
    result = cli("build", "vit.onnx", "--preset", "torchreid", "--int8", "--data", data, "--backend", "cpu")
    assert result.ok, result.err
    model = reid_fast.load("bundles/vit-int8", "cpu")
    expected = unit(module(torch.from_numpy(as_torchreid_does(pictures()))).detach().numpy())
    assert (model.embed(pictures()) * expected).sum(axis=1).min() > 0.99
    assert model.max_batch == 64
    assert not any(b"site-packages" in path.read_bytes() for path in model.folder.glob("*.onnx"))
    with pytest.raises(ReidError, match="--modality infrared"):
        model.embed(pictures(), "infrared")
    (tmp_path / "vit.onnx.data").unlink()
    assert "Copy that file beside it" in cli("build", "vit.onnx", "--preset", "torchreid").err


def test_files_in_fp16_or_uint8_or_with_open_sides(tmp_path, theirs):
    body = PLAIN.replace("(x,", "(wide,")
    halves = network(tmp_path / "h.onnx", f"wide = Cast <to = 1> (x) {body}", "float16[N, 3, H, W] x")
    vectors = converted(halves, ImportOptions(PRESETS["torchreid"], SIZE))[2]
    np.testing.assert_allclose(vectors, own_embeddings(theirs, as_torchreid_does(pictures())), atol=1e-5)
    levels = network(tmp_path / "u.onnx", f"wide = Cast <to = 1> (x) {body}", "uint8[N, 3, 32, 16] x")
    vectors = converted(levels, ImportOptions(PRESETS["fast-reid"]))[2]
    np.testing.assert_allclose(vectors, own_embeddings(levels, pictures().transpose(0, 3, 1, 2)), atol=1e-5)


def test_galleries_are_tied_to_the_weights_and_the_preprocessing(cli, imported, tmp_path):
    model = reid_fast.load(imported("fp16"), "cpu")
    with reid_fast.Gallery("team.db", model) as gallery:
        gallery.add("first", model.embed(pictures(1), "visible"), modality="visible")
    network(tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    by_hand = ("--scale", 255, "--mean", "123.675,116.28,103.53", "--std", "58.395,57.12,57.375")
    assert cli("build", "m.onnx", "--channels", "rgb", *by_hand, "--out", "same").ok
    assert cli("build", "m.onnx", "--channels", "bgr", *by_hand, "--out", "other").ok
    assert cli("build", imported("int8"), "--out", "again").ok
    for folder in (imported("int8"), "same", "again"):
        model = reid_fast.load(folder, "cpu")
        with reid_fast.Gallery("team.db", model) as gallery:
            assert gallery.search(model.embed(pictures(1), "visible"), modality="visible")[0][0].score > 0.99
    with pytest.raises(ReidError, match="weights"):
        reid_fast.Gallery("team.db", reid_fast.load("other", "cpu"))
    assert reid_fast.load("again", "cpu").calibration().people == 5


def test_the_commands_take_it(cli, imported, data):
    bundle = imported("fp16")
    assert json.loads(cli("check", bundle, "--seconds", 0, "--json").out)["passed"]
    assert json.loads(cli("evaluate", bundle, "--data", data, "--json").out)["mean_ap"] > 0
    query = next((data / "test" / "visible" / "0013").iterdir())
    assert query.name in cli("search", bundle, query, "--gallery", data / "test", "--modality", "visible").out
    student = ("train", "--recipe", RECIPES["edge"], "--data", data, "--steps", 1)
    result = cli(*student, "--teacher", bundle, "--out", "student")
    assert result.ok, result.err
    assert "no PyTorch network" in cli(*student, "--finetune", bundle).err
    assert "no PyTorch network" in cli("explain", bundle, "--data", data).err


def test_the_cuda_back_end_is_passed_over_or_refused(imported, monkeypatch, cli):
    bundle = shutil.copytree(imported("fp16"), "bundle")
    monkeypatch.setattr(BACKENDS["tensorrt"], "why_missing", lambda: "it is not installed.")
    monkeypatch.setattr(BACKENDS["cuda"], "why_missing", lambda: None)
    assert reid_fast.load(bundle).backend == "cpu"
    for command in ("check", "build"):
        assert "came as an ONNX file. Choose tensorrt or cpu" in cli(command, bundle, "--backend", "cuda").err


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ({}, "", "--preset torchreid|fast-reid|intel"),
        ({}, "--preset boxmot", "no preset"),
        ({}, "--channels rgb", "both --channels and --scale"),
        ({}, "--preset intel --scale 1", "either --preset"),
        ({}, "--channels rgb --scale 255 --mean 0.5 --std 0.5", "Give --scale 1"),
        ({}, "--channels rgb --scale 1 --std 0", "above 0"),
        ({}, "--preset intel --size 16x32", "takes 32x16"),
        ({}, "--preset intel --int8", "--data"),
        ({"inputs": "float[N, 3, H, W] x"}, "--preset intel", "--size 256x128"),
        ({"inputs": "float[N, 1, 32, 16] x"}, "--preset intel", "N x 3 x H x W"),
        ({"inputs": "float[N, 3, 32, 16] x, int64[N] camera"}, "--preset intel", "its only input"),
        ({"outputs": "float[N, 24] y, float[N, 32] flat"}, "--preset intel", "--output"),
        ({"outputs": "float[N, 32, 13, 5] h"}, "--preset intel", "not one vector for each image"),
        ({"body": PLAIN.replace("Sigmoid", "Unheard")}, "--preset intel", "cannot run the network"),
        (
            {"body": MIXES_THE_BATCH, "inputs": "float[4, 3, 32, 16] x", "outputs": "float[4, 32] y"},
            "--preset torchreid",
            "depend on the other images",
        ),
    ],
)
def test_what_is_unknown_or_wrong_is_refused(cli, tmp_path, file, options, message):
    assert message in cli("build", network(tmp_path / "m.onnx", **file), *options.split(), "--out", "bundle").err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_file_in_the_wrong_place_is_explained(cli, theirs, data):
    assert "reid-fast build" in cli("evaluate", theirs, "--data", data).err
    theirs.write_bytes(theirs.read_bytes()[:1000])
    assert "not a whole ONNX file" in cli("build", theirs, "--preset", "intel").err


def test_one_number_stands_for_all_channels():
    assert Normalisation.of("rgb", 1, [0.5], [0.5]) == ("rgb", (127.5,) * 3, (127.5,) * 3)
