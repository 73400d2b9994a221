"""`reid-fast explain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from reid_fast.cli.options import Model, Overwrite
from reid_fast.core.errors import ReidError
from reid_fast.core.overwrite import check_outputs


def explain(
    model: Model,
    data: Annotated[Path, Option(help="The data set. Its test images are drawn.")],
    out: Annotated[Path | None, Option(help="Their folder. Default: pictures/<model>.", file_okay=False)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw Grad-CAM per stage, the embeddings, pixel alignment and CMC curves."""
    from reid_fast.data.layouts import read_dataset
    from reid_fast.evaluation.protocols import samples_of
    from reid_fast.explain.report import PICTURES, write_pictures
    from reid_fast.models.devices import best_device
    from reid_fast.models.trained import Trained

    trained = Trained.open(model)
    if trained.bundle and trained.bundle.manifest.is_adapted:
        raise ReidError(f"{model} is adapted to one camera, and this explains a network. Give the model it came from.")
    dataset = read_dataset(data, trained.trial)
    folder = out or Path("pictures") / model.resolve().name
    images = [sample.path for sample in (*dataset.train, *samples_of(dataset.protocols))]
    check_outputs([folder / name for name in PICTURES], [model, *images], overwrite)
    for path in write_pictures(trained.reference(best_device()), dataset, folder, overwrite):
        print(path)
