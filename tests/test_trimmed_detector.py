"""A detector without its input's padding and its needless work, which is used only where it finds the same people."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from reid_fast import Detector
from reid_fast.onboard.detection.rewrites import simplify_yolox
from reid_fast.runtime import session_contest
from reid_fast.runtime.backends.cpu import backend
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.onnx_network import INPUTS_BEFORE_CONTEST

CORNERS = ("00", "10", "01", "11")
STRIDES = (8, 16, 32)


def yolox(seeing_padding=False):
    """With YOLOX's first layer and head, and three classes. A bright cell of 32 pixels is a person."""
    slices = "".join(
        f"rows{c} = Slice (images, at{c[0]}, end, down, two)\n part{c} = Slice (rows{c}, at{c[1]}, end, across, two)\n"
        for c in CORNERS
    )
    heads = "".join(
        f"""pooled{s} = AveragePool <kernel_shape = [{s // 2}, {s // 2}], strides = [{s // 2}, {s // 2}]> (features)
        box{s} = Conv (pooled{s}, boxes)
        logit{s} = Conv (pooled{s}, objects, prior{s})
        object{s} = Sigmoid (logit{s})
        logits{s} = Conv (pooled{s}, classes, class_priors)
        scores{s} = Sigmoid (logits{s})
        map{s} = Concat <axis = 1> (box{s}, object{s}, scores{s})
        flat{s} = Reshape (map{s}, shape{s})
        """
        for s in STRIDES
    )
    context = "mean = GlobalAveragePool (stem)\n features = Sub (stem, mean)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 19]>
        yolox (float[1, 3, 128, 128] images) => (float[1, 336, 8] output) {{
            {slices}
            stacked = Concat <axis = 1> ({", ".join(f"part{c}" for c in CORNERS)})
            stem = Conv <pads = [1, 1, 1, 1]> (stacked, first)
            {context if seeing_padding else "features = Identity (stem)"}
            {heads}
            joined = Concat <axis = 2> (flat8, flat16, flat32)
            output = Transpose <perm = [0, 2, 1]> (joined)
        }}""")
    rng = np.random.default_rng(0)
    floats = {
        "first": rng.uniform(0, 2 / 108 / 255, (4, 12, 3, 3)),
        "boxes": rng.normal(0, 0.05, (4, 4, 1, 1)),
        "objects": np.full((1, 4, 1, 1), 2.5),
        "classes": rng.uniform(0, 0.2, (3, 4, 1, 1)),
        "class_priors": [3, 0, -3],
        "prior8": [-50],
        "prior16": [-50],
        "prior32": [-6 if seeing_padding else -8.5],
    }
    integers = {"at0": [0], "at1": [1], "end": [9999], "down": [2], "across": [3], "two": [2]}
    integers |= {f"shape{s}": [1, 8, -1] for s in STRIDES}
    for values, kind in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(numpy_helper.from_array(np.array(v, kind), name) for name, v in values.items())
    onnx.helper.set_model_props(model, {"names": "['person', 'car', 'dog']"})
    return model


def test_a_simplified_yolox_gives_the_same_values_for_the_classes_that_it_keeps():
    images = {"images": np.random.default_rng(0).uniform(0, 255, (1, 3, 128, 128)).astype(np.float32)}
    model = yolox()
    expected = OnnxRuntimeSession(model).run(images)["output"]
    simplify_yolox(model, 2)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert "Slice" not in {node.op_type for node in model.graph.node}
    np.testing.assert_allclose(OnnxRuntimeSession(model).run(images)["output"], expected[..., :7], atol=1e-5)


def frame_with_a_person(height):
    frame = np.zeros((height, 128, 3), np.uint8)
    frame[height - 64 : height - 32, 32:64] = 255
    return frame


@pytest.fixture
def compete(tmp_path, monkeypatch, caplog):
    """Holds the contest on wide frames. A trimmed form wins unless it drops out, however the timing goes."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(backend, "_usable_runtimes", lambda **_: [backend.ONNX_RUNTIME])
    monkeypatch.setattr(session_contest, "winner", lambda candidates: candidates[-1].name)
    caplog.set_level(logging.INFO, "reid_fast")

    def open_and_run(model):
        onnx.save(model, tmp_path / "yolox.onnx")
        detect, frame = Detector(tmp_path / "yolox.onnx", "cpu", threads=1), frame_with_a_person(64)
        expected = detect(frame)
        assert len(expected.boxes) == 1
        with ThreadPoolExecutor(2) as threads:
            count = INPUTS_BEFORE_CONTEST + session_contest.INPUTS_TO_COMPARE + 2
            for boxes, scores in threads.map(detect, [frame] * count):
                np.testing.assert_allclose(boxes, expected.boxes, atol=1e-3)
                np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
        return detect

    return open_and_run


def test_a_wide_frame_loses_its_padding_and_a_taller_one_keeps_its_people(compete, caplog, monkeypatch):
    detect = compete(yolox())
    assert "The trimmed ONNX Runtime graph takes" in caplog.text
    shapes, run = [], OnnxRuntimeSession.run
    monkeypatch.setattr(OnnxRuntimeSession, "run", lambda self, x: shapes.append(x["images"].shape) or run(self, x))
    detect(frame_with_a_person(64))
    assert len(detect(frame_with_a_person(128)).boxes) == 1
    assert shapes == [(1, 3, 64, 128), (1, 3, 128, 128)]


def test_a_network_that_needs_its_padding_keeps_it(compete, caplog):
    compete(yolox(seeing_padding=True))
    assert "The trimmed ONNX Runtime graph is not used: it does not find the same people" in caplog.text


def test_a_network_with_its_size_built_in_keeps_it(compete, caplog):
    model = yolox()
    model.graph.node[-1].output[0] = "table"
    model.graph.node.append(onnx.helper.make_node("Add", ["table", "anchors"], ["output"]))
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((336, 1), np.float32), "anchors"))
    compete(model)
    assert "The trimmed ONNX Runtime graph is not used: the network takes no other size" in caplog.text
