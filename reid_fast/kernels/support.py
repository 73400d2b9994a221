"""What the kernels share: launching, and the check against the reference on first use."""

import functools
import importlib.util
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from reid_fast.core.errors import ReidError

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON:
    import triton.language as tl
    from triton import jit
else:  # CPU builds of torch come without Triton, and need only the references beside the kernels.
    tl, jit = SimpleNamespace(constexpr=int, tensor=object), lambda kernel=None, **_: kernel or jit

# The largest error allowed, as a share of the reference tensor's largest entry.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}

# Inside a kernel, every argument that is not constexpr is a tl.tensor. These say what it stands for.
Pointer: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

Operation = Callable[..., Tensor]
Example = Callable[[Callable[..., Tensor]], tuple[Any, ...]]

ALL_REGISTERS = 255  # for `maxnreg`: left to itself, ptxas spills a few registers to gain occupancy

_HOPPER = (9, 0)
_this_thread = threading.local()


@jit
def tanh(x: Tile) -> Tile:
    """Triton has no tanh that works both on a GPU and in its interpreter."""
    return 2 * tl.sigmoid(2 * x) - 1


@jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before this one to finish, and let the next one start.

    From Hopper on, a kernel that takes `OVERLAP` is launched while its predecessor still runs, which hides the launch
    (NVIDIA's programmatic dependent launch). Until this call it may read weights, and must touch nothing else.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@jit
def prefetch(start: Pointer, size: Int, OVERLAP: tl.constexpr) -> None:
    """Have `size` bytes brought into the L2 cache while the kernel waits. Both are multiples of 16 bytes."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
            "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r", [start.to(tl.int64), size], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


def ceil_div(size: int, block: int) -> int:
    """The number of blocks that cover `size`."""
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The smallest that is no less than `size`."""
    return 1 << (size - 1).bit_length()


def overlap_options(kernel: Any, chip: tuple[int, int]) -> dict[str, bool]:
    """What `await_inputs` needs of a launch, on a GPU of this compute capability."""
    if "OVERLAP" not in kernel.arg_names:
        return {}
    return {"OVERLAP": True, "launch_pdl": True} if chip >= _HOPPER else {"OVERLAP": False}


def uses_triton(tensor: Tensor) -> bool:
    return HAS_TRITON and tensor.is_cuda


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    first = arguments[0]
    chip = torch.cuda.get_device_capability(first.device) if first.is_cuda else (0, 0)
    with torch.cuda.device_of(first):
        kernel[grid](*arguments, **options, **overlap_options(kernel, chip))


def worst_error(fused: Operation, reference: Operation, arguments: Sequence[Any], with_gradients: bool = True) -> float:
    """The kernel's largest relative error, over value and gradients, against the reference in float64."""

    def value_and_gradients(operation: Operation, convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
        inputs = [convert(x.detach()).requires_grad_(with_gradients) if _is_float(x) else x for x in arguments]
        value = operation(*inputs)
        if not with_gradients:
            return [value]
        upstream = torch.arange(value.numel(), device=value.device).view(value.shape) % 5 / 2 - 0.75
        leaves = [x for x in inputs if _is_float(x)]
        return [value.detach(), *torch.autograd.grad(value, leaves, upstream.to(value.dtype))]

    pairs = zip(value_and_gradients(fused, lambda x: x), value_and_gradients(reference, Tensor.double), strict=True)
    errors = [(got - want).abs().max() / want.abs().max().clamp(min=1e-6) for got, want in pairs]
    return torch.stack(errors).nan_to_num(float("inf")).max().item()


def _is_float(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def check_on_first_use(
    fused: Operation, reference: Operation, example: Example, device: torch.device, dtype: torch.dtype,
    with_gradients: bool = True,
) -> None:  # fmt: skip
    """Raise unless the kernel agrees with its reference on this device. Runs once per device and type."""
    if not getattr(_this_thread, "checking", False):
        _check_once(fused, reference, example, device, dtype, with_gradients)


@functools.cache
def _check_once(
    fused: Operation, reference: Operation, example: Example, device: torch.device, dtype: torch.dtype,
    with_gradients: bool,
) -> None:  # fmt: skip
    if dtype not in TOLERANCE:
        raise ReidError(f"{fused.__name__} does not take {dtype}. Use float32, float16 or bfloat16.")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ReidError(f"{fused.__name__} checks itself on first use. Call it once before capturing a graph.")

    def measure() -> float:
        _this_thread.checking = True
        generator = torch.Generator().manual_seed(0)
        arguments = example(lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))
        return worst_error(fused, reference, arguments, with_gradients)

    # Inside a custom op autograd is off, and autocast may be on. A new thread starts with neither setting.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(measure).result()
    if error > TOLERANCE[dtype]:
        raise ReidError(
            f"{fused.__name__} differs from its reference by {error:.2g} on {device} in {dtype}. Install the "
            "Triton version that this torch was built for, or train with --set kernels=false."
        )
