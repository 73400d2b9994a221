"""Choosing the torch device and its arithmetic."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD = -1  # this and the next are from glibc's malloc.h
_M_MMAP_MAX = -4


def best_device() -> torch.device:
    """The current GPU, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The type that a training step computes in.

    Args:
        precision: "fp32", or "mixed" for bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU.
        device: Where the step runs.
    """
    if precision == "fp32":
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` to `value` inside this context.

    Use it for cuDNN's switches too: torch's own `cudnn.flags` raises once a program has set `fp32_precision`.
    """
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep fp32 from being rounded to TF32, as cuDNN does by default and as a program may have asked of cuBLAS."""
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    with setting(conv, "fp32_precision", "ieee"), setting(matmul, "fp32_precision", "ieee"):
        yield


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision on `device`, unless `dtype` is fp32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def attention_for_training(device: torch.device, has_few_tokens: bool) -> AbstractContextManager[object]:
    """On a CPU, plain attention over few tokens has a backward pass several times faster than the fused form's."""
    return sdpa_kernel(SDPBackend.MATH) if has_few_tokens and device.type == "cpu" else nullcontext()


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' pages, which takes a quarter off a CPU training step.

    By default it returns large blocks to the kernel, and every step faults them in again. The setting holds
    for the whole process, so only commands call this.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def stop_keeping_freed_memory() -> None:
    """Go back to glibc's default limits. Kept pages fragment, which can cost gigabytes in a large step."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 1024)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 65536)


def release_freed_memory() -> None:
    """Return what torch's GPU cache and glibc hold in reserve, so that the system counts it as free."""
    torch.cuda.empty_cache()
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
