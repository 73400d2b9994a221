"""One name for each person, and one person for each name, from all that the two cameras say."""

from collections.abc import Mapping, Sequence

from reid_fast.onboard.tracking.naming import Naming
from reid_fast.onboard.tracking.results import Basis, Track

_STRENGTHS: dict[Basis | None, int] = {
    None: 0,
    "cross-modal match": 1,
    "learnt look": 2,
    "handover": 3,
    "infrared match": 4,
    "visible match": 4,
}


def naming_of(track: Track) -> Naming:
    return Naming(track.name, track.nearest, track.score, track.reason, track.basis)


def is_gallery_match(naming: Naming) -> bool:
    """Whether the name comes from enrolled pictures of the camera's own modality."""
    return naming.basis in ("visible match", "infrared match")


def agreed_namings(people: Mapping[int, Sequence[Naming]]) -> dict[int, Naming]:
    """By id, from each person's namings. Of those that are equally strong, the first counts."""
    agreed = {person: _strongest(namings) for person, namings in people.items()}
    holders: dict[str, int] = {}
    for person in sorted(agreed, key=lambda person: (-_strength(agreed[person]), person)):
        name = agreed[person].name
        if name and holders.setdefault(name, person) != person:
            agreed[person] = refused(agreed[person], "ambiguous")
    return agreed


def _strength(naming: Naming) -> int:
    return _STRENGTHS[naming.basis]


def _strongest(namings: Sequence[Naming]) -> Naming:
    best = max(namings, key=lambda naming: (_strength(naming), naming.score is not None))
    if any(other.name != best.name and _strength(other) == _strength(best) for other in namings):
        return refused(best, "ambiguous")
    # The camera that sees the person as they were enrolled has had a clear look, and does not agree.
    if best.basis == "cross-modal match" and namings[0].reason == "below threshold" and namings[0].nearest != best.name:
        return namings[0]
    return best


def refused(naming: Naming, reason: str) -> Naming:
    return naming._replace(name=None, reason=reason, basis=None)
