"""`reid-fast explain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from reid_fast.cli.options import Model


def explain(
    model: Model,
    data: Annotated[Path, Option(help="The data set. Its test images are drawn.")],
    out: Annotated[Path | None, Option(help="The pictures' folder. Default: pictures/<model>.")] = None,
) -> None:
    """Draw Grad-CAM per stage, the embeddings, pixel alignment and CMC curves."""
    from reid_fast.data.layouts import read_dataset
    from reid_fast.explain.report import write_pictures
    from reid_fast.models.devices import best_device
    from reid_fast.models.trained import Trained

    trained = Trained.open(model)
    dataset = read_dataset(data, trained.trial)
    for path in write_pictures(
        trained.reference(best_device()), dataset, out or Path("pictures") / model.resolve().name
    ):
        print(path)
