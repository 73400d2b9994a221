"""Reading recipes and experiments: built in or from TOML, with inheritance and overrides."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.formats.networks import CONFIGS, HFFConfig, ModelConfig
from reid_fast.formats.recipe import Experiment, Recipe, flatten

BUILT_IN = Path(__file__).parent / "recipes"
EXPERIMENTS = Path(__file__).parent / "experiments"


def load_recipe(source: str | Path, overrides: Sequence[str] = (), variant: dict[str, Any] | None = None) -> Recipe:
    """A built-in recipe, "experiment/variant" or a TOML file, then overrides such as `optimizer.lr=3e-4`."""
    settings = _settings(str(source), Path(), ()) | dict(flatten(variant or {})) | dict(map(_parse_override, overrides))
    name = settings["model.name"] = str(settings.get("model.name", "hff")).lower()
    known = default_settings(CONFIGS.get(name, HFFConfig()))
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in known:
            raise ReidError(f"There is no recipe key {key!r}. {_suggest(key, list(known))}")
        if isinstance(value, str) and isinstance(known[key], tuple):
            value = [item.strip() for item in value.strip("[]{}()").split(",")]
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return msgspec.convert(tree, Recipe, strict=False)
    except msgspec.ValidationError as error:
        cause = str(error).replace("$.", "")
        raise ReidError(f"The recipe has a bad value: {cause}. docs/training.md lists each key's values.") from error


def default_settings(model: ModelConfig) -> dict[str, Any]:
    return dict(flatten(msgspec.to_builtins(Recipe()) | {"model": msgspec.to_builtins(model)}))


def load_experiment(source: str) -> Experiment:
    """A built-in experiment, or a TOML file of the same form."""
    path = _locate(source, Path(), EXPERIMENTS, "experiment")
    try:
        experiment = msgspec.convert(_read_toml(path), Experiment)
    except msgspec.ValidationError as error:
        raise ReidError(f"{path} is not an experiment ({error}). Give it a title, a base and variants.") from error
    beside = path.parent / experiment.base
    return msgspec.structs.replace(experiment, base=str(beside)) if beside.is_file() else experiment


def _names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def _locate(source: str, folder: Path, built_in: Path, kind: str) -> Path:
    if source.lower() in _names(built_in):
        return built_in / f"{source.lower()}.toml"
    if (folder / source).is_file():
        return (folder / source).resolve()
    raise ReidError(f"There is no {kind} {source!r}. Give a TOML file, or one of: {', '.join(_names(built_in))}.")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReidError(f"{path} is not valid TOML ({error}). Correct it, and save it as UTF-8.") from error


def _settings(source: str, folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """A recipe's settings as dotted keys, on top of those of the recipe that its `base` names."""
    family, _, variant = source.partition("/")
    if variant and family in _names(EXPERIMENTS) and not (folder / source).is_file():
        experiment = load_experiment(family)
        if variant not in experiment.variants:
            raise ReidError(f"{family} has no variant {variant!r}. Choose from: {', '.join(experiment.variants)}.")
        return _settings(experiment.base, folder, children) | dict(flatten(experiment.variants[variant]))
    path = _locate(source, folder, BUILT_IN, "recipe")
    if path in children:
        raise ReidError(f"{path} inherits from itself. Change its `base`.")
    settings = dict(flatten(_read_toml(path)))
    base = settings.pop("base", None)
    return settings if base is None else _settings(str(base), path.parent, (*children, path)) | settings


def _parse_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ReidError(f"--set {text} has no value. Write it as KEY=VALUE, such as optimizer.lr=3e-4.")
    return key.strip().lower(), value.strip().strip("\"'")


def _suggest(key: str, known: list[str]) -> str:
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_name or difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
