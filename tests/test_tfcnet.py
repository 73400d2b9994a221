import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import reid_fast
from reid_fast import ReidError
from reid_fast.core.types import MODALITIES
from reid_fast.export import portable
from reid_fast.formats.networks import TFCNetConfig
from reid_fast.kernels import resize, support
from reid_fast.models.devices import exact_float32
from reid_fast.models.registry import fold
from reid_fast.models.tfcnet import TFCNet
from reid_fast.models.tfcnet.objective import hetero_centre, hetero_centre_triplet
from reid_fast.training.loop import train
from tests.helpers import DEVICE, batch, lively_network, planar, tiny_recipe


def test_the_published_size_and_the_input_of_each_transformer():
    with torch.device("meta"):
        network, seen = TFCNet(TFCNetConfig(), ["visible"]), []
        stream = network.stream("visible")
        for encoder in (*stream.transformers.hfa.values(), stream.transformers.gfc):
            encoder.register_forward_pre_hook(
                lambda e, x: seen.append((*x[0].shape[1:], len(e.layers), e.layers[0].heads))
            )
        assert stream(torch.empty(2, 3, 288, 144), network.ops).shape == (2, 2048, 6, 1)
    assert seen == [(256, 72, 36, 3, 16), (1024, 36, 18, 1, 16), (2048, 18, 9, 8, 16), (1024, 18, 9, 1, 4)]
    assert (round(sum(p.numel() for p in network.parameters()) / 1e6), network.dimension) == (247, 3072)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("model.depths=0,0,0,0", "model.gfc_depth=0"),
        ("model.depths=1,0,0,0", "model.height=92", "model.width=92"),
        ("model.depths=0,1,1,1", "model.patch=2", "model.ffn_ratio=2"),
        ("model.aggregation=skip",),
    ],
)
def test_each_folded_stream_equals_the_network_on_a_mixed_batch(overrides):
    network = lively_network(*overrides, network="tfcnet").double()
    images, modality = batch(network.config.size)
    expected = F.normalize(network(planar(images).double(), modality).descriptor)
    for code, name in enumerate(MODALITIES):
        rows = modality == code
        torch.testing.assert_close(fold(network, name)(images[rows], modality[rows]), expected[rows])
    assert (fold(network, "visible")(images, modality)[1] - expected[1]).abs().max() > 0.01


sides = st.tuples(st.integers(1, 9), st.integers(1, 8), st.integers(1, 8))


@given(sides, sides, st.booleans())
def test_the_onnx_form_of_s_is_exact(source, target, halving):
    a = torch.randn(2, source[0], *([2 * side for side in target[1:]] if halving else source[1:]), dtype=torch.float64)
    torch.testing.assert_close(portable.resize(a, torch.Size(target)), resize.resize_reference(a, target))


def test_attention_in_chunks_is_exact(monkeypatch):
    monkeypatch.setattr(portable, "_SCORES_PER_IMAGE", 2 * 7 * 7)
    q, k, v = torch.randn(3, 2, 5, 7, 4)
    torch.testing.assert_close(portable.attention(q, k, v), F.scaled_dot_product_attention(q, k, v))


@pytest.mark.kernels
@pytest.mark.skipif(not support.HAS_TRITON, reason="needs Triton")
def test_the_network_trains_alike_through_the_kernels(monkeypatch):
    monkeypatch.setattr(resize, "uses_triton", lambda _: True)
    plain = lively_network("model.height=32", network="tfcnet").to(DEVICE)
    fused = TFCNet(plain.config, MODALITIES, fused=True).to(DEVICE).eval()
    fused.load_state_dict(plain.state_dict())
    images, modality = (x.to(DEVICE) for x in batch(plain.config.size, 1))
    with exact_float32():
        for network in (plain, fused):
            network(planar(images), modality).descriptor[:, ::2].sum().backward()
    gradients = [[p.grad for p in network.stream("visible").transformers.parameters()] for network in (plain, fused)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_centre_losses_by_hand():
    centres = torch.tensor([[0.0, 1.0, 5.0], [0.5, 3.0, 5.0]])[..., None, None]  # two modalities, three people
    assert hetero_centre(centres).item() == pytest.approx(0.5 + 2, abs=1e-5)
    first, second = (0.7 + 0.5 - 1) + (0.7 + 2 - 1), 0.7 + 2 - 2
    are_strangers = ~torch.eye(3, dtype=torch.bool)
    assert hetero_centre_triplet(centres, are_strangers, 0.7).item() == pytest.approx(first + second, abs=1e-5)


def test_a_visible_only_set_gets_one_stream_and_image_triplets(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("infrared"))
    run = train(
        tiny_recipe("schedule.steps=3", "optimizer.name=nesterov", "precision=mixed", network="tfcnet"),
        root,
        tmp_path / "run",
    )
    assert list(reid_fast.load(run.folder).network.streams) == ["visible"]
    log = (run.folder / "metrics.jsonl").read_text()
    assert ("triplet" in log, "centre" in log) == (True, False)


@pytest.mark.parametrize(
    ("override", "cause"), [("model.stripes=3", "stripes"), ("model.heads=7", "heads"), ("model.patch=3", "patch")]
)
def test_unusable_settings(override, cause):
    with pytest.raises(ReidError, match=f"{cause} do"):
        TFCNet(tiny_recipe(override, network="tfcnet").model, MODALITIES)
