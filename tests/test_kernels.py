"""The kernels against float64 references: on the GPU where there is one, else in Triton's interpreter."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from reid_fast.core.errors import ReidError
from reid_fast.data.preprocess import preprocess_crop
from reid_fast.kernels import crop, decouple, detector_input, mda, nca, pcl, resize, support
from reid_fast.kernels.support import worst_error
from reid_fast.runtime.uploads import DeviceInput
from tests.helpers import DEVICE

pytestmark = [pytest.mark.skipif(not support.HAS_TRITON, reason="needs Triton"), pytest.mark.kernels]

# The largest error in a value or gradient, as a share of the float64 reference's largest entry.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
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
    weights = random(D, 2 * D, scale=D**-0.5), random(D), random(2 * D, 2, scale=D**-0.5)
    return mda.mda_fused, mda.mda_reference, (random(B, D), random(B, D), (random(B) > 0).int(), *weights)


def decouple_case(random, B, _, D):
    arguments = random(B, D), random(B, D), random(B, 2), random(B, 1) > 0
    return decouple.decouple_fused, decouple.decouple_reference, arguments


def pcl_case(random, B, N, C):
    return pcl.pcl_fused, pcl.pcl_reference, (random(B, N, C, scale=3), random(B, N, C), 0.75)


def concat_case(random, B, N, C):
    H, W = min(N, 7), 1 + N // 20
    arguments = random(B, C // 2 + 1, 2 * H - 1, 3), random(B, 5, H, W), C
    return resize.resize_concat_fused, resize.resize_concat_reference, arguments


def add_case(random, B, N, C):
    H, W = min(N, 3), 1 + N // 20
    arguments = random(B, C, H, W), random(B, 2 * C, 2 * H, 2 * W), random(B, C // 3 + 1, 2, 2)
    return resize.resize_add_fused, resize.resize_add_reference, arguments


each_kernel = pytest.mark.parametrize("case", [nca_case, mda_case, pcl_case, concat_case, add_case])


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


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_mda_at_inference(layout, dtype):
    assert worst_error(*decouple_case(maker(dtype, layout), 5, 1, 300), with_gradients=False) <= TOLERANCE[dtype]


def test_mda_on_more_images_than_one_tile_has():
    assert worst_error(*mda_case(maker(), 70, 1, 20)) <= TOLERANCE[torch.float32]


sides = st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 4))
with_fixtures = settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])


@with_fixtures
@given(sides, sides)
def test_resizing_by_any_ratio(source, target):
    random = maker()
    arguments = random(1, *target), random(1, *source)
    assert worst_error(resize.resize_add_fused, resize.resize_add_reference, arguments) <= TOLERANCE[torch.float32]


def test_tokens_and_channels_last_maps_are_read_where_they_lie(monkeypatch):
    random = maker()
    tokens, x = random(2, 24, 8), random(2, 16, 3, 2).contiguous(memory_format=torch.channels_last)
    a = tokens.transpose(1, 2).unflatten(2, (6, 4))
    expected, launched = resize.resize_concat_fused(a, x, 16), []
    monkeypatch.setattr(
        resize, "launch", lambda kernel, grid, *values: launched.append([v.data_ptr() for v in values[:3]])
    )
    result = resize.resize_concat_fused(a, x, 16)
    assert launched == [[tokens.data_ptr(), x.data_ptr(), result.data_ptr()]]
    assert expected.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="one batch size"):
        resize.resize_concat_fused(a[:1], x, 16)


@with_fixtures
@given(st.integers(0, 2**32), st.sampled_from(["visible", "infrared"]), st.sampled_from(["rgb", "bgr", "grey"]))
def test_crops_equal_the_cpu_preprocessing_within_one_grey_level(seed, modality, form):
    rng = np.random.default_rng(seed)
    frame = rng.integers(256, size=(150, 200, 3), dtype=np.uint8)
    view, color = np.s_[:, 10:, 0] if form == "grey" else np.s_[:, 10:], "bgr" if form == "bgr" else "rgb"
    rects = np.array([[*rng.integers(0, 40, 2), *rng.integers(1, 110, 2)], [189, 149, 1, 1], [3, 5, 36, 80]], np.int32)
    out = torch.zeros((3, 40, 18, 3), dtype=torch.uint8, device=DEVICE)
    crop.crop_into(out, torch.from_numpy(frame).to(DEVICE)[view], torch.from_numpy(rects).to(DEVICE), modality, color)
    expected = [preprocess_crop(frame[view][y : y + h, x : x + w], (40, 18), modality, color) for x, y, w, h in rects]
    assert np.abs(out.cpu().numpy().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(("shape", "color"), [((90, 70), "rgb"), ((90, 70), "black-hot"), ((90, 70, 3), "bgr")])
@pytest.mark.parametrize("span", [(7000, 10000), (0, 65536), (65530, 65536), (300, 301)])
def test_16_bit_crops_equal_the_cpu_preprocessing_within_one_grey_level(shape, color, span):
    frame = np.random.default_rng(0).integers(*span, size=shape).astype(np.uint16)
    frame[20, 20], modality = 65535, "visible" if color == "bgr" else "infrared"
    rects = np.array([[0, 0, 70, 90], [69, 89, 1, 1], [19, 19, 2, 3], [3, 5, 36, 80]], np.int32)
    out = torch.zeros((4, 40, 18, 3), dtype=torch.uint8, device=DEVICE)
    crop.crop_into(out, torch.from_numpy(frame).to(DEVICE), torch.from_numpy(rects).to(DEVICE), modality, color)
    expected = [preprocess_crop(frame[y : y + h, x : x + w], (40, 18), modality, color) for x, y, w, h in rects]
    assert np.abs(out.cpu().numpy().astype(int) - expected).max() <= 1
    np.testing.assert_array_equal(out[3].cpu().numpy(), expected[3])  # halving is exact, so the percentiles are too


RESIZERS = {
    "bilinear": cv2.resize,
    "antialiased": lambda picture, size: Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR),
    "area": lambda picture, size: cv2.resize(picture, size, interpolation=cv2.INTER_AREA),
}


@pytest.mark.parametrize(
    ("view", "resized", "channels", "resampling", "bgr"),
    [
        pytest.param(np.s_[:], (13, 20), 3, "bilinear", True, id="padded below"),
        pytest.param(np.s_[3:, 5:25], (18, 7), 3, "bilinear", False, id="a tile"),
        pytest.param(np.s_[:5, :6, 1], (17, 20), 3, "bilinear", True, id="grey and enlarged"),
        pytest.param(np.s_[:1, :1, 0], (18, 18), 1, "bilinear", False, id="one pixel"),
        pytest.param(np.s_[:7, :45], (18, 20), 3, "antialiased", False, id="smoothed one way"),
        pytest.param(np.s_[:48, :36], (16, 12), 1, "area", True, id="a third, made grey"),
        pytest.param(np.s_[:30, :40, 0], (15, 20), 1, "area", False, id="a half"),
        pytest.param(np.s_[:9, :20, 0], (9, 20), 1, "area", False, id="the same size"),
    ],
)
def test_a_detector_s_input_equals_opencv_s_or_pillow_s_within_one_grey_level(view, resized, channels, resampling, bgr):
    frame = np.random.default_rng(0).integers(256, size=(50, 77, 3), dtype=np.uint8)
    picture, (height, width) = frame[view], resized
    canvas = np.full((18, 20, 3), 114, np.uint8)
    canvas[:height, :width] = np.atleast_3d(RESIZERS[resampling](picture, (width, height)))
    canvas = cv2.cvtColor(canvas, cv2.COLOR_RGB2GRAY)[..., None] if channels == 1 else canvas[..., :: -1 if bgr else 1]
    offsets = np.float32([1000, 2000, 3000])[:channels]
    levels = np.arange(256, dtype=np.float32) + offsets[:, None]

    out = torch.full((channels, 18, 20), torch.nan, device=DEVICE)
    pointers = torch.from_numpy(frame).to(DEVICE)[view], torch.from_numpy(levels).to(DEVICE), out
    integers = DeviceInput(picture, None, (18, 20), resized, 114, levels, resampling, bgr).kernel_integers()
    support.launch(detector_input._input_kernel, (2,), *pointers, *integers, detector_input.BLOCK_P)
    errors = out.permute(1, 2, 0).cpu().numpy() - offsets - canvas
    assert np.abs(errors).max() <= 1
    assert abs(errors.mean()) <= 0.2


@pytest.mark.parametrize("channels", [304, 48], ids=["cosines kept", "cosines computed again"])
def test_pcl_on_a_large_map(channels):
    assert worst_error(*pcl_case(maker(torch.float16), 2, 150, channels)) <= TOLERANCE[torch.float16]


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


@pytest.mark.parametrize("case", [nca_case, mda_case, decouple_case, pcl_case])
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
def test_nothing_larger_than_the_inputs_is_stored(case, monkeypatch):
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
    inputs_held_together = 2 if case is pcl_case else 1
    assert max(largest.elements, *sizes) == inputs_held_together * 40 * 8


@each_kernel
def test_under_autocast_and_compile(case, monkeypatch):
    monkeypatch.undo()
    fused, reference, arguments = case(maker(), 2, 6, 16)

    def after_a_product(operation):
        def call(first, *rest):
            with torch.autocast(DEVICE, torch.bfloat16):
                return operation(first @ torch.eye(first.shape[-1], dtype=first.dtype, device=DEVICE), *rest)

        return call

    compiled = torch.compile(
        after_a_product(fused), fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    assert worst_error(compiled, after_a_product(reference), arguments) <= TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    ("case", "name"),
    [(nca_case, "nca"), (mda_case, "mda"), (pcl_case, "pcl"), (concat_case, "resize_concat"), (add_case, "resize_add")],
)
def test_custom_op_contract(case, name, monkeypatch):
    monkeypatch.undo()
    _, _, arguments = case(maker(layout="transposed"), 2, 3, 8)
    arguments[0].requires_grad_()
    results = torch.library.opcheck(getattr(torch.ops.reid_fast, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_a_wrong_kernel_is_refused_on_first_use(monkeypatch):
    def launch_backwards(kernel, grid, *values, **options):
        support.launch(kernel, grid, *values, **options)
        if kernel is mda._weight_gradients_kernel:
            values[5].neg_()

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
