"""Data sets whose identities are unlinked tracks. Tracks seen together are different people; any others may be one."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.types import MODALITIES
from reid_fast.data.dataset import (
    Dataset,
    Protocol,
    Sample,
    SeenTogether,
    Trial,
    identities_of,
    overlap_caveat,
    protocols_among,
    with_caveat,
)

MIN_SECONDS_APART = 2.0  # closer pictures of one track are too alike to count as a match
_CAVEAT = "model-labelled tracks, against those seen with them"


class Stretch(NamedTuple):
    """The seconds of a recording in which one camera saw a track."""

    track: str
    recording: str
    camera: int
    start: float
    end: float


def seen_together_in(stretches: Iterable[Stretch]) -> SeenTogether:
    """The tracks that one camera saw at one time. Two cameras may well see one person at once, as two tracks."""
    by_video = defaultdict(list)
    for stretch in stretches:
        by_video[stretch.recording, stretch.camera].append(stretch)
    others = defaultdict(set)
    for video in by_video.values():
        in_view: list[tuple[float, str]] = []  # a heap of ends and tracks
        for track, _, _, start, end in sorted(video, key=lambda stretch: (stretch.start, stretch.end)):
            while in_view and in_view[0][0] <= start:
                heapq.heappop(in_view)
            for _, other in in_view:
                others[track].add(other)
                others[other].add(track)
            heapq.heappush(in_view, (end, track))
    return {track: frozenset(seen - {track}) for track, seen in others.items() if seen != {track}}


def from_tracks(root: Path, layout: str, splits: Mapping[str, Sequence[Sample]], together: SeenTogether) -> Dataset:
    """The data set of a user's tracks.

    Args:
        root: Where they were found.
        layout: The name of their layout.
        splits: The images under `train` and `test`. Either may be absent.
        together: Which of the tracks were seen together.
    """
    train, test = splits.get("train", []), splits.get("test", [])
    protocols = with_caveat(track_protocols(test, together), overlap_caveat(train, test))
    divided = ({sample.recording for sample in train} & {sample.recording for sample in test}) - {None}
    protocols = with_caveat(protocols, f"{len(divided)} of its recordings also in training" if divided else "")
    return Dataset(root, layout, train, protocols, seen_together=together)


def track_protocols(samples: Sequence[Sample], together: SeenTogether) -> list[Protocol]:
    """The protocols that these tracks can be scored on: across the modalities, and then within each.

    If there are none, those that cannot be scored are given, so that the images are still listed.
    """
    by_modality = [[sample for sample in samples if sample.modality == modality] for modality in MODALITIES]
    protocols = protocols_among(samples)
    if all(by_modality):
        protocols += [protocol for images in by_modality for protocol in protocols_among(images)]
    # Cameras do not matter here, and the rule of regdb looks at none.
    protocols = with_caveat([Protocol(p.name, "regdb", p.trials, together) for p in protocols], _CAVEAT)
    return [protocol for protocol in protocols if can_be_scored(protocol.trials[0], together)] or protocols


def can_be_scored(trial: Trial, together: SeenTogether) -> bool:
    """Whether any query has both a match and a known stranger in the gallery."""
    galleries = defaultdict(list)
    for sample in trial.gallery:
        galleries[sample.identity].append(sample)
    with_strangers = {track for track in galleries if not galleries.keys().isdisjoint(together.get(track, ()))}
    queries = (query for query in trial.query if query.identity in with_strangers)
    return any(are_apart(query, match) for query in queries for match in galleries[query.identity])


def are_apart(first: Sample, second: Sample) -> bool:
    """Whether two pictures of one track are known to be far enough apart in time to count as a match."""
    if first.recording != second.recording:
        return True
    return first.time is not None and second.time is not None and abs(first.time - second.time) >= MIN_SECONDS_APART


def count_strangers(samples: Sequence[Sample], together: SeenTogether) -> int:
    """How many ordered pairs of these images' tracks are known to be two people."""
    tracks = set(identities_of(samples))
    return sum(len(tracks.intersection(together.get(track, ()))) for track in tracks)
