"""Reading recipes and experiments: built in or from TOML, with inheritance and overrides."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.formats.networks import CONFIGS, ModelConfig
from reid_fast.formats.recipe import Experiment, Recipe, flatten

BUILT_IN = Path(__file__).parent / "recipes"
EXPERIMENTS = Path(__file__).parent / "experiments"


def load_recipe(source: str | Path, overrides: Sequence[str] = (), variant: dict[str, Any] | None = None) -> Recipe:
    """Resolve a recipe, and check every value.

    Args:
        source: A built-in recipe's name, "experiment/variant", or a TOML file.
        overrides: Settings such as "optimizer.lr=3e-4", which win over all others.
        variant: An experiment's nested settings, which win over those of `source`.
    """
    settings = _settings(str(source), Path(), ())
    settings |= dict(flatten(variant or {}))
    settings |= dict(map(parse_override, overrides))
    network = str(settings.get("model.name", "hff")).lower()
    if network not in CONFIGS:
        raise ReidError(f"There is no network {network!r}. Set model.name to one of: {', '.join(CONFIGS)}.")
    settings["model.name"] = network
    known = default_settings(CONFIGS[network])
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in known:
            raise ReidError(f"There is no recipe key {key!r}. {_suggest(key, list(known))}")
        if isinstance(value, str) and isinstance(known[key], tuple):  # a list, as typed after --set
            value = [item.strip() for item in value.strip("[]{}()").split(",")]
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return msgspec.convert(tree, Recipe, strict=False)
    except UnicodeEncodeError as error:
        raise ReidError(f"The setting {error.object!a} is not valid text. Type it again.") from error
    except msgspec.ValidationError as error:
        raise ReidError(f"The recipe has a bad value: {_explain(error, known)}.") from error


def _explain(error: msgspec.ValidationError, defaults: dict[str, Any]) -> str:
    cause, _, key = str(error).removesuffix("`").partition(" - at `$.")
    if key in defaults:
        return f"{cause}. Change {key}, such as to {defaults[key]!r}"
    return f"{cause}. Change {key}" if key else cause


def default_settings(model: ModelConfig) -> dict[str, Any]:
    """Every dotted key that a recipe for this `model` can have, with its default."""
    return dict(flatten(msgspec.to_builtins(Recipe()) | {"model": msgspec.to_builtins(model)}))


def load_experiment(source: str) -> Experiment:
    """A built-in experiment, or a TOML file of the same form."""
    path = _locate(source, Path(), EXPERIMENTS, "experiment")
    try:
        experiment = msgspec.convert(_read_toml(path), Experiment)
    except msgspec.ValidationError as error:
        raise ReidError(f"{path} is not an experiment ({error}). Give it a title, a base and variants.") from error
    base_file = path.parent / experiment.base
    return msgspec.structs.replace(experiment, base=str(base_file)) if base_file.is_file() else experiment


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
    """A recipe's settings as dotted keys, on top of those of the recipe that its `base` names.

    `folder` is where a relative path starts, and `children` are the files that inherit from this one.
    """
    family, _, variant = source.partition("/")
    names_a_variant = variant and family in _names(EXPERIMENTS) and not (folder / source).is_file()
    if names_a_variant:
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


def parse_override(text: str) -> tuple[str, str]:
    """The key and the value of a `text` such as "optimizer.lr=3e-4"."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ReidError(f"--set {text} has no value. Write it as KEY=VALUE, such as optimizer.lr=3e-4.")
    return key.strip().lower(), value.strip().strip("\"'")


def _suggest(key: str, known: list[str]) -> str:
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_name or difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
