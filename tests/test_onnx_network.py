"""Somebody else's network: its fp16 form, and the choice between that and fp32."""

import time

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, numpy_helper

from reid_fast import ReidError
from reid_fast.export.fp16 import emulating_session
from reid_fast.runtime.backends import BACKENDS
from reid_fast.runtime.backends.base import Sessions
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.contest import Winners
from reid_fast.runtime.engine import Session
from reid_fast.runtime.fp16 import with_fp16_body
from reid_fast.runtime.onnx_network import INPUTS_BEFORE_CONTEST, OnnxNetwork
from tests.helpers import through_rtx

NETWORK = """
<ir_version: 10, opset_import: ["": 19]>
detector (float[1, 3, 8, 8] images) => (float[1, 4, 16, 16] boxes)
<float[4] scales = {1, 1, 2, 2}, float left = {1500.25}>
{
    features = Conv(images, first)
    active = Relu(features)
    larger = Resize(active, "", scales)
    offsets = Conv(larger, second)
    boxes = Add(offsets, left)
}
"""
IMAGES = {"images": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}


def network(first_weight=1.0):
    model, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(1)
    for name, weight in (
        ("first", first_weight * rng.normal(size=(8, 3, 1, 1))),
        ("second", rng.normal(size=(4, 8, 1, 1))),
    ):
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    return model


def weight_types(model):
    return [tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) == 4]


def test_the_products_go_to_fp16_and_the_coordinates_do_not(tmp_path):
    lowered = with_fp16_body(network())
    onnx.checker.check_model(lowered, full_check=True)
    onnx.save(lowered, tmp_path / "fp16.onnx")
    assert weight_types(lowered) == [TensorProto.FLOAT16] * 2
    assert [node.op_type for node in lowered.graph.node].count("Cast") == 2
    error = np.abs(emulating_session(lowered).run(IMAGES)["boxes"] - OnnxRuntimeSession(network()).run(IMAGES)["boxes"])
    assert 0 < error.max() < 0.02  # near 1,500, fp16 has steps of 1
    assert through_rtx(tmp_path / "fp16.onnx")


def test_a_weight_that_would_overflow_stays_and_fp16_is_not_lowered_twice():
    assert sorted(weight_types(with_fp16_body(network(1e5)))) == [TensorProto.FLOAT, TensorProto.FLOAT16]
    assert with_fp16_body(with_fp16_body(network())) is None


class Echo(Session):
    """Gives its input back, changed by `change`. The exact one is the slower."""

    def __init__(self, name, change, log):
        self.name, self.change, self.log = name, change, log

    def run(self, inputs):
        self.log.append(self.name)
        time.sleep(0.005 * (self.name == "fp32"))
        return {"people": self.change(inputs["images"])}


def agree(exact, fast):
    return bool(np.allclose(exact["people"], fast["people"])) if exact["people"].any() else None


@pytest.fixture
def open_with(monkeypatch, tmp_path):
    def open_network(change):
        log = []
        openers = {"fp32": lambda: Echo("fp32", np.copy, log), "fp16": lambda: Echo("fp16", change, log)}
        monkeypatch.setattr(BACKENDS["cpu"], "sessions", lambda *_: Sessions(openers, Winners(tmp_path)))
        opened = OnnxNetwork(network(), IMAGES, "cpu", agree)

        def run(value, times=1):
            log.clear()
            outputs = [opened.run({"images": np.full(3, value, np.float32)})["people"][0] for _ in range(times)]
            assert outputs == [value] * times
            return log

        return run

    return open_network


def test_fp16_is_kept_once_it_has_agreed_on_people_and_is_remembered(open_with):
    run = open_with(np.copy)
    assert set(run(0, times=30)) == {"fp32"}  # empty frames prove nothing
    assert run(1, times=16).count("fp16") == 1 + 16  # its first call is not timed
    assert run(1) == open_with(np.copy)(1) == ["fp16"]


def test_fp16_that_finds_other_people_is_never_used(open_with):
    run = open_with(lambda values: 2 * values)
    run(1, times=INPUTS_BEFORE_CONTEST + 16)
    assert run(1) == open_with(np.copy)(1) == ["fp32"]


def test_a_later_overflow_costs_no_frame(open_with):
    run = open_with(lambda values: np.where(values > 9, np.inf, values))
    run(1, times=INPUTS_BEFORE_CONTEST + 16)
    assert run(10) == ["fp16", "fp32"]
    assert run(1) == ["fp32"]


def test_an_operation_that_nothing_runs_is_named():
    model = network()
    model.graph.node[1].op_type = "Unheard"
    with pytest.raises(ReidError, match=r"Unheard.*standard operations"):
        OnnxNetwork(model, IMAGES, "cpu", agree)
