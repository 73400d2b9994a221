"""The kernels that travel in a bundle, compiled ahead of time by `kernels.aot`."""

import msgspec

from reid_fast.formats.bundle import KERNELS, Bundle

ABI = 1  # the version of the kernels' argument lists
ARCHITECTURES = (87, 90, 110)  # Orin, H100 and Thor
INDEX = "index.json"


class Image(msgspec.Struct, frozen=True):
    name: str
    entry: str
    arch: int
    file: str
    threads: int
    shared: int
    tile: tuple[int, int]


class Index(msgspec.Struct, frozen=True):
    abi: int
    images: list[Image]

    def candidates(self, name: str, arch: int) -> list[Image]:
        """The cubin for this very chip, then PTX, which the driver compiles for any later one."""
        named = [image for image in self.images if image.name == name]
        exact = [image for image in named if image.arch == arch and image.file.endswith(".cubin")]
        return exact + [image for image in named if image.arch <= arch and image.file.endswith(".ptx")]


def read_index(bundle: Bundle) -> Index | None:
    """None if the bundle has no kernels that this version can launch."""
    if f"{KERNELS}/{INDEX}" not in bundle.manifest.files:
        return None
    index = msgspec.json.decode(bundle.file(f"{KERNELS}/{INDEX}").read_bytes(), type=Index)
    return index if index.abi == ABI else None
