"""`found` and `lost`: the moments at which an enrolled person is first named, and is gone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from reid_fast.onboard.tracking.results import Basis, Box, Track

_LOST_AFTER = 2.0  # seconds out of sight, so that walking behind a tree is no event
# A name comes and goes as its person turns or passes others. While their track goes on, it gets this many seconds.
_UNNAMED_FOR = 10.0


class Event(NamedTuple):
    """News of an enrolled person. It describes the first frame that named them if `found`, and the last if `lost`."""

    event: Literal["found", "lost"]
    name: str
    track: int  # its id
    time: float
    box: Box | None
    infrared_box: Box | None
    score: float | None
    basis: Basis | None

    def as_json(self) -> dict[str, Any]:
        """The fields, rounded as those of a track are."""
        return self._asdict() | {
            "time": round(self.time, 4),
            "box": self.box and [round(value, 2) for value in self.box],
            "infrared_box": self.infrared_box and [round(value, 2) for value in self.infrared_box],
            "score": self.score and round(self.score, 4),
        }


@dataclass
class _Found:
    """Someone who has been found, and not lost since."""

    track: Track  # in the last frame that named them
    named: float  # that frame's time
    followed: float  # when that track was last reported, with the name or with none


class Events:
    """Turns the names in each frame into events. For each name, `found` and `lost` take turns."""

    def __init__(self) -> None:
        self._found: dict[str, _Found] = {}

    def update(self, time: float, tracks: Sequence[Track]) -> list[Event]:
        """The events that this frame brings, which are usually none. Call it for frames without tracks too.

        Args:
            time: The frame's, in seconds.
            tracks: What the tracker gave for it.
        """
        newly_found = []
        for track in tracks:
            if track.name is not None:
                if track.name not in self._found:
                    newly_found.append(_event("found", track.name, track, time))
                self._found[track.name] = _Found(track, time, time)

        unnamed_ids = {track.id for track in tracks if track.name is None}
        gone = []
        for name, found in self._found.items():
            if found.track.id in unnamed_ids:
                found.followed = time
            if time - found.followed > _LOST_AFTER or time - found.named > _UNNAMED_FOR:
                gone.append(name)
        return self._lose(gone) + newly_found

    def finish(self) -> list[Event]:
        """`lost` for everyone who is still found. Call it when the video ends; another may follow."""
        return self._lose(list(self._found))

    def _lose(self, names: list[str]) -> list[Event]:
        last = [self._found.pop(name) for name in names]
        return [_event("lost", name, found.track, found.named) for name, found in zip(names, last, strict=True)]


def _event(event: Literal["found", "lost"], name: str, track: Track, time: float) -> Event:
    return Event(event, name, track.id, time, track.box, track.infrared_box, track.score, track.basis)
