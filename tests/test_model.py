import math

import pytest
import torch
import torch.nn.functional as F

from reid_fast import ReidError
from reid_fast.formats.networks import EdgeConfig, HFFConfig
from reid_fast.kernels import decouple, mda, nca, support
from reid_fast.kernels.pcl import pcl_reference
from reid_fast.models.devices import exact_float32
from reid_fast.models.hff.network import HFF, MDA
from reid_fast.models.losses import batch_hard_triplet, identity_loss, supervised_contrast
from reid_fast.models.registry import create_network, fold
from tests.helpers import DEVICE, batch, lively_network, planar, tiny_recipe


@pytest.mark.parametrize(("height", "width", "pixels"), [(256, 128, 32), (288, 144, 45)])
def test_the_published_size(height, width, pixels):
    with torch.device("meta"):
        network = HFF(HFFConfig(height=height, width=width)).eval()
        features = network(torch.empty(2, 3, height, width), torch.zeros(2, dtype=torch.int32))
    assert (features.pixels.shape, features.descriptor.shape) == ((2, pixels, 512), (2, 768))
    assert round(sum(p.numel() for p in network.parameters()) / 1e6) == 87


def test_nca_equation_by_loops():
    t, c, W, b, q = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 4), (4,), (4, 8), (4,), (4,)))
    theta = torch.stack([sum(q @ torch.tanh(W @ torch.cat([t_i, t_j]) + b) for t_j in t) / 3 for t_i in t])
    torch.testing.assert_close(nca.nca_reference(t[None], c[None], W, b, q)[0], c + theta.softmax(0) @ t)


def test_mda_equation_for_a_pair():
    c, W, b, Q = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 4), (4, 8), (4,), (8, 2)))
    z = c.flatten()  # infrared, then visible
    expected = c - (z @ Q).softmax(0)[:, None] * torch.tanh(W @ z + b)
    torch.testing.assert_close(mda.mda_reference(c, c.flip(0), torch.tensor([1, 0]), W, b, Q), expected)


def test_pcl_for_identical_and_for_orthogonal_pixels():
    same, apart = torch.ones(1, 32, 8), 5 * torch.eye(32)[None]
    assert pcl_reference(same, same, 0.75).item() == pytest.approx(math.log(32))
    assert pcl_reference(apart, apart, 0.75).item() == pytest.approx(math.log(1 + 31 * math.exp(-1 / 0.75)))


def all_others(labels):
    return labels[:, None] != torch.arange(labels.max() + 1)


def test_triplet_loss_takes_the_hardest_pair():
    points, labels = (
        torch.tensor([[0.0], [3.0], [4.0], [9.0]], requires_grad=True),
        torch.tensor([0, 0, 1, 1]),
    )
    loss = batch_hard_triplet(points, labels, all_others(labels), margin=0.5)
    assert loss.item() == pytest.approx((0 + 2.5 + 4.5 + 0) / 4)
    assert torch.autograd.grad(loss, points)[0].isfinite().all()


@pytest.mark.parametrize("partner", ["mean", "identity"])
def test_an_embedding_depends_on_one_image_and_its_modality(partner):
    network = lively_network(f"model.partner={partner}")
    images, modality = batch(network.config.size)
    together = network(planar(images), modality).descriptor
    alone = torch.cat([network(planar(images[[i]]), modality[[i]]).descriptor for i in range(4)])
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=1e-3)
    assert (network(planar(images), 1 - modality).descriptor - together).abs().max() > 0.05


def test_mda_partners_in_training():
    c, modality = torch.arange(4.0)[:, None], torch.tensor([1, 1, 0, 0])
    by_mean, by_identity, one_modality = MDA(1, False, False), MDA(1, True, False), MDA(1, True, False)
    assert by_mean._training_partner(c, modality).flatten().tolist() == [2.5, 2.5, 0.5, 0.5]
    assert by_mean.running_mean.flatten().tolist() == pytest.approx([0.25, 0.05])
    assert by_identity._training_partner(c, modality).flatten().tolist() == [2, 3, 0, 1]
    for _ in range(2):
        assert not one_modality._training_partner(c, 0 * modality).any()


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("model.neck=false", "model.last_stride=2", "model.height=80", "model.width=48"),
        ("model.nca=false",),
        ("model.mda=false",),
        ("model.nca=false", "model.mda=false", "model.backbone=resnet18"),
    ],
)
def test_folding_changes_no_result_and_leaves_the_network_alone(overrides):
    network = lively_network(*overrides).double()
    images, modality = batch(network.config.size)
    folded = fold(network, "visible")
    expected = F.normalize(network(planar(images).double(), modality).descriptor)
    torch.testing.assert_close(folded(images, modality), expected)


@pytest.mark.kernels
@pytest.mark.skipif(not support.HAS_TRITON, reason="needs Triton")
def test_the_network_trains_and_folds_alike_through_the_kernels(monkeypatch):
    for module in (nca, mda, decouple):
        monkeypatch.setattr(module, "uses_triton", lambda _: True)
    plain = lively_network().to(DEVICE)
    fused = HFF(plain.config, fused=True).to(DEVICE)
    fused.load_state_dict(plain.state_dict())
    images, modality = (x.to(DEVICE) for x in batch(plain.config.size))
    with exact_float32():
        expected = F.normalize(plain(planar(images), modality).descriptor)
        torch.testing.assert_close(fold(plain, "visible")(images, modality), expected, atol=1e-4, rtol=0)
        for network in (plain, fused):
            network.train()(planar(images), modality).descriptor[:, ::2].pow(3).mean().backward()
    gradients = [{name: p.grad for name, p in network.fusions.named_parameters()} for network in (plain, fused)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.backbone=resnet35", "no model"),
        ("model.backbone=test_vit", "ResNet"),
        ("model.depth=20", "layers"),
    ],
)
def test_unusable_settings(override, cause):
    with pytest.raises(ReidError, match=cause):
        HFF(tiny_recipe(override).model)


def test_the_contrastive_loss_by_loops():
    units, labels = F.normalize(torch.randn(5, 8, generator=torch.Generator().manual_seed(0))), [0, 1, 0, 1, 0]
    expected = 0
    for i in range(5):
        weights = {j: math.exp(units[i] @ units[j] / 0.07) for j in range(5) if j != i}
        own = [-math.log(weight / sum(weights.values())) for j, weight in weights.items() if labels[j] == labels[i]]
        expected += sum(own) / len(own) / 5
    labels = torch.tensor(labels)
    assert supervised_contrast(units, labels, all_others(labels)).item() == pytest.approx(expected, rel=1e-4)


def test_among_all_others_the_identity_loss_is_torch_s_cross_entropy():
    logits, labels = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 3, 1, 2, 3])
    expected = F.cross_entropy(logits.transpose(1, 2), labels[:, None].expand(5, 3), label_smoothing=0.1)
    torch.testing.assert_close(identity_loss(logits, labels, all_others(labels), 0.1), expected)


@pytest.mark.parametrize(("stages", "blocks"), [(2, 4), (2.1, 5), (2.5, 5), (3, 6), (3.5, 7), (4, 8)])
def test_edge_keeps_a_share_of_its_last_stage(stages, blocks):
    with torch.device("meta"):
        network = create_network(EdgeConfig(stages=stages), ["visible"])
        assert network(torch.empty(2, 3, 128, 64), torch.empty(2)).descriptor.shape == (2, 256)
    assert len(network.blocks()) == blocks
