"""The kernels that travel in a bundle, compiled ahead of time by `kernels.aot`."""

import msgspec

from reid_fast.formats.bundle import KERNELS, Bundle

ABI = 1  # the version of the kernels' argument lists
ARCHITECTURES = (87, 90, 110)  # Orin, H100 and Thor
INDEX = "index.json"


class KernelImage(msgspec.Struct, frozen=True):
    """One kernel, compiled for one chip."""

    name: str
    entry: str  # the function's name within the file
    arch: int  # 87 for sm_87
    file: str  # a .cubin or a .ptx
    threads: int  # in a block
    shared: int  # bytes of shared memory
    tile: tuple[int, int]  # the rows and columns that one program covers


class KernelIndex(msgspec.Struct, frozen=True):
    abi: int
    images: list[KernelImage]

    def candidates(self, name: str, arch: int) -> list[KernelImage]:
        """The cubin for this very chip, then PTX, which the driver compiles for any later one."""
        named = [image for image in self.images if image.name == name]
        exact = [image for image in named if image.arch == arch and image.file.endswith(".cubin")]
        return exact + [image for image in named if image.arch <= arch and image.file.endswith(".ptx")]


def read_kernel_index(bundle: Bundle) -> KernelIndex | None:
    """None if the bundle has no kernels that this version can launch."""
    if f"{KERNELS}/{INDEX}" not in bundle.manifest.files:
        return None
    index = msgspec.json.decode(bundle.file(f"{KERNELS}/{INDEX}").read_bytes(), type=KernelIndex)
    return index if index.abi == ABI else None
