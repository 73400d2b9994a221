"""What a data set is, whatever its layout: training samples and test protocols."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from reid_fast.core.types import MODALITIES, Modality

Rule = Literal["market", "sysu", "llcm", "regdb"]

_TEST_SHARE = 0.25  # of the identities, where a set comes with no split


@dataclass(frozen=True)
class Sample:
    path: Path
    identity: str
    modality: Modality
    camera: int


@dataclass(frozen=True)
class Trial:
    query: Sequence[Sample]
    gallery: Sequence[Sample]


@dataclass(frozen=True)
class Protocol:
    """One way to test a model. Its result is the mean over its trials."""

    name: str
    rule: Rule
    trials: Sequence[Trial]


@dataclass(frozen=True)
class Dataset:
    """The first protocol is the headline one; a set with no test images has none."""

    root: Path
    layout: str
    train: Sequence[Sample]
    protocols: Sequence[Protocol]
    splits: int = 1  # RegDB has ten, and each needs a model of its own


def identities_of(samples: Sequence[Sample]) -> list[str]:
    return sorted({sample.identity for sample in samples})


def modalities_of(samples: Sequence[Sample]) -> list[Modality]:
    present = {sample.modality for sample in samples}
    return [modality for modality in MODALITIES if modality in present]


def _lot(name: str, salt: str) -> float:
    """A number from 0 to 1 that depends on nothing but the name."""
    return int.from_bytes(hashlib.sha256(f"{salt}/{name!a}".encode()).digest()[:8], "big") / 2**64


def hold_out(samples: Sequence[Sample], share: float, salt: str) -> tuple[list[Sample], list[Sample]]:
    """Split by identity into (kept, held out), the same way on every machine.

    Ranking takes two identities and so does training, so a set with fewer than four is kept whole.
    """
    names = sorted(identities_of(samples), key=lambda name: _lot(name, salt))
    count = min(max(round(share * len(names)), 2), len(names) - 2) if share and len(names) >= 4 else 0
    held = set(names[:count])
    return [s for s in samples if s.identity not in held], [s for s in samples if s.identity in held]


def split_off_test(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Each identity's own lot decides, so people who were trained on stay out of the test when the set grows."""
    lots = [_lot(name, "test") for name in identities_of(samples)]
    return hold_out(samples, max(sum(lot < _TEST_SHARE for lot in lots), 1) / max(len(lots), 1), "test")


def marked(protocols: Sequence[Protocol], caveat: str) -> list[Protocol]:
    """A caveat goes into the protocols' names, so that it stays with every figure."""
    return [replace(p, name=f"{p.name} ({caveat})") if caveat else p for p in protocols]


def overlap(train: Sequence[Sample], protocols: Sequence[Protocol]) -> str:
    """The caveat for test identities that may have been trained on: their numbering may just start again."""
    tested = {s.identity for p in protocols for s in (*p.trials[0].query, *p.trials[0].gallery)}
    shared = len(tested.intersection(identities_of(train)))
    return f"{shared} of {len(tested)} test identities are also named in training" if shared else ""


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
