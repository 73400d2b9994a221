"""`reid-fast detector`: small families against transformers' own pipeline, and fp16 and int8 against fp32."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import TensorProto, numpy_helper
from PIL import Image
from scipy.special import logit

from reid_fast import Detector, ReidError, read_video
from reid_fast.export import detector_precisions
from reid_fast.onboard.detection.boxes import MIN_SCORE, Detections, suppress
from reid_fast.onboard.detection.parity import require_same_people
from reid_fast.onboard.video.sampling import spread_frames
from reid_fast.runtime.backends import BACKENDS
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.fp16 import with_fp16_body
from reid_fast.runtime.int8 import is_quantised, with_signed_activations
from reid_fast.runtime.onnx_network import INPUTS_BEFORE_CONTEST
from reid_fast.runtime.session_contest import INPUTS_TO_COMPARE
from tests.helpers import through_rtx

transformers = pytest.importorskip("transformers")
pytest.importorskip("av")

SMALL = {
    "id2label": {0: "car", 1: "person", 2: "dog"},
    "encoder_in_channels": [32, 32],
    "feat_strides": [16, 32],
    "encode_proj_layers": [1],
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 32,
    "num_feature_levels": 2,
    "decoder_in_channels": [32, 32],
    "d_model": 32,
    "decoder_ffn_dim": 32,
    "decoder_layers": 2,
    "num_queries": 12,
}


def small_config(family):
    stages = {"out_indices": [3, 4], "depths": [1] * 4, "hidden_sizes": [32] * 4}
    if family == "DFine":
        widths = {f"stage_{end}_channels": [32] * 4 for end in ("in", "mid", "out")}
        blocks = {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4, "use_learnable_affine_block": True}
        backbone = transformers.HGNetV2Config(stem_channels=[3, 16, 32], **stages, **widths, **blocks)
        return transformers.DFineConfig(backbone_config=backbone, depth_mult=0.34, **SMALL)
    backbone = transformers.RTDetrResNetConfig(embedding_size=32, layer_type="basic", **stages)
    return getattr(transformers, f"{family}Config")(backbone_config=backbone, decoder_n_levels=2, **SMALL)


def save_small_detector(family, folder):
    """Its weights are random, and so large that its scores and boxes depend on the picture."""
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(small_config(family)).eval()
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if name.endswith("weight") and values.ndim > 1:
                values.normal_(std=values[0].numel() ** -0.5 * (1.4 if values.ndim == 4 else 1))
            elif name.endswith("weight"):  # a normalisation's scale, which RT-DETR starts near 0
                values.fill_(1)
            elif name.endswith(("bias", "running_mean")) and "sampling_offsets" not in name:
                values.normal_(std=0.05)
    processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 128})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def people_by_transformers(model, processor, frame):
    with torch.no_grad():
        outputs = model(**processor(images=Image.fromarray(frame), return_tensors="pt"))
    outputs.logits[..., [0, 2]] = -100  # it keeps as many results as there are queries, of any class
    (found,) = processor.post_process_object_detection(outputs, MIN_SCORE, [frame.shape[:2]])
    assert set(found["labels"].tolist()) == {1}
    boxes, scores = suppress(Detections(found["boxes"].double().numpy(), found["scores"].double().numpy()))
    return boxes.clip(0, np.tile(frame.shape[1::-1], 2)), scores


@pytest.mark.parametrize(
    "family", ["DFine", *(pytest.param(name, marks=pytest.mark.full) for name in ("RTDetr", "RTDetrV2"))]
)
def test_a_small_family_gives_the_people_that_transformers_gives(cli, tmp_path, family):
    model, processor = save_small_detector(family, tmp_path / "small")
    result = cli("detector", "small")
    assert result.ok, result.err
    detect, rng = Detector("detector.onnx", "cpu"), np.random.RandomState(0)
    assert (detect.family, detect.person_classes) == ("rtdetr-logits", [1])
    for cell in (12, 45):  # the model's own size, and one that has to be smoothed as it shrinks
        blocks = rng.randint(200, size=(8, 11, 3)).repeat(cell, axis=0).repeat(cell, axis=1)[:, : cell * 32 // 3]
        frame = (blocks + rng.randint(56, size=blocks.shape)).astype(np.uint8)
        boxes, scores = detect(frame)
        expected_boxes, expected_scores = people_by_transformers(model, processor, frame)
        assert len(scores) == len(expected_scores) >= 3
        nearest = np.abs(expected_boxes[:, None] - boxes).max(axis=2).argmin(axis=1)  # near ties come in any order
        np.testing.assert_allclose(scores[nearest], expected_scores, atol=2e-3)
        np.testing.assert_allclose(boxes[nearest], expected_boxes, atol=2e-3 * frame.shape[1])
    with_wrong_colours = detect(frame, "bgr").scores
    assert abs(with_wrong_colours.sum() - scores.sum()) > 0.01  # so the comparison would show a wrong input

    exported = onnx.load("detector.onnx")
    assert b"site-packages" not in exported.SerializeToString()
    inputs = [{"images": processor(images=Image.fromarray(frame), return_tensors="pt")["pixel_values"].numpy()}]
    onnx.save(detector_precisions.in_fp16(exported, inputs), "fp16.onnx")
    assert len(through_rtx(tmp_path / "fp16.onnx")) == 1


def test_a_folder_that_is_no_detector_is_explained(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "preprocessor_config.json" in cli("detector", "empty").err


def bright_cell_detector():
    """As `export_detector` gives one: a query for each cell of 16 x 16 pixels, which is a person if it is bright."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 19]>
        cells (float[1, 3, 64, 96] images) => (float[1, 24, 2] logits, float[1, 24, 4] boxes) {
            a = Conv <strides = [16, 16]> (images, first)
            b = Relu (a)
            c = Conv (b, second, signed)
            d = Reshape (c, shape)
            e = Transpose <perm = [0, 2, 1]> (d)
            f = MatMul (e, classes)
            logits = Add (f, prior)
            g = MatMul (e, shifts)
            h = Add (g, anchors)
            boxes = Sigmoid (h)
        }""")
    rng = np.random.RandomState(0)
    anchors = [((x + 0.5) / 6, (y + 0.5) / 4, 1 / 6, 1 / 4) for y in range(4) for x in range(6)]
    weights = {
        "first": rng.uniform(0, 2 / 768, (64, 3, 16, 16)),
        "second": rng.uniform(0, 2 / 64, (64, 64, 1, 1)),
        "signed": np.full(64, -0.6),
        "classes": np.tile([5 / 64, 0], (64, 1)),
        "prior": np.array([0, -9]),
        "shifts": rng.normal(0, 0.002, (64, 4)),
        "anchors": logit([anchors]),
    }
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(v), name) for name, v in weights.items())
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 64, 24]), "shape"))
    for index, node in enumerate(model.graph.node):
        node.name = f"network/{node.op_type}_{index}"
    onnx.helper.set_model_props(model, {"reid-fast": json.dumps({"person": 0, "softmax": False, "normalise": False})})
    return onnx.shape_inference.infer_shapes(model)


def frame_with_a_person(cell, level=255):
    frame = np.zeros((64, 96, 3), np.uint8)
    top, left = 16 * (cell // 6), 16 * (cell % 6)
    frame[top : top + 16, left : left + 16] = level
    return frame


@pytest.fixture
def footage(tmp_path, monkeypatch):
    """Writes a folder of frames. The command's model is `bright_cell_detector`."""
    monkeypatch.setattr("reid_fast.export.detector.export_detector", lambda *_: bright_cell_detector())

    def write(frames):
        (tmp_path / "footage").mkdir()
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(tmp_path / "footage" / f"{number}.png")
        return tmp_path / "footage"

    return write


@pytest.mark.parametrize(("precision", "weight_type"), [("fp16", TensorProto.FLOAT16), ("int8", TensorProto.INT8)])
def test_a_lower_precision_is_checked_and_finds_the_person(cli, footage, precision, weight_type):
    result = cli("detector", f"--{precision}", "--data", footage(map(frame_with_a_person, range(24))))
    assert result.out == "detector.onnx\n", result.err
    assert f"{precision} finds 12 of fp32's 12 people in 12 frames" in result.err
    weights = onnx.load("detector.onnx").graph.initializer
    assert [tensor.data_type for tensor in weights if list(tensor.dims) == [64, 64, 1, 1]] == [weight_type]
    detect = Detector("detector.onnx", "cpu")
    for _ in range(INPUTS_BEFORE_CONTEST + INPUTS_TO_COMPARE + 4):  # after which the runtimes have competed
        boxes, scores = detect(frame_with_a_person(7))
        np.testing.assert_allclose(boxes, [[16, 16, 32, 32]], atol=0.5)
        np.testing.assert_allclose(scores, [0.88], atol=0.02)


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_cpus_runtimes_compete(precision):
    names = list(BACKENDS["cpu"].sessions(bright_cell_detector(), 1, precision).openers)
    assert names[:2] == ["ONNX Runtime", "OpenVINO"]


def test_int8_that_loses_people_writes_nothing(cli, footage, tmp_path):
    """Every frame that calibrates is dim, so the people in the others are clipped."""
    frames = [frame_with_a_person(cell, 255 if cell % 2 else 40) for cell in range(24)]
    result = cli("detector", "--int8", "--data", footage(frames))
    assert "int8 finds 0 of fp32's 12 people" in result.err
    assert not result.ok
    assert not (tmp_path / "detector.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--int8", "as --data"),
        ("--data footage", "Add --int8 or --fp16"),
        ("--int8 --fp16 --data footage", "alternatives"),
        ("--int8 --data missing.mp4", "There is no file"),
        ("--fp16 --data footage", "finds 0 people in the 2 frames"),
        ("--int8 --data footage --out footage/0.png --overwrite", "input"),
    ],
)
def test_a_precision_that_cannot_be_checked_is_refused(cli, footage, tmp_path, options, message):
    footage([frame_with_a_person(0, level=0)] * 4)
    assert message in cli("detector", *options.split()).err
    assert not (tmp_path / "detector.onnx").exists()


def test_the_frames_are_spread_over_the_footage(footage):
    folder = footage(frame_with_a_person(0, level) for level in range(10))
    assert [frame.max() for frame in spread_frames(read_video(folder), 4)] == [0, 3, 5, 8]
    assert len(spread_frames(read_video(folder), 24)) == 10


def test_people_who_are_lost_or_added_both_count():
    def crowd(places):
        return Detections(np.array([[x, 0, x + 1, 1] for x in places], float), np.ones(len(places)))

    assert require_same_people([crowd(range(20))], [crowd(range(19))], "int8") == ("int8", 1, 20, 1, 0, 1)
    with pytest.raises(ReidError, match=r"19 of fp32's 20 people .* and 1 others"):
        require_same_people([crowd(range(20))], [crowd(range(1, 21))], "int8")


def test_a_gpu_tries_int8_with_signed_activations_and_the_rest_in_fp16(tmp_path, monkeypatch):
    inputs = {"images": np.float32(frame_with_a_person(7) / 255).transpose(2, 0, 1)[None]}
    quantised = detector_precisions.in_int8(bright_cell_detector(), [inputs])
    for_gpu = with_fp16_body(with_signed_activations(quantised))
    types = {tuple(tensor.dims): tensor.data_type for tensor in for_gpu.graph.initializer}
    assert (types[64, 64, 1, 1], types[64, 2]) == (TensorProto.INT8, TensorProto.FLOAT16)
    assert TensorProto.UINT8 not in {tensor.data_type for tensor in for_gpu.graph.initializer}
    expected = OnnxRuntimeSession(bright_cell_detector()).run(inputs)["logits"]
    got = detector_precisions.checking_session(for_gpu, "fp16").run(inputs)["logits"]
    np.testing.assert_allclose(got, expected, atol=0.02)
    onnx.save(for_gpu, tmp_path / "int8.onnx")
    assert len(through_rtx(tmp_path / "int8.onnx")) == 1

    offered, cpu_sessions = [], BACKENDS["cpu"].sessions

    def sessions(model, *options):
        offered.append(is_quantised(model))
        return cpu_sessions(model, *options)

    monkeypatch.setattr(BACKENDS["cpu"], "uses_gpu", True)
    monkeypatch.setattr(BACKENDS["cpu"], "sessions", sessions)
    onnx.save(quantised, tmp_path / "detector.onnx")
    assert len(Detector(tmp_path / "detector.onnx", "cpu")(frame_with_a_person(7)).boxes) == 1
    assert offered == [False, True]  # the exact form comes first
