"""`reid-fast detector`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.cli.options import Overwrite
from reid_fast.core.overwrite import check_outputs


def detector(
    name: Annotated[
        str, Argument(help="A DETR-style model on Hugging Face, or its folder.")
    ] = "facebook/detr-resnet-50",
    out: Annotated[Path, Option(help="The ONNX file.", dir_okay=False)] = Path("detector.onnx"),
    height: Annotated[int, Option(min=64, max=2048, help="Of its input.")] = 608,
    width: Annotated[int, Option(min=64, max=2048, help="Of its input.")] = 800,
    overwrite: Overwrite = False,
) -> None:
    """Download a person detector and export it for `track`. The default is under the Apache 2.0 licence."""
    check_outputs([out], [Path(name)], overwrite)

    from reid_fast.export.detector import export_detector

    export_detector(name, (height, width), out, overwrite)
    print(out)
