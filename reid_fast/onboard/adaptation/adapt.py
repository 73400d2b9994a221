"""Writing the copy of a bundle that is adapted to a camera."""

import logging
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged, write_metadata
from reid_fast.core.overwrite import check_outputs
from reid_fast.core.types import MODALITIES, Color, Modality
from reid_fast.data.preprocess import ImageSource
from reid_fast.embedder import Embedder, as_list, check_color
from reid_fast.evaluation.adaptation import measure_camera
from reid_fast.formats import bundle as bundles
from reid_fast.formats.adaptation import Adaptation
from reid_fast.formats.bundle import Bundle, File, check_bundle_folder
from reid_fast.formats.packaged import find_model
from reid_fast.formats.run import has_started
from reid_fast.onboard.adaptation.crops import CameraCrop, balanced, crops_in
from reid_fast.runtime.backends import BackendName
from reid_fast.runtime.load import load

logger = logging.getLogger(__name__)


def adapt(
    model: str | os.PathLike[str],
    crops: ImageSource | Iterable[ImageSource],
    out: str | os.PathLike[str],
    modality: Modality | None = None,
    *,
    cameras: Collection[int] = (),
    color: Color = "rgb",
    backend: BackendName = "auto",
    threads: int | None = None,
    overwrite: bool = False,
) -> dict[Modality, int]:
    """Copy a bundle, adapted to the camera that took these crops. Open the copy with `reid_fast.load`.

    Args:
        model: A bundle's folder, or "starter". One that is adapted keeps the camera of a modality that has no crops.
        crops: Unlabelled pictures of one person each, from one camera in each modality: arrays, files, folders, records
            or data sets. A few hundred, of twenty people or more, are enough.
        out: The new bundle's folder.
        modality: That of crops whose folders name none. Those that are known to be of the other are left out.
        cameras: The numbers of those to take, where a data set has several of one modality. An error lists them.
        color: As for `embed`.
        backend: As for `load`. The copy runs on every back end.
        threads: As for `load`.
        overwrite: Whether an earlier bundle at `out` may be replaced.

    Returns:
        How many crops were measured in each modality.

    Raises:
        ReidError: With the cause and the remedy, as for crops that are too few, or that show too few people.
    """
    folder, target, sources = find_model(model), Path(out), as_list(crops)
    if has_started(folder):
        raise ReidError(f"{folder} is a run. Make a bundle of it first: reid-fast build {folder}")
    bundle = Bundle.open(folder)
    check_bundle_folder(target, folder, overwrite)
    check_outputs([target], [Path(each) for each in sources if isinstance(each, str | os.PathLike)], overwrite)
    with load(folder, backend, threads=threads) as loaded:
        measured = _measure(loaded.unadapted, sources, modality, cameras, color)
    with staged(target, overwrite) as draft:
        _write_copy(bundle, {**bundle.adaptation(), **measured}, draft)
        check_bundle_folder(target, folder, overwrite)
    return {own: statistics.crops for own, statistics in measured.items()}


def _measure(
    model: Embedder, sources: list[ImageSource], modality: Modality | None, cameras: Collection[int], color: Color
) -> Adaptation:
    if modality is not None:
        model.modality_of([], modality)  # refuses one that the model lacks
    found = []
    for source in sources:
        if isinstance(source, str | os.PathLike):
            found += crops_in(Path(source), model, modality, cameras)
        else:
            found.append(CameraCrop(source, model.modality_of([source], modality), track=None))
    if not found:
        raise ReidError(f"There are no {modality or 'person'} crops among those given. Give the camera's crops.")
    present = [model.modality_of([], own) for own in MODALITIES if any(crop.modality == own for crop in found)]
    check_color(color, present)
    return {
        own: measure_camera(model, balanced(crop for crop in found if crop.modality == own), own, color)
        for own in present
    }


def _write_copy(bundle: Bundle, adaptation: Adaptation, folder: Path) -> None:
    """The graphs stay as they are, so the copy shares the bundle's cached engines and its parity report."""
    files = dict(bundle.manifest.files)
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(bundle.file(name), folder / name)
    if (bundle.folder / bundles.REPORT).is_file():
        shutil.copyfile(bundle.folder / bundles.REPORT, folder / bundles.REPORT)
    if (bundle.folder / bundles.DEEPSTREAM).is_dir():
        logger.warning(f"DeepStream's files are not adapted, and are left out. Use those in {bundle.folder}.")
    (folder / bundles.ADAPTATION).write_bytes(msgspec.json.encode(adaptation))
    files[bundles.ADAPTATION] = File.of(folder / bundles.ADAPTATION)
    write_metadata(folder / bundles.MANIFEST, replace(bundle.manifest, format=bundles.ADAPTED_FORMAT, files=files))
