"""Compiling the inference kernels ahead of time, with no GPU, for programs that have no Triton.

    python -m reid_fast.kernels.aot FOLDER [87 90 110]

It writes a cubin per kernel and chip, PTX for the oldest chip as a fallback, and index.json. kernels/launcher.cpp and
the tensorrt back end pass the arguments listed here: a change to them has to raise ABI there and in formats/kernels.py.
"""

import hashlib
import importlib.util
import logging
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reid_fast.core.errors import ReidError
from reid_fast.core.files import cached_folder, staged, write_metadata
from reid_fast.formats.kernels import ABI, ARCHITECTURES, INDEX, KernelImage, KernelIndex

logger = logging.getLogger(__name__)

_PTX_FOR_CUDA_12_6 = 85  # JetPack 6 refuses anything newer
_H100, _THOR = 90, 110
_ALIGNMENT = 16  # of a pointer in bytes, and of a size or a stride in elements; kAlignment in launcher.cpp


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel."""

    name: str
    kernel: Any
    arguments: dict[str, str]  # what the caller passes, in order, with Triton's names for the types
    unit_strides: list[str]  # compiled in as 1: the callers' tensors are dense, with channels innermost
    tile: dict[str, int]  # the block sizes
    switches: dict[str, bool]
    aligned: tuple[str, ...] = ()  # the arguments that the caller guarantees to be multiples of 16

    @property
    def constants(self) -> dict[str, Any]:
        return dict.fromkeys(self.unit_strides, 1) | self.tile | self.switches


def _typed(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


def _plugin_variants(dtype: str, wide_loads: bool) -> list[Variant]:
    """Each with the arguments that are aligned whenever its tensors are, and have channels in multiples of 16."""
    from reid_fast.kernels import decouple, nca, resize

    floats = f"*{dtype}"
    nca_tile = {"BLOCK_N": nca.BLOCK_N, "BLOCK_D": nca.BLOCK_D}
    resize_pixels = resize.BLOCK_P if wide_loads else resize.BLOCK_P // 4  # narrow loads take more registers
    resize_tile = {"BLOCK_P": resize_pixels, "BLOCK_C": resize.BLOCK_C}
    return [
        Variant(
            f"nca_theta_{dtype}",
            nca._theta_kernel,
            _typed(floats, "u v q") | _typed("*fp32", "theta") | _typed("i32", "N D u_b u_n v_b v_n"),
            unit_strides=["u_d", "v_d", "q_d"],
            tile=nca_tile,
            switches={"OVERLAP": False},
            aligned=("u", "v", "q", "D", "u_b", "u_n", "v_b", "v_n"),
        ),
        Variant(
            f"nca_gather_{dtype}",
            nca._gather_kernel,
            {"theta": "*fp32"} | _typed(floats, "t c out") | {"alpha": "*fp32"} | _typed("i32", "N D t_b t_n c_b"),
            unit_strides=["t_d", "c_d"],
            tile=nca_tile,
            switches={"OVERLAP": False},
            aligned=("t", "c", "out", "D", "t_b", "t_n", "c_b"),
        ),
        Variant(
            f"mda_{dtype}",
            decouple._forward_kernel,
            _typed(floats, "c s theta") | {"infrared": "*i32", "out": floats} | _typed("i32", "D c_b s_b theta_b"),
            unit_strides=["c_d", "s_d", "theta_m", "infrared_b"],
            tile={"BLOCK_D": decouple.BLOCK_D},
            switches={"OVERLAP": False},
            aligned=("c", "s", "out", "D", "c_b", "s_b"),
        ),
        Variant(
            f"resize_concat_{dtype}",
            resize._concat_kernel,
            _typed(floats, "a b out") | _typed("i32", "C H W a_C a_H a_W a_b a_h a_w b_C b_b b_h b_w"),
            unit_strides=["a_c", "b_c"],
            tile=resize_tile,
            switches={},
            aligned=("a", "b", "out", "C", "a_C", "a_b", "a_h", "a_w", "b_C", "b_b", "b_h", "b_w"),
        ),
        *(
            Variant(
                f"resize_add{terms}_{dtype}",
                resize._add_kernel,
                _typed(floats, "x a b out")
                | _typed("i32", "C H W x_b x_h x_w a_C a_H a_W a_b a_h a_w b_C b_H b_W b_b b_h b_w"),
                unit_strides=["x_c", "a_c", "b_c"],
                tile=resize_tile,
                switches={"HAS_B": terms == 2},
                aligned=("x", "a", "b", "out", "C", "a_C", "b_C", *(f"{m}_{axis}" for m in "xab" for axis in "bhw")),
            )
            for terms in (1, 2)
        ),
    ]


def variants() -> list[Variant]:
    """Every plugin kernel for any fp16 or fp32 tensors, and again with wide loads for aligned fp16 ones; then the
    kernels that read frames.
    """
    from reid_fast.kernels import crop, detector_input

    narrow = [*_plugin_variants("fp16", wide_loads=False), *_plugin_variants("fp32", wide_loads=False)]
    general = [replace(variant, aligned=()) for variant in narrow]
    aligned = [
        replace(variant, name=f"{variant.name}_aligned") for variant in _plugin_variants("fp16", wide_loads=True)
    ]
    crop_arguments = {"rects": "*i32", "out": "*u8"} | _typed("i32", "H W row column red channel grey")
    crop_tile = {"BLOCK_P": crop.BLOCK_P}
    stretch_tile = crop_tile | {"BLOCK_V": crop.BLOCK_V}
    input_integers = "C H W resized_H resized_W frame_H frame_W row column red channel resampling padding"
    return [
        *general,
        *aligned,
        Variant("crop_u8", crop._crop_kernel, {"frame": "*u8"} | crop_arguments, [], crop_tile, {}),
        Variant("crop_u16", crop._stretch_kernel, {"frame": "*u16"} | crop_arguments, [], stretch_tile, {}),
        *(
            Variant(
                f"detector_input_{dtype}",
                detector_input._input_kernel,
                {"frame": "*u8"} | _typed(f"*{dtype}", "levels out") | _typed("i32", input_integers),
                unit_strides=[],
                tile={"BLOCK_P": detector_input.BLOCK_P},
                switches={},
            )
            for dtype in ("fp16", "fp32")
        ),
    ]


def default_architectures() -> list[int]:
    """Triton 3.6's ptxas is older than Thor, whose driver then compiles the PTX."""
    import triton

    has_cuda_13 = int(triton.knobs.nvidia.ptxas_blackwell.version.split(".")[0]) >= 13
    return [arch for arch in ARCHITECTURES if arch < _THOR or has_cuda_13]


def _compile(variant: Variant, arch: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = variant.kernel.arg_names
    passed = [name for name in names if name not in variant.constants]
    assert passed == list(variant.arguments), f"{variant.name} takes {passed}, which is not what its callers pass"
    signature = {name: variant.arguments.get(name, "constexpr") for name in names}
    attributes = {(names.index(name),): [["tt.divisibility", _ALIGNMENT]] for name in variant.aligned}
    options = {"ptx_version": _PTX_FOR_CUDA_12_6} if arch <= _H100 else {}
    source = ASTSource(variant.kernel, signature, variant.constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    assert not compiled.metadata.global_scratch_size, "the callers pass null for Triton's two hidden pointers"
    return compiled


def compile_all(folder: Path, architectures: list[int]) -> None:
    images = []
    with staged(folder) as draft:
        draft.mkdir()
        for variant in variants():
            blocks = list(variant.tile.values())
            tile = blocks[0], blocks[-1]
            for arch in architectures:
                compiled = _compile(variant, arch)
                entry, shared = compiled.metadata.name, compiled.metadata.shared
                threads = 32 * compiled.metadata.num_warps
                forms = {"cubin": compiled.asm["cubin"]}
                if arch == min(architectures):
                    forms["ptx"] = compiled.asm["ptx"].encode()
                for form, content in forms.items():
                    file = f"{variant.name}.sm_{arch}.{form}"
                    (draft / file).write_bytes(content)
                    images.append(KernelImage(variant.name, entry, arch, file, threads, shared, tile))
        write_metadata(draft / INDEX, KernelIndex(ABI, images))


def compiled_kernels() -> Path | None:
    """The folder for a bundle. It depends only on the source and on Triton, so it is cached. None without Triton."""
    if importlib.util.find_spec("triton") is None:
        logger.warning("Triton is not installed, so the bundle gets no kernels for TensorRT's plugins or GPU crops.")
        return None
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cached_folder(f"kernels-{version('triton')}-{hashlib.sha256(sources).hexdigest()[:16]}", _compile_in_child)


def _compile_in_child(folder: Path) -> None:
    """A process either interprets its kernels or compiles them, and this one may have chosen already."""
    logger.info("Compiling the kernels that travel with the bundle.")
    result = subprocess.run([sys.executable, "-m", __name__, str(folder)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise ReidError(f"Triton could not compile the kernels. Use Triton 3.6 to 3.8. It said: {result.stderr[-600:]}")


if __name__ == "__main__":
    os.environ.update(TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1")  # line information holds local paths
    target = Path(sys.argv[1])
    if target.exists() and any(target.iterdir()) and not (target / INDEX).exists():
        sys.exit(f"Error: {target} holds other files. Choose a new folder.")
    compile_all(target, [int(arch) for arch in sys.argv[2:]] or default_architectures())
