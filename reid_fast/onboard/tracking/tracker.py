"""Boxes in, tracks with names out, a frame at a time."""

import time as clock
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes, Color, Modality, Vectors
from reid_fast.data.frames import as_boxes, clip_boxes
from reid_fast.embedder import Embedder
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.tracking.motion import Association, CameraMotion, covered_shares
from reid_fast.onboard.tracking.naming import SIGHTINGS_FOR_A_NAME, name_people
from reid_fast.onboard.tracking.people import People, Person

MAX_BOXES = 2000
HIDDEN, MOSTLY_HIDDEN = 0.15, 0.5  # shares of a box that another covers
REFRESH = 0.5  # seconds between embeddings of a settled track
WAIT, WAIT_HIDDEN = 2, 10  # frames for which a new tracklet may go unreported, in the clear and at most
_MAX_GAP = 5.0  # seconds between frames beyond which motion says nothing
_SLOW = 0.3  # seconds between frames beyond which no track is held back


class Track(NamedTuple):
    id: int  # stays with a person who leaves and returns
    row: int  # of the boxes given
    box: tuple[float, float, float, float]
    name: str | None  # who this is, if that can be claimed
    nearest: str | None  # the closest person in the gallery, which is no claim
    score: float | None  # with `name`, or else with `nearest`


@dataclass
class _Tracklet:
    person: Person | None = None
    due: float = -np.inf  # when to embed it next
    sightings: int = 0  # clear ones, since its person changed
    hidden: int = 0  # frames in a row
    waited: int = 0  # frames without a person
    frame: int = -1  # the last that it was in

    def shows_one_person(self, covered: float, from_the_front: float) -> bool:
        """People who cross soon part again. Those who stay side by side have to be taken as they are."""
        self.hidden = self.hidden + 1 if covered > HIDDEN else 0
        return not self.hidden or (self.hidden > WAIT_HIDDEN and from_the_front <= MOSTLY_HIDDEN)


class Tracker:
    """For one video, from one thread.

    A box that scores under `min_score` may continue a track, but starts none. Someone unseen for `memory` seconds
    is forgotten, and returns with a new id.
    """

    def __init__(
        self, model: Embedder, gallery: Gallery | None = None, min_score: float = 0.5, memory: float = 120.0
    ) -> None:
        if not memory >= 0:
            raise ReidError(f"memory is {memory}. Give 0 or more seconds.")
        self.model, self.gallery, self.min_score, self.memory = model, gallery, min_score, memory
        self.stopwatch = Stopwatch()
        self._camera, self._association, self._people = CameraMotion(), Association(), People()
        self._tracklets: dict[int, _Tracklet] = {}
        self._frame, self._time, self._size = 0, -np.inf, (0, 0)
        self._modality: Modality | None = None
        self._snapshot = gallery.snapshot() if gallery else None
        self._stalled, self._slow = 0, False  # frames in a row with a clear box unreported; whether frames are rare
        if self._snapshot:
            self._require_one_model(self._snapshot.checksum)

    def update(
        self,
        frame: Any,
        boxes: ArrayLike,
        modality: Modality | None = None,
        time: float | None = None,
        scores: ArrayLike | None = None,
        color: Color = "rgb",
        camera_motion: ArrayLike | None = None,
    ) -> list[Track]:
        """The tracks in this frame, in the order of their boxes. Call it for frames without boxes too.

        `frame`, `boxes`, `modality` and `color` are as for `embed_boxes`. `time` is in seconds, and defaults to the
        clock. `camera_motion` is a 2x3 map from the last frame's pixels to this one's, in place of the estimate.
        """
        self.stopwatch.restart()
        frame, modality, color = self.model.checked_frame(frame, modality, color)
        time, given = clock.monotonic() if time is None else time, as_boxes(boxes)
        confidence = np.full(len(given), np.inf) if scores is None else np.asarray(scores, np.float64)
        motion = None if camera_motion is None else np.asarray(camera_motion, np.float64)
        _check(given, confidence, motion, time, self._time)
        rects, inside = clip_boxes(given, *frame.shape[:2])
        rows, clipped = (
            np.flatnonzero(inside),
            np.hstack([rects[:, :2], rects[:, :2] + rects[:, 2:]]).astype(np.float64),
        )
        self._begin(time, modality, frame.shape[:2])

        if motion is None and isinstance(frame, np.ndarray):
            motion = self._camera.update(frame, clipped)
        self.stopwatch.lap("camera motion")

        found = self._association.update(clipped, confidence[rows] >= self.min_score, motion)
        rows, clipped = rows[list(found)], clipped[list(found)]
        tracklets = [self._tracklets.setdefault(key, _Tracklet()) for key in found.values()]
        shares = covered_shares(clipped)
        nearer = clipped[:, 3] >= clipped[:, 3, None]  # whoever stands lower in the picture is in front
        covers = zip(tracklets, *(x.max(axis=1, initial=0).tolist() for x in (shares, shares * nearer)), strict=True)
        clear = np.array([tracklet.shows_one_person(*cover) for tracklet, *cover in covers], bool)
        wanted = [k for k, tracklet in enumerate(tracklets) if self._worth_embedding(tracklet, clear[k])]
        self.stopwatch.lap("association")

        vectors = self.model.embed_boxes(frame, clipped[wanted], modality, color)
        self.stopwatch.lap("embedding")

        sightings = self._identify([tracklets[k] for k in wanted], vectors, clear[wanted], tracklets)
        shown = [k for k, tracklet in enumerate(tracklets) if tracklet.person]
        people, rows = [tracklet.person for tracklet in tracklets if tracklet.person], rows[shown]
        for person in people:
            person.seen = time
        self._stalled = self._stalled + 1 if any(not tracklets[k].person for k in wanted) else 0
        matches = self._name(people, sightings, clipped[shown], modality)
        tracks = [
            Track(person.id, row, tuple(box), *match)
            for person, row, box, match in zip(people, rows.tolist(), given[rows].tolist(), matches, strict=True)
        ]
        self.stopwatch.lap("identities")
        self.stopwatch.end_frame()
        return tracks

    def _begin(self, time: float, modality: Modality, size: Any) -> None:
        if time - self._time > _MAX_GAP or size != self._size:
            self._camera, self._association, self._tracklets = CameraMotion(), Association(), {}
        if modality != self._modality:  # looks in one modality are no yardstick in the other
            self._people.forget_looks()
            for tracklet in self._tracklets.values():
                tracklet.due, tracklet.sightings = -np.inf, 0
        self._slow = time - self._time > _SLOW
        self._frame, self._time, self._size, self._modality = self._frame + 1, time, size, modality
        oldest = self._frame - self._association.frames_kept - 2
        self._tracklets = {key: tracklet for key, tracklet in self._tracklets.items() if tracklet.frame >= oldest}
        held = {tracklet.person for tracklet in self._tracklets.values() if tracklet.person}
        self._people.forget_before(time - self.memory, held)

    def _worth_embedding(self, tracklet: _Tracklet, clear: bool) -> bool:
        """When it is new, as soon as it is clear again after an overlap or a gap, and otherwise now and then."""
        if not clear or tracklet.frame != self._frame - 1:
            tracklet.due = -np.inf
        tracklet.frame = self._frame
        tracklet.waited = 0 if tracklet.person else tracklet.waited + 1
        return self._time >= tracklet.due if clear else tracklet.waited > (0 if self._slow else WAIT_HIDDEN)

    def _identify(
        self, embedded: list[_Tracklet], vectors: Vectors, clear: Any, present: list[_Tracklet]
    ) -> dict[Person, Vectors]:
        """Settle who the embedded tracklets are. Gives the clear sightings."""
        if not embedded:
            return {}
        for tracklet in present:
            if tracklet.person:
                tracklet.person.seen = self._time
        taken = {t.person for t in present if t.person} - {t.person for t in embedded}
        chosen = self._people.assign(vectors, [t.person for t in embedded], taken)
        for tracklet in self._tracklets.values():  # a person is on one tracklet at a time
            if tracklet.frame < self._frame and tracklet.person in chosen:
                tracklet.person = None
        # Someone who moves too fast for any tracklet to last must not be held back for ever.
        patient = not self._slow and self._stalled <= WAIT and self._people.anyone_absent(self._time)
        wait, sightings = WAIT if patient else 0, {}
        for tracklet, person, vector, is_clear in zip(embedded, chosen, vectors, clear, strict=True):
            if person is None and tracklet.waited > wait:  # until then, a better view may show that they have returned
                person = self._people.new()
                person.seen = self._time
            tracklet.sightings = (tracklet.sightings if tracklet.person is person else 0) + is_clear
            tracklet.person = person
            if person and is_clear:
                sightings[person] = vector
                if (
                    tracklet.sightings >= SIGHTINGS_FOR_A_NAME
                    and not 0 < person.evidence.count < SIGHTINGS_FOR_A_NAME - 1
                ):
                    # Each person has their own beat, so that a crowd is not embedded all in one frame.
                    phase = person.id * 0.618
                    tracklet.due = (np.floor(self._time / REFRESH + phase) + 1 - phase) * REFRESH
        if sightings:
            self._people.learn(
                np.array(list(sightings.values())), list(sightings), [t.person for t in present if t.person]
            )
        return sightings

    def _name(
        self, people: list[Person], sightings: dict[Person, Vectors], boxes: Boxes, modality: Modality
    ) -> list[tuple[str | None, str | None, float | None]]:
        if self.gallery is None:
            return [(None, None, None)] * len(people)
        earlier, self._snapshot = self._snapshot, self.gallery.snapshot(self._snapshot)
        if self._snapshot is not earlier:  # someone was enrolled or removed
            self._require_one_model(self._snapshot.checksum)
            for person in self._people.known.values():
                person.match = None
        return name_people(self._snapshot, people, boxes, sightings, modality, self._time)

    def _require_one_model(self, checksum: str) -> None:
        if self.gallery and checksum != self.model.checksum:
            self._snapshot = None
            raise ReidError(
                f"{self.gallery.path} is used with {self.gallery.model.folder}, whose weights are not those of "
                f"{self.model.folder}. Give both the same model."
            )


def _check(boxes: Boxes, scores: Any, motion: Any, time: float, previous: float) -> None:
    if len(boxes) > MAX_BOXES:
        raise ReidError(f"A frame has {len(boxes):,} boxes, and the limit is {MAX_BOXES:,}. Drop the weakest.")
    if scores.shape != (len(boxes),):
        raise ReidError(f"{len(boxes)} boxes came with scores of shape {scores.shape}. Give one score for each.")
    if motion is not None and (motion.shape != (2, 3) or not np.isfinite(motion).all()):
        raise ReidError("camera_motion is not a finite 2x3 matrix. Pass one, or None.")
    if not np.isfinite(time) or time < previous:
        raise ReidError(f"The time went from {previous} to {time}. Pass rising seconds, and a new Tracker per video.")
