"""Recipes: typed settings, read from TOML. The defaults here are HFF as published."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from reid_fast.errors import ReidError
from reid_fast.models.config import HFFConfig

BUILT_IN = Path(__file__).parent / "recipes"

Amount = Annotated[float, Meta(ge=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]


class Batch(Struct, frozen=True, forbid_unknown_fields=True):
    identities: Annotated[int, Meta(ge=2, le=1024)] = 4
    pairs: Annotated[int, Meta(ge=1, le=1024)] = 8


class Augment(Struct, frozen=True, forbid_unknown_fields=True):
    flip: Share = 0.5
    shift: Share = 0.08
    zoom: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    light: Share = 0.0
    tint: Share = 0.0
    grey: Share = 0.0
    erase: Share = 0.0


class Loss(Struct, frozen=True, forbid_unknown_fields=True):
    identity: Amount = 0.5
    triplet: Amount = 0.5
    pcl: Amount = 1.0
    smoothing: Share = 0.0
    margin: Amount = 0.3
    eps: Annotated[float, Meta(ge=1e-3, le=1e3)] = 0.75


class Optimizer(Struct, frozen=True, forbid_unknown_fields=True):
    name: Literal["sgd", "adamw"] = "sgd"
    lr: Annotated[float, Meta(gt=0, le=1e30)] = 0.01
    backbone_scale: Amount = 1.0
    transformer_scale: Amount = 1.0
    fusion_scale: Amount = 1.0
    weight_decay: Amount = 5e-4


class Schedule(Struct, frozen=True, forbid_unknown_fields=True):
    epochs: Count = 30
    steps: Annotated[int, Meta(ge=0)] = 0  # 0 leaves the length to `epochs`
    warmup: Share = 0.0
    decay: Literal["step", "cosine"] = "step"
    decay_epochs: Count = 10


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    precision: Literal["mixed", "fp32"] = "mixed"
    kernels: bool = True
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    validations: Count = 10
    model: HFFConfig = HFFConfig()
    batch: Batch = Batch()
    augment: Augment = Augment()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """A built-in recipe or a TOML file, then `KEY=VALUE` overrides such as `optimizer.lr=3e-4`."""
    settings = _read(_locate(str(source), Path()), ()) | dict(map(_parse_override, overrides))
    known = dict(flatten(msgspec.to_builtins(Recipe())))
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in known:
            raise ReidError(f"There is no recipe key {key!r}. {_suggest(key, list(known))}")
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return msgspec.convert(tree, Recipe, strict=False)
    except msgspec.ValidationError as error:
        cause = str(error).replace("$.", "")
        raise ReidError(f"The recipe has a bad value: {cause}. docs/training.md lists each key's values.") from error


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.lower(), value


def _locate(source: str, folder: Path) -> Path:
    names = sorted(path.stem for path in BUILT_IN.glob("*.toml"))
    if source.lower() in names:
        return BUILT_IN / f"{source.lower()}.toml"
    if (folder / source).is_file():
        return (folder / source).resolve()
    raise ReidError(f"There is no recipe {source!r}. Give a TOML file, or one of: {', '.join(names)}.")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The file's settings as dotted keys, on top of those of the recipe that its `base` names."""
    if path in children:
        raise ReidError(f"{path} inherits from itself. Change its `base`.")
    try:
        settings = dict(flatten(msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReidError(f"{path} is not valid TOML ({error}). Correct it, and save it as UTF-8.") from error
    base = settings.pop("base", None)
    return settings if base is None else _read(_locate(str(base), path.parent), (*children, path)) | settings


def _parse_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ReidError(f"--set {text} has no value. Write it as KEY=VALUE, such as optimizer.lr=3e-4.")
    return key.strip().lower(), value.strip().strip("\"'")


def _suggest(key: str, known: list[str]) -> str:
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_name or difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
