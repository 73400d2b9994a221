"""A harvest's folder: the tracks that `harvest` cut from footage, and what it knows of each picture.

    harvest.json                 the recordings, and how much of each has been read
    train/<track>/*.jpg          the user may move, merge, rename and delete any of these
    test/<track>/*.jpg
    index/<recording>.<n>.json   when and by which camera each picture was taken, for one part of a recording
    sheets/*.jpg

The folders alone say who is who. The index describes pictures and not folders, so it stays true when they are moved.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from reid_fast.core.files import read_metadata
from reid_fast.core.types import Modality

FORMAT = 1
METADATA, INDEX, SHEETS = "harvest.json", "index", "sheets"
Split = Literal["train", "test"]
SPLITS: tuple[Split, ...] = ("train", "test")

_REMEDY = "Restore it from a copy, or harvest into a new folder."
_DIGITS = 16  # of a picture's SHA-256


class Recording(msgspec.Struct):
    """One video, or one pair of videos. Its times are seconds, on the visible camera's clock if it is a pair."""

    name: str
    sources: dict[Modality, str]  # a fingerprint of each video, by which it is known again under any name
    camera: str | None  # as the user named it. Without a name, the recording has a camera of its own
    split: Split  # where its new tracks are put
    harvested: list[tuple[float, float]] = []  # the stretches of time that have been read, in order
    length: float | None = None  # the last frame's time, once that has been reached
    offset: float = 0.0  # to add to a pair's infrared time for the visible one
    parts: int = 0
    tracks: int = 0  # how many have been numbered


class HarvestMetadata(msgspec.Struct):
    """The contents of harvest.json."""

    format: int
    recordings: list[Recording]


class Crop(msgspec.Struct, frozen=True, array_like=True):
    """One picture. It stands for its person from `start` to `end`, which is halfway to their track's next pictures."""

    name: str  # of its file, without the suffix
    digest: str  # of its bytes, by which it is found again if it is renamed
    modality: Modality
    time: float
    start: float
    end: float


class Part(msgspec.Struct):
    """A file of the index."""

    format: int
    crops: list[Crop]


def is_harvest(folder: Path) -> bool:
    return (folder / METADATA).is_file()


def read_harvest_metadata(folder: Path) -> HarvestMetadata:
    return read_metadata(folder / METADATA, HarvestMetadata, FORMAT, _REMEDY)


def part_file(recording: Recording, number: int) -> Path:
    """Relative to the harvest's folder. Parts are numbered from 1."""
    return Path(INDEX, f"{recording.name}.{number}.json")


def crops_of(recording: Recording, folder: Path) -> Iterator[Crop]:
    """Every picture that was written for a recording of the harvest in `folder`, even if it has been deleted since."""
    for number in range(1, recording.parts + 1):
        yield from read_metadata(folder / part_file(recording, number), Part, FORMAT, _REMEDY).crops


def digest_of(picture: bytes) -> str:
    return hashlib.sha256(picture).hexdigest()[:_DIGITS]
