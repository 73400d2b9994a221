"""Choosing the torch device and its arithmetic."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """The type for mixed precision: bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    """Change one of torch's switches for a while. `cudnn.flags` fails once a program has set `fp32_precision`."""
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


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype, few_tokens: bool) -> Iterator[None]:
    """Autocast. On a CPU, plain attention over few tokens is several times faster backward than the fused form."""
    attention = sdpa_kernel(SDPBackend.MATH) if few_tokens and device.type == "cpu" else nullcontext()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), attention:
        yield


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' pages, which takes a quarter off a CPU training step.

    By default it returns large blocks to the kernel, and every step faults them in again. The setting holds
    for the whole process, so only commands call this.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
