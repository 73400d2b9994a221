"""Arguments and options that several commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class BackendName(str, Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    cuda = "cuda"
    cpu = "cpu"


class ModalityName(str, Enum):
    visible = "visible"
    infrared = "infrared"


Model = Annotated[Path, Argument(help="A run or a bundle.")]
Backend = Annotated[BackendName, Option(case_sensitive=False, help="auto takes the best one present.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Steps = Annotated[int | None, Option(min=1, help="Train for this many steps.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe's setting.")]


def overrides_of(settings: list[str] | None, steps: int | None) -> list[str]:
    return [*(settings or []), *([f"schedule.steps={steps}"] if steps else [])]
