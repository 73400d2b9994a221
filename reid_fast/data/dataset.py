"""What a data set is, whatever its layout: training samples and test protocols."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Modality

Rule = Literal["market", "sysu", "llcm", "regdb"]
SPLITS = ("train", "test", "query", "gallery")
# For each track, the tracks that are known to show somebody else. It holds both ways, and a track may have no entry.
SeenTogether = Mapping[str, frozenset[str]]

_TEST_SHARE = 0.25  # of the identities, where a set comes with no split


@dataclass(frozen=True)
class Sample:
    """One image of one person.

    Args:
        path: The file.
        identity: The person's label.
        modality: `visible` or `infrared`.
        camera: A number for its camera. Where cameras are unknown, each image has its own.
        recording: For a track's image, the video or the pair of videos that it was cut from.
        time: In that recording, in seconds.
    """

    path: Path
    identity: str
    modality: Modality
    camera: int
    recording: str | None = None
    time: float | None = None


@dataclass(frozen=True)
class Trial:
    """One ranking test: each image in `query` ranks the images in `gallery`."""

    query: Sequence[Sample]
    gallery: Sequence[Sample]


@dataclass(frozen=True)
class Protocol:
    """One way to test a model. Its result is the mean over its trials.

    Args:
        name: Shown beside its figures.
        rule: Which gallery images each query's ranking leaves out, as for `rank_metrics`.
        trials: Several where the gallery is drawn at random.
        seen_together: For unlinked tracks. A query then ranks only its own track and those that were seen with it.
    """

    name: str
    rule: Rule
    trials: Sequence[Trial]
    seen_together: SeenTogether | None = None


@dataclass(frozen=True)
class Dataset:
    """A data set as it was read.

    Args:
        root: The folder in which it was found.
        layout: The name of its layout.
        train: The training images.
        protocols: The ways to test on it, with the headline one first. A set with no test images has none.
        splits: How many divisions into training and test it comes with. RegDB has ten, each for a model of its own.
        seen_together: None if every identity is another person. Otherwise the identities are unlinked tracks, and any
            two may be one person unless they were seen together.
        list_file: The CSV file that lists it, if one does. `root` is then that file's folder.
    """

    root: Path
    layout: str
    train: Sequence[Sample]
    protocols: Sequence[Protocol]
    splits: int = 1
    seen_together: SeenTogether | None = None
    list_file: Path | None = None


def identities_of(samples: Sequence[Sample]) -> list[str]:
    return sorted({sample.identity for sample in samples})


def modalities_of(samples: Sequence[Sample]) -> list[Modality]:
    present = {sample.modality for sample in samples}
    return [modality for modality in MODALITIES if modality in present]


def hash_fraction(name: str, salt: str) -> float:
    """A number from 0 to 1 that depends on nothing but the name."""
    return int.from_bytes(hashlib.sha256(f"{salt}/{name!a}".encode()).digest()[:8], "big") / 2**64


def hold_out(samples: Sequence[Sample], share: float, salt: str) -> tuple[list[Sample], list[Sample]]:
    """Split by identity into (kept, held out), the same way on every machine.

    Ranking takes two identities and so does training, so a set with fewer than four is kept whole.

    Args:
        samples: The images to split.
        share: Of the identities, to hold out.
        salt: Hashed with each name, so that splits for different purposes are independent.
    """
    names = sorted(identities_of(samples), key=lambda name: hash_fraction(name, salt))
    if not share or len(names) < 4:
        return list(samples), []
    count = min(max(round(share * len(names)), 2), len(names) - 2)
    held = set(names[:count])
    return [s for s in samples if s.identity not in held], [s for s in samples if s.identity in held]


def _split_off_test(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Split into (train, test) by each name's hash, so that nobody who was trained on is tested once the set grows."""
    names = identities_of(samples)
    tested = sum(hash_fraction(name, "test") < _TEST_SHARE for name in names)
    return hold_out(samples, max(tested, 1) / max(len(names), 1), "test")


def from_splits(root: Path, layout: str, splits: Mapping[str | None, Sequence[Sample]]) -> Dataset:
    """The data set of a user's own images.

    Args:
        root: Where they were found.
        layout: The name of their layout.
        splits: The images under any of the names in `SPLITS`; or all under None, to have a test split made.
    """
    train, test, query, gallery = (splits.get(name, []) for name in SPLITS)
    if None in splits:
        train, test = _split_off_test(splits[None])
    if test and (query or gallery):
        raise ReidError(f"{root} mixes the split test with query and gallery. Use either one or the other two.")
    if query or gallery:
        protocols = [Protocol("listed queries", "market", [Trial(query, gallery)])]
    else:
        protocols = protocols_among(test)
    return Dataset(root, layout, train, with_caveat(protocols, overlap_caveat(train, [*test, *query, *gallery])))


def overlap_caveat(train: Sequence[Sample], test: Sequence[Sample]) -> str:
    """Empty unless the splits share names. That is a caveat and not an error, as numbering may just start again."""
    tested = set(identities_of(test))
    shared = len(tested.intersection(identities_of(train)))
    return f"{shared} of {len(tested)} test identities are also named in training" if shared else ""


def with_caveat(protocols: Sequence[Protocol], caveat: str) -> list[Protocol]:
    """The protocols with a caveat, if there is one, in their names, so that it stays with every figure."""
    return [replace(p, name=f"{p.name} ({caveat})") if caveat else p for p in protocols]


def protocols_among(samples: Sequence[Sample]) -> list[Protocol]:
    """The protocols for images that come with no query and gallery lists."""
    if not samples:
        return []
    visible, infrared = ([s for s in samples if s.modality == modality] for modality in MODALITIES)
    if visible and infrared:
        return [
            Protocol("infrared to visible", "regdb", [Trial(infrared, visible)]),
            Protocol("visible to infrared", "regdb", [Trial(visible, infrared)]),
        ]
    return [Protocol(f"{samples[0].modality}, each image against the rest", "market", [Trial(samples, samples)])]
