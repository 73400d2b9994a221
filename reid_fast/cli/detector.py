"""`reid-fast detector`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.core.errors import ReidError


def detector(
    name: Annotated[
        str, Argument(help="A DETR-style model on Hugging Face, or its folder.")
    ] = "facebook/detr-resnet-50",
    out: Annotated[Path, Option(help="The ONNX file.")] = Path("detector.onnx"),
    height: Annotated[int, Option(min=64, max=2048, help="Of its input.")] = 608,
    width: Annotated[int, Option(min=64, max=2048, help="Of its input.")] = 800,
) -> None:
    """Download a person detector and export it for `track`. The default is under the Apache 2.0 licence."""
    if out.exists():
        raise ReidError(f"{out} exists already. Delete it, or choose another --out.")

    from reid_fast.export.detector import export_detector

    export_detector(name, (height, width), out)
    print(out)
