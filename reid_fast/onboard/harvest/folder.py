"""Adding recordings to a harvest's folder, a part at a time, so that a kill costs only the part in hand."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.files import locked, staged, write_metadata
from reid_fast.core.privacy import make_private
from reid_fast.core.types import Modality
from reid_fast.data.folders import entries, fold_label, fold_name
from reid_fast.formats import harvest
from reid_fast.formats.harvest import Crop, HarvestMetadata, Part, Recording, Split
from reid_fast.onboard.harvest.tracklets import Picture

_FINISHED_PART = ".finished-part"  # a folder of the harvest's own shape, whose contents have yet to be moved there
_TEST_EVERY = 4  # recordings of a camera
_MAX_NAME_CHARACTERS = 40
_SAMPLED_BYTES = 1 << 20  # from each end of a video, for its fingerprint


@contextmanager
def open_harvest(folder: Path) -> Iterator["HarvestFolder"]:
    """Lock a harvest's folder, which is made if need be, and finish what a killed process left."""
    check_harvest_folder(folder)
    is_new = not harvest.is_harvest(folder)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError as error:
            raise ReidError(f"Another process is harvesting into {folder}. Wait for it to end.") from error
        if is_new:
            make_private(folder)
        if not harvest.is_harvest(folder):  # asked again under the lock, as another process may have come first
            write_metadata(folder / harvest.METADATA, HarvestMetadata(harvest.FORMAT, []))
        yield HarvestFolder(folder)


def check_harvest_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but a harvest."""
    if folder.exists() and not harvest.is_harvest(folder) and (not folder.is_dir() or entries(folder)):
        raise ReidError(f"{folder} holds other files. Give a new or empty folder as --out, or one that harvest wrote.")


def fingerprint_of(files: Sequence[Path]) -> str:
    """Of a video, or a folder of frames. Reading all of it would take too long, so its size and its ends serve."""
    digest = hashlib.sha256(str(len(files)).encode())
    for path in dict.fromkeys([files[0], files[len(files) // 2], files[-1]]):
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(file.read() + str(size).encode())
    return digest.hexdigest()


class HarvestFolder:
    """Made by `open_harvest`. It never changes or restores a track that it has written, as those are the user's.

    Args:
        path: The folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._move_finished_part()
        self._metadata = harvest.read_harvest_metadata(path)

    def recording(
        self, video: Path, sources: Mapping[Modality, str], camera: str | None, split: Split | None
    ) -> Recording:
        """The recording of these videos: the known one, or else a new one, which is stored with its first part.

        Args:
            video: The first of them, which gives a new recording its name.
            sources: Each camera's fingerprint.
            camera: The user's name for the camera. It replaces an earlier one.
            split: The user's choice for a new recording. By default, every fourth of a camera is for testing.
        """
        camera = fold_label(camera) if camera else None
        recordings = self._metadata.recordings
        known = next((each for each in recordings if set(each.sources.values()) & set(sources.values())), None)
        if known is None:
            number = 1 + sum(each.camera == camera for each in recordings)
            split = split or ("train" if number % _TEST_EVERY else "test")
            return Recording(self._free_name(video), dict(sources), camera, split)
        if known.sources != sources:
            raise ReidError(
                f"{video} or its partner is in {self.path} already, as {known.name}, but with another partner or "
                "modality. Give it as before, or harvest into a new folder."
            )
        if split not in (None, known.split):
            raise ReidError(
                f"{video} is in the {known.split} split of {self.path} already. Leave out --split, and move the "
                f"folders {known.name}-* to {split}/ if they belong there."
            )
        if camera not in (None, known.camera):
            known.camera = camera
            write_metadata(self.path / harvest.METADATA, self._metadata)
        return known

    def _free_name(self, video: Path) -> str:
        """The file's name; where another recording has that, with its folder's; failing that, with a number."""
        own, above = (
            re.sub(r"[^\w-]+", "_", name)[:_MAX_NAME_CHARACTERS].strip("-") or "video"
            for name in (video.resolve().stem, video.resolve().parent.name)
        )
        taken = {fold_name(recording.name) for recording in self._metadata.recordings}
        names = itertools.chain([own, f"{above[:10]}_{own}"], (f"{own}_{number}" for number in itertools.count(2)))
        return next(name for name in names if fold_name(name) not in taken)

    def add_part(self, recording: Recording, tracks: Iterable[list[Picture]]) -> None:
        """Write these tracks together with the state of `recording`: all of it, or after a kill none."""
        if all(each is not recording for each in self._metadata.recordings):
            self._metadata.recordings.append(recording)
        with staged(self.path / _FINISHED_PART) as draft:
            crops = []
            for pictures in tracks:
                crops += _write_track(draft / recording.split / self._next_track(recording), pictures)
            recording.parts += 1
            write_metadata(draft / harvest.part_file(recording, recording.parts), Part(harvest.FORMAT, crops))
            write_metadata(draft / harvest.METADATA, self._metadata)
        self._move_finished_part()

    def _next_track(self, recording: Recording) -> str:
        """The user may have given a folder of their own the name that would come next."""
        while True:
            recording.tracks += 1
            name = f"{recording.name}-{recording.tracks:04d}"
            if not any((self.path / split / name).exists() for split in harvest.SPLITS):
                return name

    def _move_finished_part(self) -> None:
        """The index goes first, so that no reader meets a picture that it does not describe."""
        part = self.path / _FINISHED_PART
        if part.exists():
            tracks = (track for split in harvest.SPLITS for track in sorted(part.glob(f"{split}/*")))
            for path in (*part.glob(f"{harvest.INDEX}/*"), *part.glob(harvest.METADATA), *tracks):
                target = self.path / path.relative_to(part)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
            shutil.rmtree(part)


def _write_track(folder: Path, pictures: list[Picture]) -> list[Crop]:
    """The files' names are unique in the whole harvest, so that merging folders overwrites nothing."""
    folder.mkdir(parents=True)
    crops = []
    for picture in pictures:
        name = f"{folder.name}_{picture.modality}_{picture.time:08.2f}s"
        (folder / f"{name}.jpg").write_bytes(picture.jpeg)
        times = (round(time, 4) for time in (picture.time, picture.start, picture.end))
        crops.append(Crop(name, harvest.digest_of(picture.jpeg), picture.modality, *times))
    return crops
