"""`reid-fast gallery`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import Backend, BackendName, BlackHot, Command, Json, ModalityName, color_of, modality_of
from reid_fast.core.errors import ReidError

File = Annotated[Path, Argument(help="The gallery.")]
Name = Annotated[str, Argument(help="The person.")]
Model = Annotated[Path, Option(help="A run or a bundle.")]


def add(
    file: File,
    name: Name,
    images: Annotated[list[Path], Argument(help="Crops of that person, or folders of them.")],
    model: Model,
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Of the crops.")] = None,
    keep_crops: Annotated[bool, Option("--keep-crops", help="Store the pictures too, for migrate.")] = False,
    black_hot: BlackHot = False,
    backend: Backend = BackendName.auto,
) -> None:
    """Enrol a person, or add pictures of them. The gallery is created if need be."""
    from reid_fast.evaluation.search import pictures

    paths, color = [path for image in images for path in pictures(image)], color_of(black_hot)
    embedder = reid_fast.load(model, backend.value)
    chosen = embedder.modality_of(paths, modality_of(modality, black_hot), "--modality")
    vectors = embedder.embed(paths, chosen, color)
    with reid_fast.Gallery(file, embedder) as gallery:
        gallery.add(name, vectors, chosen, paths if keep_crops else None, color)
    print(f"Added {len(paths)} {chosen} {'picture' if len(paths) == 1 else 'pictures'} of {name} to {file}.")


def list_people(file: File, as_json: Json = False) -> None:
    """Show who is enrolled, with their numbers of vectors and stored crops."""
    with reid_fast.Gallery(file) as gallery:
        entries = gallery.entries()
    if as_json:
        print(json.dumps([entry._asdict() for entry in entries], indent=2))
        return
    for name, visible, infrared, crops in [("name", "visible", "infrared", "crops"), *entries]:
        print(f"{visible:>8}{infrared:>10}{crops:>7}  {name}")


def remove(file: File, name: Name) -> None:
    """Erase a person's name, vectors and crops."""
    with reid_fast.Gallery(file) as gallery:
        gallery.remove(name)
    print(f"Erased {name} from {file}.")


def calibrate(
    file: File,
    model: Model,
    rate: Annotated[float, Option(help="Of false matches, per picture of an unenrolled person.")] = 0.01,
    data: Annotated[
        Path | None, Option(help="Use this set's test people. Default: the model's validation people.")
    ] = None,
    everyone: Annotated[bool, Option("--all", help="Use all of --data: the model was trained on none of it.")] = False,
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Set the score above which a match is accepted, from people whom the model was not trained on."""
    from msgspec.structs import replace

    from reid_fast.data.layouts import read_dataset
    from reid_fast.data.runs import data_of, validation_samples
    from reid_fast.evaluation import calibration as calibrating
    from reid_fast.evaluation.protocols import samples_of
    from reid_fast.formats.run import Run, has_started

    if not 0 < rate < 1:
        raise ReidError(f"A false-match rate is between 0 and 1, not {rate}. Write 1% as 0.01.")
    embedder = reid_fast.load(model, backend.value)
    with reid_fast.Gallery(file, embedder, create=False) as gallery:
        if data:
            dataset = read_dataset(data, embedder.trial)
            samples = [*samples_of(dataset.protocols), *(dataset.train if everyone else ())]
            calibration = calibrating.calibrate(embedder, samples, rate)
        elif has_started(model):
            run = Run.open(model)
            samples = validation_samples(run, read_dataset(data_of(run), embedder.trial))
            calibration = calibrating.calibrate(embedder, samples, rate)
        elif stored := embedder.calibration():
            calibration = replace(stored, rate=rate)
        else:
            raise ReidError(f"{model} came with no calibration. Give people it was not trained on as --data.")
        gallery.set_calibration(calibration)
        rows: list[dict[str, Any]] = [
            {
                "query": query,
                "enrolled": enrolled,
                "threshold": t.score,
                "interval": [t.low, t.high],
                "min_height": height,
            }
            for query, height in calibration.min_height.items()
            for enrolled, t in gallery.thresholds(query).items()
        ]
    if as_json:
        print(json.dumps({"rate": rate, "people": calibration.people, "thresholds": rows}, indent=2))
        return
    print(f"For a false-match rate of {100 * rate:.3g}%, from {calibration.people} people:")
    for row in rows:
        print(
            "  {query} against {enrolled}: above {threshold:.3f} (95% interval of the rate: {interval[0]:.2%} to "
            "{interval[1]:.2%}), in boxes at least {min_height} pixels high".format(**row)
        )


def migrate(file: File, model: Model, backend: Backend = BackendName.auto) -> None:
    """Carry a gallery that has its crops over to other weights."""
    with reid_fast.Gallery(file) as gallery:
        gallery.migrate(reid_fast.load(model, backend.value))
        remark = "" if gallery.calibration else " It has no threshold: set one with reid-fast gallery calibrate."
    print(f"{file} now belongs to {model}.{remark}")


COMMANDS: dict[str, Command] = {
    "add": add,
    "list": list_people,
    "remove": remove,
    "calibrate": calibrate,
    "migrate": migrate,
}
