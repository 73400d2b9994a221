"""The rows of a CSV list that name unlinked tracks, as a user's own tracker numbered them, in place of identities."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.folders import fold_label
from reid_fast.data.tracks import Stretch, from_tracks, seen_together_in

COLUMNS = ("path", "track", "modality", "camera", "recording", "time", "split")  # the first three are required
ALIASES = {
    **dict.fromkeys(("trackid", "tracklet"), "track"),
    **dict.fromkeys(("video", "clip", "sequence"), "recording"),
    **dict.fromkeys(("seconds", "timestamp", "time(s)"), "time"),
}


class TrackLabels:
    """Makes the rows of one list into samples."""

    def __init__(self) -> None:
        self._cameras: dict[tuple[str, Modality], int] = {}
        self._camera_of_video: dict[tuple[str, Modality], int] = {}

    def sample(self, image: Path, modality: Modality, cells: Mapping[str, str], where: str) -> Sample:
        """Trackers number each video's tracks afresh, so a track's name holds only within its recording."""
        recording = fold_label(cells.get("recording", cells.get("camera", "")))
        camera_name = fold_label(cells["camera"]) if "camera" in cells else recording
        camera = self._cameras.setdefault((camera_name, modality), len(self._cameras))
        if self._camera_of_video.setdefault((recording, modality), camera) != camera:
            raise ReidError(
                f"{where} gives the recording {cells['recording']!r} a second {modality} camera. A recording is one "
                "video, or one visible and infrared pair: give each a name of its own."
            )
        track = fold_label(cells["track"])
        time = _seconds(cells["time"], where) if "time" in cells else None
        return Sample(image, f"{recording}/{track}" if recording else track, modality, camera, recording, time)


def _seconds(cell: str, where: str) -> float:
    try:
        seconds = float(cell.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ReidError(f"{where} has the time {cell!r}. Write a number of seconds, such as 90.5.")
    return seconds


def dataset_of(path: Path, splits: Mapping[str | None, list[Sample]]) -> Dataset:
    """The data set of the list at `path`. Without a split column, all of it trains."""
    if searched := {"query", "gallery"}.intersection(splits):
        raise ReidError(f"{path} lists tracks, which have no {min(searched)} split. Write train or test.")
    samples = (sample for split in splits.values() for sample in split)
    by_name = {split or "train": images for split, images in splits.items()}
    return from_tracks(path.parent, "csv of tracks", by_name, seen_together_in(_stretches(samples)))


def _stretches(samples: Iterable[Sample]) -> Iterable[Stretch]:
    """Each track is taken to be in a camera's view from its first picture there to its last."""
    times = defaultdict(list)
    for sample in samples:
        if sample.time is not None:
            times[sample.identity, sample.recording or "", sample.camera].append(sample.time)
    return (Stretch(*key, min(own), max(own)) for key, own in times.items())
