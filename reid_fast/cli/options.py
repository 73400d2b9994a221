"""Arguments and options that several commands share."""

from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from reid_fast.core.types import Color, Modality


class BackendChoice(str, Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    cuda = "cuda"
    cpu = "cpu"


class ModalityName(str, Enum):
    visible = "visible"
    infrared = "infrared"


def model_folder(name: Path | None) -> Path | None:
    """The callback of every parameter that names a model, so that a command only ever sees a folder."""
    from reid_fast.formats.packaged import find_model

    return find_model(name) if name else None


Command = Callable[..., None]
Model = Annotated[Path, Argument(callback=model_folder, help="A run, a bundle, or starter.")]
BackendOption = Annotated[BackendChoice, Option(case_sensitive=False, help="auto takes the best one present.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace outputs that exist. An input is never replaced.")]
BlackHot = Annotated[bool, Option("--black-hot", help="The pictures are thermal, with hot as dark.")]
DetectorFamily = Annotated[str | None, Option(help="The kind of detector, such as yolox, if its file does not say.")]
Tiles = Annotated[int, Option(min=1, max=16, help="Also detect in N x N tiles, for small people.")]
Steps = Annotated[int | None, Option(min=1, help="Train for this many steps.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe's setting.")]


def modality_of(option: ModalityName | None, black_hot: bool = False) -> "Modality | None":
    """The modality that the user gave. Only a thermal picture can be black-hot, so that option gives it too."""
    if option:
        return option.value
    return "infrared" if black_hot else None


def color_of(black_hot: bool) -> "Color":
    return "black-hot" if black_hot else "rgb"


def overrides_of(settings: list[str] | None, steps: int | None) -> list[str]:
    """--set and --steps, as changes to a recipe."""
    return [*(settings or []), *([f"schedule.steps={steps}"] if steps else [])]
