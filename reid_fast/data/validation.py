"""Holding unlinked tracks out of training, by recording or by time, so that no neighbouring frames are on both sides.

The same person may still be on both sides, as another track: nothing in such a set could show that.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from reid_fast.data.dataset import (
    Protocol,
    Sample,
    SeenTogether,
    hash_fraction,
    identities_of,
    modalities_of,
    protocols_among,
)
from reid_fast.data.tracks import MIN_SECONDS_APART, can_be_scored, count_strangers, track_protocols

# Calibration is measured on the held-out tracks, and only those seen together tell it anything. So more than the
# recipe's share is held out until there are this many ordered pairs of them, up to the last of these shares.
_ENOUGH_STRANGERS = 1000
_FEW_STRANGERS = 100  # if whole recordings give fewer, the ends of all are tried too
_SHARES = (0.1, 0.15, 0.2, 0.25, 0.3)
_LEAST_KEPT = 0.5  # of the pictures that the share would leave for training
_MANY_RECORDINGS = 8  # from which one may be held out although no other has its camera

Cuts = Mapping[str | None, float]  # for some recordings, the time from which they are held out


class Division(NamedTuple):
    """Pictures near a cut, and the ends of the tracks that cross one, are on neither side."""

    training: list[Sample]
    validation: list[Sample]


def validation_protocols(validation: Sequence[Sample], together: SeenTogether | None) -> list[Protocol]:
    """How to score the images that a run held out of a set with this `seen_together`."""
    return protocols_among(validation) if together is None else track_protocols(validation, together)


def hold_out_tracks(samples: Sequence[Sample], together: SeenTogether, share: float) -> Division:
    """Hold out whole recordings or, where those show too few strangers, the end of each. Failing both, nothing.

    Args:
        samples: The training split.
        together: Which of its tracks were seen together.
        share: Of the recordings or the tracks, the least to hold out. With 0, nothing is.
    """
    shares = [share, *(larger for larger in _SHARES if larger > share)] if share else []
    ways: tuple[Callable[[Sequence[Sample], float], Cuts], ...] = (_whole_recordings, _ends_of_recordings)
    best, most_strangers = Division(list(samples), []), 0
    for cuts_for in ways:
        for part in shares:
            division = _divide(samples, cuts_for(samples, part))
            strangers = count_strangers(division.validation, together)
            if strangers > most_strangers and _is_usable(division, samples, together, part):
                best, most_strangers = division, strangers
            if most_strangers >= _ENOUGH_STRANGERS:
                break
        if most_strangers >= _FEW_STRANGERS:
            break
    return best


def _whole_recordings(samples: Sequence[Sample], share: float) -> Cuts:
    """A camera's last recording stays in training, which is there to learn that camera."""
    cameras: dict[str, set[int]] = defaultdict(set)
    for sample in samples:
        if sample.recording is not None:
            cameras[sample.recording].add(sample.camera)
    recordings_left = Counter(camera for own in cameras.values() for camera in own)
    cuts: dict[str | None, float] = {}
    for recording in sorted(cameras, key=lambda name: hash_fraction(name, "validation")):
        can_be_spared = len(cameras) >= _MANY_RECORDINGS or all(recordings_left[c] > 1 for c in cameras[recording])
        if can_be_spared and len(cuts) < round(share * len(cameras)):
            cuts[recording] = -math.inf
            recordings_left.subtract(cameras[recording])
    return cuts


def _ends_of_recordings(samples: Sequence[Sample], share: float) -> Cuts:
    """Each is cut where that share of its tracks has yet to begin."""
    starts: dict[str | None, dict[str, float]] = defaultdict(dict)
    for sample in samples:
        if sample.time is not None:
            own = starts[sample.recording]
            own[sample.identity] = min(sample.time, own.get(sample.identity, math.inf))
    counts = {recording: round(share * len(own)) for recording, own in starts.items()}
    return {recording: sorted(starts[recording].values())[-count] for recording, count in counts.items() if count}


def _divide(samples: Sequence[Sample], cuts: Cuts) -> Division:
    def seconds_to_cut(sample: Sample) -> float:
        return cuts.get(sample.recording, math.inf) - (sample.time or 0)

    begin_before_a_cut = {sample.identity for sample in samples if seconds_to_cut(sample) > 0}
    return Division(
        [sample for sample in samples if seconds_to_cut(sample) >= MIN_SECONDS_APART],
        [sample for sample in samples if sample.identity not in begin_before_a_cut],
    )


def _is_usable(division: Division, samples: Sequence[Sample], together: SeenTogether, share: float) -> bool:
    training, validation = division
    keeps_enough = len(training) >= _LEAST_KEPT * (1 - share) * len(samples) and len(identities_of(training)) >= 2
    if not keeps_enough or modalities_of(training) != modalities_of(samples):
        return False
    return can_be_scored(track_protocols(validation, together)[0].trials[0], together)
