"""`reid-fast gallery`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import (
    BackendChoice,
    BackendOption,
    BlackHot,
    Command,
    DetectorFamily,
    Json,
    ModalityName,
    Tiles,
    color_of,
    modality_of,
    model_folder,
)
from reid_fast.cli.photos import BoxTexts, DetectorFile, PersonClass, PhotoOptions, PickTexts, crops_of
from reid_fast.core.errors import ReidError

if TYPE_CHECKING:
    from reid_fast.core.types import Modality
    from reid_fast.onboard.gallery.gallery import Gallery

File = Annotated[Path, Argument(help="The gallery.")]
Name = Annotated[str, Argument(help="The person.")]
Model = Annotated[Path, Option(callback=model_folder, help="A run, a bundle, or starter.")]


def add(
    file: File,
    name: Name,
    images: Annotated[list[Path] | None, Argument(help="Crops or photos of that person, or folders of them.")] = None,
    model: Annotated[
        Path | None, Option(callback=model_folder, help="A run, a bundle, or starter. A record needs none.")
    ] = None,
    modality: Annotated[
        ModalityName | None, Option(case_sensitive=False, help="Of the pictures, or the one to take from a record.")
    ] = None,
    record: Annotated[Path | None, Option(help="Take the person from this record, in place of pictures.")] = None,
    track: Annotated[
        list[int] | None, Option(metavar="ID", help="Their track in the record. Repeat it for several.")
    ] = None,
    keep_crops: Annotated[bool, Option("--keep-crops", help="Store the crops too, for migrate.")] = False,
    detector: DetectorFile = None,
    box: BoxTexts = None,
    pick: PickTexts = None,
    tiles: Tiles = 1,
    detector_family: DetectorFamily = None,
    person_class: PersonClass = None,
    black_hot: BlackHot = False,
    backend: BackendOption = BackendChoice.auto,
) -> None:
    """Enrol a person, or add pictures of them. The gallery is created if need be."""
    from reid_fast.data.folders import require_images

    options = PhotoOptions(detector, box or (), pick or (), backend.value, tiles, person_class, detector_family)
    if record or track:
        if not (record and track):
            raise ReidError("--record and --track go together. See a record's tracks with: reid-fast review DIR")
        if images or options.finds_people or black_hot:
            raise ReidError("With --record, the person comes from a track. Leave out the pictures and their options.")
        _add_tracks(file, name, record, track, model, modality, keep_crops, backend)
        return
    if not (images and model):
        raise ReidError("Give pictures of the person and --model, or else --record DIR and --track ID.")
    paths, color = [path for image in images for path in require_images(image)], color_of(black_hot)
    embedder = reid_fast.load(model, backend.value)
    chosen = embedder.modality_of(paths, modality_of(modality, black_hot), "--modality")
    crops = crops_of(paths, [chosen] * len(paths), color, options)
    vectors = embedder.embed(crops, chosen, color)
    with reid_fast.Gallery(file, embedder) as gallery:
        gallery.add(name, vectors, chosen, crops if keep_crops else None, color)
    _print_added({chosen: len(paths)}, name, file)


def _add_tracks(
    file: Path,
    name: str,
    folder: Path,
    tracks: list[int],
    model: Path | None,
    modality: ModalityName | None,
    keep_crops: bool,
    backend: BackendChoice,
) -> None:
    from reid_fast.onboard.record.enrolment import enrol_tracks
    from reid_fast.onboard.record.reader import Record

    with Record(folder) as record:
        if model:
            record.require_weights_of(reid_fast.load(model, backend.value))
        _print_added(enrol_tracks(file, name, record, tracks, modality_of(modality), keep_crops), name, file)


def _print_added(counts: "Mapping[Modality, int]", name: str, file: Path) -> None:
    amounts = " and ".join(f"{count} {modality}" for modality, count in counts.items())
    print(f"Added {amounts} {'picture' if sum(counts.values()) == 1 else 'pictures'} of {name} to {file}.")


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
    rate: Annotated[
        float | None,
        Option(help="Of false matches, per picture of an unenrolled person. Default: the gallery's own, or 0.01."),
    ] = None,
    data: Annotated[
        Path | None,
        Option(help="Measure on this set's test people. Default: those used before, or the model's validation people."),
    ] = None,
    everyone: Annotated[bool, Option("--all", help="Use the training split of --data too.")] = False,
    backend: BackendOption = BackendChoice.auto,
    as_json: Json = False,
) -> None:
    """Set the score above which a match is accepted, from people whom the model was not trained on."""
    from msgspec.structs import replace

    from reid_fast.evaluation.calibration import calibrate_on_dataset, calibrate_on_validation
    from reid_fast.formats.calibration import DEFAULT_RATE

    if rate is not None and not 0 < rate < 1:
        raise ReidError(f"A false-match rate is between 0 and 1, not {rate}. Write 1% as 0.01.")
    if everyone and not data:
        raise ReidError("--all means everyone in a data set. Name the set with --data.")
    embedder = reid_fast.load(model, backend.value)
    with reid_fast.Gallery(file, embedder, create=False) as gallery:
        own = gallery.own_calibration
        rate = rate or (own.rate if own else DEFAULT_RATE)
        if data:
            calibration = calibrate_on_dataset(embedder, data, rate, everyone)
        elif own and own.pairs:
            calibration = replace(own, rate=rate)
        else:
            calibration = calibrate_on_validation(embedder, rate)
        gallery.set_calibration(calibration)
        rows = _threshold_rows(gallery)
    if as_json:
        print(json.dumps({"rate": rate, "people": calibration.people, "thresholds": rows}, indent=2))
        return
    whom = "of the model's validation people" if calibration.from_validation else "people"
    print(f"For a false-match rate of {100 * rate:.3g}%, from {calibration.people} {whom}:")
    for row in rows:
        print(
            "  {query} against {enrolled}: above {threshold:.3f} (95% interval of the rate: {interval[0]:.2%} to "
            "{interval[1]:.2%}), in boxes at least {min_height} pixels high".format(**row)
        )


def _threshold_rows(gallery: "Gallery") -> list[dict[str, Any]]:
    """A row for each pair of modalities that has a threshold. The reason is logged for each that has none."""
    snapshot = gallery.snapshot()
    heights = snapshot.calibration.min_height if snapshot.calibration else {}
    return [
        {"query": query, "enrolled": enrolled, "threshold": score, "interval": [low, high], "min_height": height}
        for query, height in heights.items()
        for enrolled, (score, low, high) in snapshot.thresholds(query).items()
    ]


def migrate(file: File, model: Model, backend: BackendOption = BackendChoice.auto) -> None:
    """Carry a gallery that has its crops over to other weights, or to an adapted model. Its false-match rate stays."""
    with reid_fast.Gallery(file) as gallery:
        gallery.migrate(reid_fast.load(model, backend.value))
        snapshot = gallery.snapshot()
    print(f"{file} now belongs to {model}.")
    if snapshot.calibration is None:
        print("It has no threshold. Set one with: reid-fast gallery calibrate")
        return
    reasons = [snapshot.calibration.unsupported(query, snapshot.counts) for query in gallery.model.modalities]
    print(f"Its false-match rate is {100 * snapshot.calibration.rate:.3g}%.")
    for reason in dict.fromkeys(reason for each in reasons for reason in each.values()):
        print(f"Matches with no threshold are not accepted. {reason}")


COMMANDS: dict[str, Command] = {
    "add": add,
    "list": list_people,
    "remove": remove,
    "calibrate": calibrate,
    "migrate": migrate,
}
