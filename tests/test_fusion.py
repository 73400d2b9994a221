"""The inference kernels, and the folded networks with them in place."""

from functools import partial

import pytest
import torch

from reid_fast.kernels import attention, conv, epilogue, norm, stem, support
from reid_fast.models.registry import fold
from reid_fast.runtime.backends.cuda.fusion import fuse
from reid_fast.runtime.backends.cuda.tuning import Tuner
from reid_fast.runtime.contest import Winners
from tests.helpers import DEVICE, each_network, lively_network
from tests.test_kernels import LAYOUTS, maker

pytestmark = [pytest.mark.skipif(not support.HAS_TRITON, reason="needs Triton"), pytest.mark.kernels]
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def assert_agrees(kernel, reference, *arguments):
    want = reference(*(x.double() if torch.is_tensor(x) else x for x in arguments))
    got = kernel(*arguments)
    for a, b in zip(*(x if isinstance(x, tuple) else [x] for x in (got, want)), strict=True):
        assert a.shape == b.shape
        assert (a - b).abs().max() <= {torch.float32: 2e-5, torch.float16: 4e-3}[a.dtype] * b.abs().max()


@each_type
@pytest.mark.parametrize("with_shortcut", [False, True])
def test_epilogue(dtype, with_shortcut):
    random = maker(dtype)
    x, shortcut = (random(3, 7, 5, 21).permute(0, 3, 1, 2) for _ in range(2))
    assert_agrees(epilogue.epilogue_, epilogue.epilogue_reference, x, random(21), shortcut if with_shortcut else None)


@each_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_norms(dtype, layout):
    random, dense = maker(dtype, layout), maker(dtype)
    for other in (random(2, 5, 75), random(1, 5, 75)):
        assert_agrees(norm.add_norm, norm.add_norm_reference, random(2, 5, 75) + 9, other, dense(75), dense(75), 1e-6)
    arguments = random(2, 5, 75), random(2, 4, 75), dense(75), dense(75), 1e-6, random(2, 1, 75)
    assert_agrees(norm.add_norm, norm.add_norm_reference, *arguments)
    stripes = random(3, 4, 37)
    stripes[1, 2] = 0
    assert_agrees(norm.unit_stripes, norm.unit_stripes_reference, stripes)


@pytest.mark.parametrize("tiling", conv.TILINGS, ids=str)
@pytest.mark.parametrize(("side", "stride", "channels", "activation"), [(3, 1, 72, "relu"), (1, 2, 21, "none")])
def test_conv(tiling, side, stride, channels, activation):
    def maps(*shape):
        return maker(torch.float16)(*shape).permute(0, 3, 1, 2)

    x, weight, bias = maps(3, 7, 4, channels), maps(37, side, side, channels) / 8, maker(torch.float16)(37)
    shortcut = maps(3, 7, 4, 37) if stride == 1 else None
    assert_agrees(partial(conv.conv, tiling=tiling), conv.conv_reference, x, weight, bias, shortcut, activation, stride)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
def test_linear_on_patch_tokens_and_on_class_tokens(activation):
    random = maker(torch.float16)
    tokens, weights = random(3, 34, 152), (random(131, 152, scale=0.1), random(131))
    linear = partial(conv.linear, tiling=conv.TILINGS[3])
    assert_agrees(linear, conv.linear_reference, tokens[:, 1:], *weights, random(3, 33, 131), activation)
    assert_agrees(linear, conv.linear_reference, tokens[:, 0], *weights, None, activation)


@pytest.mark.parametrize("side", [3, 7])
def test_stem_and_pooling(side):
    random = maker(torch.float16)
    images = (random(2, 13, 10, 3) * 60 + 128).clamp(0, 255).byte()
    weight = random(24, side, side, 3, scale=0.01).permute(0, 3, 1, 2)
    assert_agrees(stem.stem, stem.stem_reference, images, random(3, 1, 1) + 110, weight, random(24), 2)
    assert_agrees(stem.pool, stem.pool_reference, random(2, 7, 6, 24).permute(0, 3, 1, 2))


@pytest.mark.parametrize("tiling", attention.TILINGS, ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(33, 64), (128, 16), (150, 24)])
def test_attention(tiling, tokens, width):
    q, k, v = maker(torch.float16)(2, tokens, 3, 2, width, scale=2).permute(2, 0, 3, 1, 4)
    assert_agrees(partial(attention.attention, tiling=tiling), attention.attention_reference, q, k, v)


@each_network
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.full), torch.float16])
def test_a_fused_network_gives_the_folded_one_s_embeddings(network, dtype):
    folded = fold(lively_network(network=network), "visible").to(DEVICE, memory_format=torch.channels_last)
    if dtype == torch.float16:
        folded.to_fp16(except_stages=())
    torch.manual_seed(0)
    traced_on, used_on = (
        (torch.randint(256, (2, 64, 32, 3), dtype=torch.uint8).to(DEVICE), codes.to(DEVICE))
        for codes in torch.eye(2, dtype=torch.int32)
    )
    chosen = []

    def our_own(choices, arguments):
        chosen.append(choices["library"])
        return list(choices)[-1]

    fused = fuse(folded, traced_on, our_own)
    assert len(set(chosen)) >= 2
    assert (fused(*used_on) * folded(*used_on)).sum(dim=1).min() >= (0.99999 if dtype == torch.float32 else 0.999)


def test_the_fastest_implementation_that_is_right_is_chosen_and_timed_once_on_a_machine(tmp_path):
    choices = {"library": torch.abs, "right": lambda x: x.square().sqrt(), "wrong": torch.neg, "fails": lambda x: x[9]}
    costs = {choices[name]: cost for name, cost in {"library": 4, "right": 3, "wrong": 1, "fails": 2}.items()}
    for _ in range(2):  # the second tuner stands for a later process, and has no cost left to look up
        tuner = Tuner(lambda call: costs.pop(call.func), Winners(tmp_path))
        assert tuner(choices, (torch.randn(5).abs() + 1,)) == "right"
