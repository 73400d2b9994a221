"""Compiling the inference kernels ahead of time, with no GPU, for programs that have no Triton.

    python -m reid_fast.kernels.aot FOLDER [87 90 110]

It writes a cubin per kernel and chip, PTX for the oldest chip as a fallback, and index.json. kernels/launcher.cpp
passes the arguments that remain here: a change to them has to raise ABI there and in runtime/compiled.py.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reid_fast.core.files import staged, write_record
from reid_fast.formats.kernels import ABI, ARCHITECTURES, INDEX, Image, Index

_PTX_FOR_CUDA_12_6 = 85  # JetPack 6 refuses anything newer
_THOR = 110
_UNIT_STRIDES = ("_d", "_c", "theta_m", "infrared_b")  # the launcher's tensors are dense, channels innermost
_FIXED_TYPES = {"alpha": "fp32", "infrared": "i32", "rects": "i32"}


def variants() -> Iterator[tuple[str, Any, dict[str, str], dict[str, Any]]]:
    """Each kernel's name, source, argument types and constants."""
    from reid_fast.kernels import crop, mda, nca, resize

    table: list[tuple[str, Any, Any, dict[str, Any]]] = [
        ("nca_theta", nca, nca._theta_kernel, {"theta": "fp32"}),
        ("nca_gather", nca, nca._gather_kernel, {"theta": "fp32"}),
        ("mda", mda, mda._forward_kernel, {}),
        ("resize_concat", resize, resize._concat_kernel, {}),
        ("resize_add1", resize, resize._add_kernel, {"HAS_B": False}),
        ("resize_add2", resize, resize._add_kernel, {"HAS_B": True}),
        ("crop", crop, crop._crop_kernel, {"frame": "u8", "out": "u8"}),
        ("crop", crop, crop._stretch_kernel, {"frame": "u16", "out": "u8"}),
    ]
    for name, module, kernel, special in table:
        for dtype in [special["frame"]] if module is crop else ["fp16", "fp32"]:
            signature, constants = {}, {}
            for argument in kernel.arg_names:
                if argument.startswith(("BLOCK_", "HAS_")) or argument.endswith(_UNIT_STRIDES):
                    signature[argument] = "constexpr"
                    constants[argument] = special.get(argument, getattr(module, argument, 1))
                elif argument in special or argument in _FIXED_TYPES or _is_pointer(kernel, argument):
                    signature[argument] = f"*{(_FIXED_TYPES | special).get(argument, dtype)}"
                else:
                    signature[argument] = "i32"
            yield f"{name}_{dtype}", kernel, signature, constants


def _is_pointer(kernel: Any, argument: str) -> bool:
    """Every kernel lists its pointers first, then a size with a capital name."""
    names = kernel.arg_names
    return bool(names.index(argument) < next(place for place, name in enumerate(names) if name.isupper()))


def default_architectures() -> list[int]:
    """Triton 3.6's ptxas is older than Thor, whose driver then compiles the PTX."""
    import triton

    has_cuda_13 = int(triton.knobs.nvidia.ptxas_blackwell.version.split(".")[0]) >= 13
    return [arch for arch in ARCHITECTURES if arch < _THOR or has_cuda_13]


def compile_all(folder: Path, architectures: list[int]) -> None:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    images = []
    with staged(folder) as draft:
        draft.mkdir()
        for name, kernel, signature, constants in variants():
            tile = [value for argument, value in constants.items() if argument.startswith("BLOCK_")]
            for arch in architectures:
                options = {"ptx_version": _PTX_FOR_CUDA_12_6} if arch <= 90 else {}
                compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", arch, 32), options)
                about = compiled.metadata
                assert not about.global_scratch_size, "the launchers pass null for Triton's two hidden pointers"
                forms = {"cubin": compiled.asm["cubin"]}
                if arch == min(architectures):
                    forms["ptx"] = compiled.asm["ptx"].encode()
                for form, content in forms.items():
                    file = f"{name}.sm_{arch}.{form}"
                    (draft / file).write_bytes(content)
                    images.append(
                        Image(name, about.name, arch, file, 32 * about.num_warps, about.shared, (tile[0], tile[-1]))
                    )
        write_record(draft / INDEX, Index(ABI, images))


if __name__ == "__main__":
    os.environ.update(TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1")  # line information holds local paths
    target = Path(sys.argv[1])
    if target.exists() and any(target.iterdir()) and not (target / INDEX).exists():
        sys.exit(f"Error: {target} holds other files. Choose a new folder.")
    compile_all(target, [int(arch) for arch in sys.argv[2:]] or default_architectures())
