"""The inference kernels, and the folded networks with them in place."""

import pytest
import torch

from reid_fast.kernels import epilogue, linear, norm, support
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
    stripes = random(3, 4, 37)
    stripes[1, 2] = 0
    assert_agrees(norm.unit_stripes, norm.unit_stripes_reference, stripes)


@pytest.mark.parametrize(("activation", "layout"), list(zip(("none", "relu", "gelu"), LAYOUTS, strict=True)))
@pytest.mark.parametrize("batch", [1, 17])
def test_linear(activation, layout, batch):
    x, dense = maker(torch.float16, layout)(batch, 33, 150), maker(torch.float16)
    assert_agrees(linear.linear, linear.linear_reference, x, dense(131, 150, scale=0.1), dense(131), activation)


@each_network
@each_type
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
    fused = fuse(folded, traced_on, lambda choices, arguments: chosen.append(choices["triton"]) or "triton")
    assert len(set(chosen)) >= 2
    assert (fused(*used_on) * folded(*used_on)).sum(dim=1).min() >= (0.99999 if dtype == torch.float32 else 0.999)


def test_the_fastest_implementation_that_is_right_is_chosen_and_timed_once_on_a_machine(tmp_path):
    choices = {"library": torch.abs, "right": lambda x: x.square().sqrt(), "wrong": torch.neg, "fails": lambda x: x[9]}
    costs = {choices[name]: cost for name, cost in {"library": 4, "right": 3, "wrong": 1, "fails": 2}.items()}
    for _ in range(2):  # the second tuner stands for a later process, and has no cost left to look up
        tuner = Tuner(lambda call: costs.pop(call.func), Winners(tmp_path))
        assert tuner(choices, (torch.randn(5).abs() + 1,)) == "right"
