"""Which tracks may claim a name from the gallery."""

from collections.abc import Mapping, Sequence

import numpy as np

from reid_fast.core.types import Boxes, Modality, Vectors
from reid_fast.onboard.gallery.snapshot import Match, Snapshot
from reid_fast.onboard.tracking.people import Person

SIGHTINGS_FOR_A_NAME = 3
_NAME_LASTS = 2.0  # seconds without a clear sighting
_NARROWEST = 1 / 6  # of a box's height: less is a sliver at the frame's edge

Naming = tuple[str | None, str | None, float | None]  # the name claimed, the nearest name, and the score


def name_people(
    gallery: Snapshot,
    people: Sequence[Person],
    boxes: Boxes,
    sightings: Mapping[Person, Vectors],
    modality: Modality,
    time: float,
) -> list[Naming]:
    """A name goes to the track that scores highest for it. The others do not get their second choice."""
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    lowest = gallery.calibration.min_height.get(modality, 0) if gallery.calibration else 0
    large = ((heights >= lowest) & (widths >= _NARROWEST * heights)).tolist()
    for person, is_large in zip(people, large, strict=True):
        if is_large and person in sightings:
            person.evidence.add(sightings[person])
            person.sighted, person.match = time, None
        elif person.evidence.count and time - person.sighted > _NAME_LASTS:
            person.forget_name()
    # The mean vector is not scaled to unit length, so its score is the mean of single pictures', as calibrated.
    if asking := [person for person in people if person.evidence.count and not person.match]:
        queries = np.array([person.evidence.value for person in asking], np.float32)
        for person, matches in zip(asking, gallery.search(queries, modality, k=1), strict=True):
            person.match = matches[0] if matches else None

    claims: dict[str, tuple[Person, Match]] = {}
    for person, is_large in zip(people, large, strict=True):
        if (match := person.match) and match.accepted and is_large and person.evidence.count >= SIGHTINGS_FOR_A_NAME:
            rival = claims.get(match.name)
            claims[match.name] = rival if rival and rival[1].score >= match.score else (person, match)
    named = {person: name for name, (person, _) in claims.items()}
    return [(named.get(p), p.match.name, p.match.score) if p.match else (None, None, None) for p in people]
