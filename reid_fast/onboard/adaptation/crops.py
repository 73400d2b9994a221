"""Finding a camera's crops in a plain folder, a record or a data set."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset
from reid_fast.data.folders import IMAGE_SUFFIXES
from reid_fast.data.layouts import read_dataset, table
from reid_fast.data.preprocess import ImageSource
from reid_fast.embedder import Embedder
from reid_fast.evaluation.adaptation import MAX_CROPS, evenly_spread, rows_by_camera
from reid_fast.evaluation.protocols import samples_of
from reid_fast.evaluation.search import labelled_by_folder
from reid_fast.formats.record import is_record
from reid_fast.onboard.photos.scenes import why_a_scene
from reid_fast.onboard.record.crops import from_jpeg
from reid_fast.onboard.record.reader import Record

logger = logging.getLogger(__name__)

_LONGEST_TRACK = 2  # the most crops that count of one track, as a multiple of the median track's


class CameraCrop(NamedTuple):
    """One picture of somebody."""

    picture: ImageSource
    modality: Modality
    track: tuple[Path, str] | None  # its source, and its track or identity there; None where that is not known


def crops_in(source: Path, model: Embedder, modality: Modality | None, camera: int | None) -> list[CameraCrop]:
    """The crops of at most one camera in each modality.

    Args:
        source: A picture, a folder of them, a record or a data set.
        model: The one to adapt.
        modality: That of pictures whose folders name none. Those that are known to be of the other are left out.
        camera: Which of a data set's cameras.
    """
    dataset = None if is_record(source) else _as_dataset(source, model.trial)
    if dataset:
        found = _in_dataset(dataset, modality, camera)
    elif camera is not None:
        raise ReidError(f"{source} is not a data set, so it has no numbered cameras. Leave out --camera.")
    else:
        found = _in_record(source) if is_record(source) else _in_folder(source, model, modality)
    return [crop for crop in found if modality in (None, crop.modality)]


def balanced(crops: Iterable[CameraCrop]) -> list[ImageSource]:
    """One camera's pictures, thinned so that nobody who stayed long outweighs the others."""
    untracked, tracks = [], defaultdict(list)
    for crop in crops:
        (untracked if crop.track is None else tracks[crop.track]).append(crop.picture)
    if not tracks:
        return untracked
    most = _LONGEST_TRACK * statistics.median_high(map(len, tracks.values()))
    return [*untracked, *(picture for track in tracks.values() for picture in evenly_spread(track, most))]


def _as_dataset(source: Path, trial: int) -> Dataset | None:
    """None for plain pictures. A list's faults are reported, as its folder may hold several cameras' crops."""
    if source.is_file():
        return None if source.suffix.lower() in IMAGE_SUFFIXES else read_dataset(source, trial)
    if source.is_dir() and (listed := table.read(source, trial)):
        return listed
    try:
        return read_dataset(source, trial)
    except ReidError:
        return None


def _in_dataset(dataset: Dataset, modality: Modality | None, camera: int | None) -> Iterator[CameraCrop]:
    """From the training split where there is one, so that scores on the test split stay fair."""
    samples = dataset.train or samples_of(dataset.protocols)
    cameras = rows_by_camera(samples)
    chosen = [(own, number) for own, number in cameras if modality in (None, own) and camera in (None, number)]
    has_one_for_each_modality = len({own for own, _ in chosen}) == len(chosen)
    if not (chosen and has_one_for_each_modality):
        listing = "; ".join(
            f"{number} ({own}, {len(rows):,} crops such as {samples[rows[0]].path})"
            for (own, number), rows in cameras.items()
        )
        raise ReidError(f"Choose one of the cameras of {dataset.root} with --camera. They are: {listing}.")
    for sample in (samples[row] for key in chosen for row in cameras[key]):
        yield CameraCrop(sample.path, sample.modality, (dataset.root, sample.identity))


def _in_record(folder: Path) -> Iterator[CameraCrop]:
    """The pictures are embedded again, so the record may be any model's."""
    with Record(folder) as record:
        tracks = sorted({interval.track for interval in record.intervals().values()})
        for track in evenly_spread(tracks, MAX_CROPS):
            for crop in record.crops(track):
                if crop.jpeg is None:
                    raise ReidError(f"{folder} has no pictures, as its frames were on the GPU. Give a folder of crops.")
                yield CameraCrop(from_jpeg(crop.jpeg), crop.modality, (folder, str(track)))


def _in_folder(folder: Path, model: Embedder, modality: Modality | None) -> Iterator[CameraCrop]:
    """Whole scenes are passed over, as their vectors would describe the background."""
    labels = dict(labelled_by_folder(folder))
    scenes = {path: reason for path in labels if (reason := why_a_scene(path))}
    if scenes:
        path, reason = next(iter(scenes.items()))
        finding = f"{len(scenes):,} of the {len(labels):,} pictures are scenes, such as {path}: it {reason}."
        if 2 * len(scenes) > len(labels):
            raise ReidError(f"{finding} Give crops of one person each, which reid-fast harvest cuts from video.")
        logger.warning(f"{finding} They are left out.")
    for path, label in labels.items():
        if path not in scenes:
            yield CameraCrop(path, label or model.modality_of([path], modality, "--modality"), track=None)
