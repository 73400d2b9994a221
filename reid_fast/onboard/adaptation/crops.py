"""Finding a camera's crops in a plain folder, a record or a data set."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset
from reid_fast.data.folders import IMAGE_SUFFIXES, labelled_by_folder
from reid_fast.data.layouts import harvested, read_dataset, table
from reid_fast.data.preprocess import ImageSource
from reid_fast.embedder import Embedder
from reid_fast.evaluation.adaptation import MAX_CROPS, evenly_spread, rows_by_camera
from reid_fast.evaluation.protocols import samples_of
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


def crops_in(source: Path, model: Embedder, modality: Modality | None, cameras: Collection[int]) -> list[CameraCrop]:
    """The crops that one source has of the camera, or of the visible and the infrared one.

    Args:
        source: A picture, a folder of them, a record or a data set.
        model: The one to adapt.
        modality: That of pictures whose folders name none. Those that are known to be of the other are left out.
        cameras: Which of a data set's cameras. It may be empty if the set has one in each modality.
    """
    dataset = None if is_record(source) else _as_dataset(source, model.trial)
    if dataset:
        found = _in_dataset(dataset, modality, cameras)
    elif cameras:
        raise ReidError(f"{source} is not a data set, so it has no numbered cameras. Leave out --camera.")
    else:
        found = _in_record(source) if is_record(source) else _in_folder(source, model, modality)
    return [crop for crop in found if modality in (None, crop.modality)]


def balanced(crops: Iterable[CameraCrop]) -> list[ImageSource]:
    """One camera's pictures, thinned so that nobody who stayed long outweighs the others."""
    untracked: list[ImageSource] = []
    tracks: dict[tuple[Path, str], list[ImageSource]] = defaultdict(list)
    for crop in crops:
        (untracked if crop.track is None else tracks[crop.track]).append(crop.picture)
    if not tracks:
        return untracked
    most = _LONGEST_TRACK * statistics.median_high(map(len, tracks.values()))
    return [*untracked, *(picture for track in tracks.values() for picture in evenly_spread(track, most))]


def _as_dataset(source: Path, trial: int) -> Dataset | None:
    """None for plain pictures. The faults of a harvest or a list are reported, as it may hold several cameras."""
    if source.is_file():
        return None if source.suffix.lower() in IMAGE_SUFFIXES else read_dataset(source, trial)
    if source.is_dir() and (described := harvested.read(source, trial) or table.read(source, trial)):
        return described
    try:
        return read_dataset(source, trial)
    except ReidError:
        return None


def _in_dataset(dataset: Dataset, modality: Modality | None, numbers: Collection[int]) -> Iterator[CameraCrop]:
    """A camera's test images are taken only if it has no training images, so that scores on them stay fair."""
    cameras = {
        key: [split[row] for row in rows]
        for split in (samples_of(dataset.protocols), dataset.train)
        for key, rows in rows_by_camera(split).items()
    }
    offered = [(own, number) for own, number in cameras if modality in (None, own)]
    chosen = [(own, number) for own, number in offered if number in numbers or not numbers]
    is_ambiguous = not numbers and len({own for own, _ in chosen}) < len(chosen)
    is_unknown = not set(numbers) <= {number for _, number in offered}
    if is_ambiguous or is_unknown:
        listing = "".join(
            f"\n  {number}: {own}, {len(samples):,} crops such as {samples[0].path}"
            for (own, number), samples in sorted(cameras.items())
        )
        raise ReidError(
            f"Choose among the cameras of {dataset.root} with --camera. Repeat it for the visible and the infrared "
            f"camera of a pair, and for recordings that one camera took:{listing}"
        )
    for sample in (sample for key in chosen for sample in cameras[key]):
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
