"""Which tracks may claim a name from the gallery."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors
from reid_fast.embedder import Embedder
from reid_fast.onboard.gallery.gallery import Gallery

SIGHTINGS_FOR_A_NAME = 3
_NAME_LASTS = 2.0  # seconds without a clear sighting
_NARROWEST = 1 / 6  # of a box's height: less is a sliver at the frame's edge
_SIGHTINGS_AVERAGED = 10
_MAX_OCCLUSION = 0.5


class Sighting(NamedTuple):
    """One track in one frame."""

    track: int  # its id
    box: tuple[float, float, float, float]  # x1, y1, x2, y2, clipped to the frame
    vector: Vectors | None  # None on a predicted frame, or where the box was not embedded
    occlusion: float  # the share of the box that people in front cover, 0 to 1
    continuous: bool  # False after the track was lost or re-linked, or if it may have passed to another person


class Naming(NamedTuple):
    """What the gallery says of one track in one frame."""

    name: str | None  # who this is, if that can be claimed
    nearest: str | None  # the closest person in the gallery, which is no claim
    score: float | None  # the similarity to `nearest`
    reason: str | None  # why there is no name


@dataclass
class _Evidence:
    mean: Vectors
    count: int
    time: float  # of the last clear sighting


class Namer:
    """Gives the tracks of one video their names from a gallery.

    Args:
        gallery: The enrolled people. Changes to it show from the next frame.
        model: The model that embeds the sightings. It must have the weights that the gallery is used with.
    """

    def __init__(self, gallery: Gallery, model: Embedder) -> None:
        self._gallery, self._model = gallery, model
        self._snapshot = gallery.snapshot()
        self._require_same_weights()
        self.reset()

    def reset(self) -> None:
        """Forget every track, as before another video."""
        self._evidence: dict[int, _Evidence] = {}
        self._modality: Modality | None = None

    def update(self, sightings: Sequence[Sighting], modality: Modality, time: float) -> list[Naming]:
        """Name the tracks of one frame, in the order given. Call it once for each frame.

        Args:
            sightings: Every track in the frame.
            modality: The frame's.
            time: The frame's, in seconds.
        """
        self._snapshot = self._gallery.snapshot(self._snapshot)
        self._require_same_weights()
        if modality != self._modality:
            self._evidence, self._modality = {}, modality
        self._evidence = {track: e for track, e in self._evidence.items() if time - e.time <= _NAME_LASTS}
        calibration = self._snapshot.calibration
        min_height = calibration.min_height.get(modality, 0) if calibration else 0
        namings = [self._name(sighting, min_height, modality, time) for sighting in sightings]
        taken = set()
        for row in sorted(range(len(namings)), key=lambda row: -(namings[row].score or 0)):
            if namings[row].name in taken:
                namings[row] = namings[row]._replace(name=None, reason="name taken")
            elif namings[row].name:
                taken.add(namings[row].name)
        return namings

    def _name(self, sighting: Sighting, min_height: int, modality: Modality, time: float) -> Naming:
        x1, y1, x2, y2 = sighting.box
        large = y2 - y1 >= min_height and x2 - x1 >= _NARROWEST * (y2 - y1)
        if not sighting.continuous:
            self._evidence.pop(sighting.track, None)
        if sighting.vector is not None and large and sighting.occlusion <= _MAX_OCCLUSION:
            seen = self._evidence.setdefault(sighting.track, _Evidence(sighting.vector, 0, time))
            seen.count, seen.time = seen.count + 1, time
            seen.mean = seen.mean + (sighting.vector - seen.mean) / min(seen.count, _SIGHTINGS_AVERAGED)
        evidence = self._evidence.get(sighting.track)
        query = evidence.mean if evidence else sighting.vector
        matches = [] if query is None else self._snapshot.search(query[None], modality, k=1)[0]
        if not matches:
            return Naming(None, None, None, "too few sightings" if query is None else "nobody enrolled")
        match, reason = matches[0], None
        if not large:
            reason = "too small"
        elif self._snapshot.calibration is None:
            reason = "no threshold"
        elif evidence is None or evidence.count < SIGHTINGS_FOR_A_NAME:
            reason = "too few sightings"
        elif not match.accepted:
            reason = "below threshold"
        return Naming(None if reason else match.name, match.name, match.score, reason)

    def _require_same_weights(self) -> None:
        if self._snapshot.checksum != self._model.checksum:
            raise ReidError(
                f"{self._gallery.path} is used with {self._gallery.model.folder}, whose weights are not those of "
                f"{self._model.folder}. Give both the same model."
            )
