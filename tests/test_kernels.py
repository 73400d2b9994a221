"""The kernels against float64 references: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from reid_fast.errors import ReidError
from reid_fast.kernels import mda, nca, pcl, support
from reid_fast.kernels.support import TOLERANCE, worst_error
from tests.helpers import DEVICE

pytestmark = [pytest.mark.skipif(not support.HAS_TRITON, reason="needs Triton"), pytest.mark.kernels]

LAYOUTS = ("contiguous", "transposed", "sliced")


def maker(dtype=torch.float32, layout="contiguous"):
    generator = torch.Generator().manual_seed(0)

    def random(*shape, scale=1.0):
        values = (scale * torch.randn(shape, generator=generator)).to(DEVICE, dtype)
        if layout == "transposed":
            order = list(reversed(range(len(shape))))
            return values.permute(order).contiguous().permute(order)
        if layout == "sliced":  # NaN all around, so that a stray read shows
            wider = values.new_full([2 * side + 1 for side in shape], torch.nan)
            return wider[(slice(1, None, 2),) * len(shape)].copy_(values)
        return values

    return random


def nca_case(random, B, N, D):
    arguments = random(B, N, D), random(B, N, D), random(B, N, D), random(B, D), random(D, scale=2 / D**0.5)
    return nca.nca_fused, nca.nca_split_reference, arguments


def mda_case(random, B, _, D):
    return mda.mda_fused, mda.decouple_reference, (random(B, D), random(B, D), random(B, 2), random(B, 1) > 0)


def pcl_case(random, B, N, C):
    return pcl.pcl_fused, pcl.pcl_reference, (random(B, N, C, scale=3), random(B, N, C), 0.75)


each_kernel = pytest.mark.parametrize("case", [nca_case, mda_case, pcl_case])


@pytest.fixture(autouse=True)
def nan_in_empty_tensors(monkeypatch):
    """An output that a kernel leaves unwritten must not pass by luck."""

    def poisoned(tensor, size, **options):
        return tensor.new_zeros(size, **options).fill_(torch.nan if tensor.is_floating_point() else 0)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@each_kernel
@pytest.mark.parametrize("shape", [(1, 2, 3), (2, 32, 256), (3, 7, 130), (1, 45, 300), (1, 67, 17)])
def test_values_and_gradients_on_awkward_shapes(case, shape):
    assert worst_error(*case(maker(), *shape)) <= TOLERANCE[torch.float32]


@each_kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_values_and_gradients_for_each_type_and_layout(case, layout, dtype):
    assert worst_error(*case(maker(dtype, layout), 3, 5, 70)) <= TOLERANCE[dtype]


def test_one_pixel():
    random = maker()
    assert pcl.pcl_fused(random(2, 1, 8), random(2, 1, 8), 0.75).item() == pytest.approx(0, abs=1e-6)
    fused, _, (u, v, t, c, q) = nca_case(random, 2, 1, 8)
    torch.testing.assert_close(fused(u, v, t, c, q), c + t[:, 0])


def test_pcl_with_a_sharp_softmax_and_a_dead_pixel():
    random = maker()
    q, p = random(2, 37, 24), random(2, 37, 24)
    assert worst_error(pcl.pcl_fused, pcl.pcl_reference, (q, p, 0.005)) <= 1e-4  # logits are 200 times cosines
    q[0, 3] = p[1, 5] = 0
    assert worst_error(pcl.pcl_fused, pcl.pcl_reference, (q, p, 0.75)) <= TOLERANCE[torch.float32]


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_nca_with_saturated_tanh_and_softmax():
    fused, reference, (u, v, t, c, q) = nca_case(maker(), 2, 19, 40)
    arguments = 30 * u, 30 * v, t, c, 300 * q
    torch.testing.assert_close(fused(*arguments), reference(*arguments), atol=1e-3, rtol=0)


def test_splitting_w_changes_nothing():
    random = maker(torch.float64)
    arguments = [x.cpu() for x in (random(2, 5, 6), random(2, 6), random(6, 12), random(6), random(6))]
    torch.testing.assert_close(nca.nca(*arguments), nca.nca_reference(*arguments))


@each_kernel
def test_mismatched_shapes_are_refused(case):
    fused, _, (first, *rest) = case(maker(), 2, 5, 8)
    with pytest.raises(RuntimeError, match="one shape"):
        fused(first[..., :4], *rest)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else [result]
        self.elements = max([self.elements, *(x.numel() for x in outputs if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize("case", [nca_case, pcl_case])
def test_nothing_larger_than_the_input_is_stored(case, monkeypatch):
    fused, _, arguments = case(maker(), 1, 40, 8)
    arguments[0].requires_grad_()
    fused(*arguments)  # the first use has its own inputs
    sizes = []
    module = nca if case is nca_case else pcl

    def watch(kernel, grid, *values, **options):
        sizes.extend(x.numel() for x in values if isinstance(x, torch.Tensor))
        support.launch(kernel, grid, *values, **options)

    monkeypatch.setattr(module, "launch", watch)
    with LargestTensor() as largest:
        fused(*arguments).sum().backward()
    assert max(largest.elements, *sizes) == 40 * 8


@each_kernel
def test_under_autocast_and_compile(case, monkeypatch):
    monkeypatch.undo()
    fused, reference, arguments = case(maker(), 2, 6, 16)

    def after_a_product(operation):
        def call(first, *rest):
            with torch.autocast(DEVICE, torch.bfloat16):
                return operation(first @ torch.eye(16, dtype=first.dtype, device=DEVICE), *rest)

        return call

    compiled = torch.compile(
        after_a_product(fused), fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    assert worst_error(compiled, after_a_product(reference), arguments) <= TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(("case", "name"), [(nca_case, "nca"), (mda_case, "mda"), (pcl_case, "pcl")])
def test_custom_op_contract(case, name, monkeypatch):
    monkeypatch.undo()
    _, _, arguments = case(maker(layout="transposed"), 2, 3, 8)
    arguments[0].requires_grad_()
    results = torch.library.opcheck(getattr(torch.ops.reid_fast, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_a_wrong_kernel_is_refused_on_first_use(monkeypatch):
    def launch_backwards(kernel, grid, *values):
        support.launch(kernel, grid, *values)
        if kernel is mda._backward_kernel:
            values[4].neg_()

    monkeypatch.setattr(mda, "launch", launch_backwards)
    support._check_once.cache_clear()
    fused, _, arguments = mda_case(maker(), 2, 1, 8)
    for _ in range(2):
        with pytest.raises(ReidError, match="differs from its reference"), torch.inference_mode():
            fused(*arguments)


@pytest.mark.gpu
@each_kernel
def test_forward_and_backward_replay_in_a_cuda_graph(case):
    fused, reference, arguments = case(maker(), 4, 32, 256)
    first = arguments[0].requires_grad_()

    def both(operation):
        value = operation(*arguments)
        return value.detach(), torch.autograd.grad(value.square().sum(), first)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both(fused)
    with torch.cuda.graph(graph, stream=stream):
        replayed = both(fused)
    with torch.no_grad():
        first.neg_()
    graph.replay()
    torch.testing.assert_close(replayed, both(reference), atol=1e-4, rtol=1e-4)
