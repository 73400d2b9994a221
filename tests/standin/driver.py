"""The Python half of the stand-in driver: a launch runs the kernel's Triton source in the interpreter."""

import ctypes
import os
import re
import traceback
from pathlib import Path

import numpy as np

LIBRARY = ctypes.CDLL("libcuda.so.1")
_TYPES = {"*fp32": np.float32, "*fp16": np.float16, "*i32": np.int32, "*u8": np.uint8, "*u16": np.uint16}
_callbacks = []
launched = []  # the kernels' names, in order


def counter(name):
    return ctypes.c_int.in_dll(LIBRARY, f"standin_{name}").value


def at(address, shape, dtype):
    memory = (ctypes.c_uint8 * (int(np.prod(shape)) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def install(name, callback):
    _callbacks.append(callback)
    ctypes.c_void_p.in_dll(LIBRARY, f"standin_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value


def _addresses(extra, widths):
    """pycuda packs the arguments into one buffer, each at its natural alignment, and passes that as `extra`."""
    buffer_key, buffer, size_key, size, end = at(extra, (5,), np.uint64).tolist()
    assert (buffer_key, size_key, end) == (1, 2, 0)
    layout = np.dtype([(str(place), f"u{bits // 8}") for place, bits in enumerate(widths)], align=True)
    assert at(size, (), np.uint64) == layout.itemsize
    return [buffer + offset for _, offset in layout.fields.values()]


def _run(ptx, x, y, parameters, extra):
    import torch
    from triton.runtime.interpreter import GridExecutor

    from reid_fast.kernels.aot import variants
    from tests.interpreter import skip_unused_overflow_checks

    skip_unused_overflow_checks()
    (name,) = (p.name.split(".")[0] for p in Path(os.environ["STANDIN_KERNELS"]).glob("*.ptx") if p.read_bytes() == ptx)
    variant = next(variant for variant in variants() if variant.name == name)
    kernel, passed = variant.kernel, variant.arguments
    launched.append(name)
    widths = [int(bits) for bits in re.findall(rb"\.param \.[ub](\d+)", ptx)]
    assert widths == [32 if kind == "i32" else 64 for kind in passed.values()] + [64, 64]
    parameters = _addresses(extra, widths) if extra else parameters
    assert all(at(parameters[len(passed) + k], (), np.uint64) == 0 for k in (0, 1))

    arguments = variant.constants
    for place, (argument, kind) in enumerate(passed.items()):
        value = int(at(parameters[place], (), np.int32 if kind == "i32" else np.uint64))
        assert argument not in variant.aligned or value % 16 == 0, f"{name} got a misaligned {argument}"
        arguments[argument] = value if kind == "i32" else torch.from_numpy(at(value, (1,), _TYPES[kind]))
    # The tensors only mark where the caller's memory starts, so the interpreter must not copy them.
    GridExecutor._init_args_hst = lambda self, values, named: (values, named)
    GridExecutor._restore_args_dev = lambda *_: None
    kernel[x, y](*(arguments[argument] for argument in kernel.arg_names))


@ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p
)
def _launch(ptx, x, y, parameters, extra):
    try:
        _run(ptx, x, y, parameters, extra)
    except Exception:
        traceback.print_exc()
        return 719
    return 0


install("launch", _launch)
