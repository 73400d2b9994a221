"""What `harvest` wrote, as the user has since corrected it: each folder under train/ and test/ is one track."""

from collections.abc import Iterator
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.folders import fold_label, fold_name, images_in, images_under, subfolder, subfolders
from reid_fast.data.preprocess import is_one_channel
from reid_fast.data.tracks import Stretch, from_tracks, seen_together_in
from reid_fast.formats import harvest
from reid_fast.formats.harvest import Crop, Recording


def read(root: Path, trial: int) -> Dataset | None:
    if not harvest.is_harvest(root):
        if (root / harvest.INDEX).is_dir() and (root / harvest.SHEETS).is_dir():  # tracks must not pass for people
            raise ReidError(f"{root} was harvested, but has no {harvest.METADATA}. Restore it, or harvest again.")
        return None
    index = _Index(root)
    splits: dict[str, list[Sample]] = {split: [] for split in harvest.SPLITS}
    stretches, placed = [], dict[str, Sample]()
    for split, track, path in _pictures(root):
        found = index.find(path)
        if found is None:  # the user's own addition, of which only the person is known
            modality: Modality = "infrared" if is_one_channel(path) else "visible"
            splits[split].append(Sample(path, track, modality, index.camera(None, modality)))
            continue
        recording, crop = found
        sample = Sample(path, track, crop.modality, index.camera(recording, crop.modality), recording.name, crop.time)
        first = placed.setdefault(crop.name, sample)
        if first is sample:
            splits[split].append(sample)
            stretches.append(Stretch(track, recording.name, sample.camera, crop.start, crop.end))
        elif first.identity != track:
            raise ReidError(f"{first.path} and {path} are one picture, filed as two people. Delete one of them.")
    if not any(splits.values()):
        raise ReidError(f"{root} holds no tracks. Harvest footage in which people are seen clearly.")
    return from_tracks(root, "harvest", splits, seen_together_in(stretches))


def track_folders(root: Path, split: harvest.Split) -> list[Path]:
    folder = subfolder(root, split)
    return subfolders(folder) if folder else []


def _pictures(root: Path) -> Iterator[tuple[str, str, Path]]:
    """Each with its split and its track. A folder that was dragged into another is part of that one."""
    for split in harvest.SPLITS:
        if (folder := subfolder(root, split)) and (loose := images_in(folder)):
            raise ReidError(f"{loose[0]} is in no track's folder. Move it into one, or delete it.")
        for track in track_folders(root, split):
            yield from ((split, fold_label(track.name), path) for path in images_under(track))


class _Index:
    """Knows a picture by its name, so that it may be retouched; or else by its bytes, so that it may be renamed."""

    def __init__(self, root: Path) -> None:
        recordings = harvest.read_harvest_metadata(root).recordings
        crops = [(recording, crop) for recording in recordings for crop in harvest.crops_of(recording, root)]
        self._by_name = {fold_name(crop.name): (recording, crop) for recording, crop in crops}
        self._by_digest = {crop.digest: (recording, crop) for recording, crop in crops}
        self._cameras: dict[tuple[str | None, str | None, Modality], int] = {}

    def find(self, path: Path) -> tuple[Recording, Crop] | None:
        return self._by_name.get(fold_name(path.stem)) or self._by_digest.get(harvest.digest_of(path.read_bytes()))

    def camera(self, recording: Recording | None, modality: Modality) -> int:
        """A number for it. A pair's two cameras share a name, and are told apart by their modality."""
        name = recording.camera if recording else None
        own = recording.name if recording and name is None else None
        return self._cameras.setdefault((name, own, modality), len(self._cameras))
