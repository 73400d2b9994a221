"""A network's settings. They travel with its weights, and reading them needs no torch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Side = Annotated[int, Meta(ge=32, le=1024, multiple_of=16)]


class HFFConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are the published network."""

    name: Literal["hff"] = "hff"
    height: Side = 256
    width: Side = 128
    backbone: str = "resnet34.tv_in1k"
    last_stride: Literal[1, 2] = 2
    transformer: str = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
    pretrained: bool = True
    depth: Annotated[int, Meta(ge=1, le=24)] = 8
    node_width: Annotated[int, Meta(ge=1, le=4096)] = 256
    nca: bool = True
    mda: bool = True
    partner: Literal["mean", "identity"] = "mean"
    start: Literal["zero", "pool"] = "zero"
    neck: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width
