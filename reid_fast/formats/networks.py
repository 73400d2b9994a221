"""A network's settings. They travel with its weights, and reading them needs no torch."""

from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta, Struct

Side = Annotated[int, Meta(ge=32, le=1024)]
Depth = Annotated[int, Meta(ge=0, le=24)]
Width = Annotated[int, Meta(ge=1, le=4096)]


class _Config(Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    """The settings of every network. The fields are a recipe's `model` keys, which docs/training.md describes."""

    height: Side = 256
    width: Side = 128
    backbone: str = "resnet34.tv_in1k"
    pretrained: bool = True

    streams_per_modality: ClassVar[bool] = False  # whether each modality has weights of its own
    learns_from_teacher: ClassVar[bool] = False
    unused_losses: ClassVar[tuple[str, ...]] = ("centre",)  # the weights in `loss` that its objective has no term for

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


class HFFConfig(_Config, frozen=True, tag="hff"):
    """The defaults are the published network."""

    last_stride: Literal[1, 2] = 2
    transformer: str = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
    depth: Annotated[int, Meta(ge=1, le=24)] = 8
    node_width: Width = 256
    nca: bool = True
    mda: bool = True
    partner: Literal["mean", "identity"] = "mean"
    start: Literal["zero", "pool"] = "zero"
    neck: bool = False


class TFCNetConfig(_Config, frozen=True, tag="tfcnet"):
    """The defaults are the published network."""

    height: Side = 288
    width: Side = 144
    backbone: str = "resnet50.tv_in1k"
    aggregation: Literal["hierarchical", "skip"] = "hierarchical"
    depths: tuple[Depth, Depth, Depth, Depth] = (3, 1, 8, 0)
    heads: Width = 16
    gfc_depth: Depth = 1
    gfc_heads: Width = 4
    patch: Annotated[int, Meta(ge=1, le=8)] = 1
    ffn_ratio: Annotated[float, Meta(ge=0.25, le=8)] = 1.0
    stripes: Annotated[int, Meta(ge=1, le=64)] = 6
    stripe_width: Width = 512

    streams_per_modality: ClassVar[bool] = True
    unused_losses: ClassVar[tuple[str, ...]] = ("pcl", "contrast")


class EdgeConfig(_Config, frozen=True, tag="edge"):
    """The defaults are the `edge-large` recipe's network."""

    height: Side = 128
    width: Side = 64
    backbone: str = "resnet18.tv_in1k"
    stages: Annotated[int, Meta(ge=2, le=4)] | Annotated[float, Meta(ge=2, le=4)] = 3  # 2.5 keeps half of the third
    stripes: Annotated[int, Meta(ge=1, le=64)] = 4
    stripe_width: Width = 64

    learns_from_teacher: ClassVar[bool] = True


ModelConfig = HFFConfig | TFCNetConfig | EdgeConfig
# Each network's default settings, by its `model.name`.
CONFIGS: dict[str, ModelConfig] = {config.__struct_config__.tag: config() for config in get_args(ModelConfig)}
