"""`reid-fast adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import (
    BackendChoice,
    BackendOption,
    BlackHot,
    ModalityName,
    Overwrite,
    color_of,
    modality_of,
    model_folder,
)


def adapt(
    bundle: Annotated[Path, Argument(callback=model_folder, help="A bundle, or starter.")],
    crops: Annotated[list[Path], Argument(help="The camera's crops: folders of them, records or data sets.")],
    out: Annotated[Path, Option(help="The adapted bundle's folder.")],
    modality: Annotated[
        ModalityName | None, Option(case_sensitive=False, help="Of the crops, or the one to take of two.")
    ] = None,
    camera: Annotated[list[int] | None, Option(help="Which of a data set's cameras. Repeat it for several.")] = None,
    black_hot: BlackHot = False,
    backend: BackendOption = BackendChoice.auto,
    overwrite: Overwrite = False,
) -> None:
    """Adapt a bundle to a camera from a few hundred unlabelled crops, with no training."""
    counts = reid_fast.adapt(
        bundle,
        crops,
        out,
        modality_of(modality, black_hot),
        cameras=camera or (),
        color=color_of(black_hot),
        backend=backend.value,
        overwrite=overwrite,
    )
    amounts = " and ".join(f"{count:,} {own}" for own, count in counts.items())
    print(f"Bundle: {out} (adapted on {amounts} crops)")
