"""Recipes: typed settings. The defaults here are HFF as published. docs/training.md describes every key."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from reid_fast.formats.networks import HFFConfig, ModelConfig

Amount = Annotated[float, Meta(ge=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]


class Batch(Struct, frozen=True, forbid_unknown_fields=True):
    """A batch has 2 x identities x pairs images."""

    identities: Annotated[int, Meta(ge=2, le=1024)] = 4
    pairs: Annotated[int, Meta(ge=1, le=1024)] = 8


class Augment(Struct, frozen=True, forbid_unknown_fields=True):
    """Each is a chance or a largest change, and 0 turns it off."""

    flip: Share = 0.5
    shift: Share = 0.08
    light: Share = 0.0
    tint: Share = 0.0
    grey: Share = 0.0
    erase: Share = 0.0
    swap: Share = 0.0


class Loss(Struct, frozen=True, forbid_unknown_fields=True):
    """The first six are the weights of the objective's terms."""

    identity: Amount = 0.5
    triplet: Amount = 0.5
    pcl: Amount = 1.0
    centre: Amount = 0.0
    distil: Amount = 1.0
    contrast: Amount = 0.0
    smoothing: Share = 0.0
    margin: Amount = 0.3
    eps: Annotated[float, Meta(ge=1e-3, le=1e3)] = 0.75


class Optimizer(Struct, frozen=True, forbid_unknown_fields=True):
    """Each scale is a factor on `lr`."""

    name: Literal["sgd", "nesterov", "adamw"] = "sgd"
    lr: Annotated[float, Meta(gt=0, le=1e30)] = 0.01
    backbone_scale: Amount = 1.0
    stem_scale: Amount = 1.0
    transformer_scale: Amount = 1.0
    rest_scale: Amount = 1.0
    one_modality_scale: Annotated[float, Meta(gt=0, le=1e3)] = 1.0
    weight_decay: Amount = 5e-4


class Schedule(Struct, frozen=True, forbid_unknown_fields=True):
    """How long a run is, and how its learning rate changes."""

    epochs: Count = 30
    steps: Annotated[int, Meta(ge=0)] = 0  # 0 leaves the length to `epochs`
    warmup: Share = 0.0
    decay: Literal["step", "cosine"] = "step"
    decay_epochs: Count = 10


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """Everything that decides a run, apart from its data."""

    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    trial: Annotated[int, Meta(ge=1, le=10)] = 1
    precision: Literal["mixed", "fp32"] = "mixed"
    kernels: bool = True
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    validations: Count = 10
    model: ModelConfig = HFFConfig()
    batch: Batch = Batch()
    augment: Augment = Augment()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()

    def __post_init__(self) -> None:
        for name in self.model.unused_losses:
            if getattr(self.loss, name):
                raise ValueError(f"loss.{name} belongs to another network, so set it to 0")


class Experiment(Struct, frozen=True, forbid_unknown_fields=True):
    """A family of recipes: each variant's settings go on top of `base`."""

    title: str
    base: str
    variants: dict[str, dict[str, Any]]

    @property
    def varied_keys(self) -> set[str]:
        """The dotted keys that differ between the experiment's runs."""
        return {"seed", "trial", *(key for variant in self.variants.values() for key, _ in flatten(variant))}


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a nested `tree`, each with its dotted, lower-case key after `prefix`."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.lower(), value
