"""One of the two cameras: its own tracker, what that last gave, and whether the camera is still running."""

import numpy as np

from reid_fast.core.types import Modality
from reid_fast.onboard.tracking.naming import Naming
from reid_fast.onboard.tracking.results import Track
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.tracking.two_cameras.handover import Handover
from reid_fast.onboard.tracking.two_cameras.history import History
from reid_fast.onboard.tracking.two_cameras.names import is_gallery_match, naming_of, refused

_SILENCE, _MISSED_FRAMES = 0.5, 3  # a camera has stopped once it has missed both so many seconds and so many frames
_FROZEN_SECONDS = 0.5  # for which a box stays the very same only if its picture is frozen


class TrackedCamera:
    """Its ids are its own tracker's, but for those in `merged`.

    Args:
        tracker: One that is given this camera's frames alone.
        modality: The camera's.
    """

    def __init__(self, tracker: Tracker, modality: Modality) -> None:
        self.tracker, self._modality = tracker, modality
        self.history = History()
        self.handover = Handover(tracker.namer, modality, tracker.settings.memory) if tracker.namer else None
        self.tracks: dict[int, Track] = {}  # by id. There are none once the camera has stopped
        self.detected: set[int] = set()  # the tracks that had a box when the detector last ran. The others are hidden
        self.merged: dict[int, int] = {}  # the people's ids that its last frame changed, as in `View`
        self.is_running = False
        self._time: float | None = None  # of its last frame
        self._interval = 0.0  # between its last two frames
        self._silent_since: float | None = None  # the time of the other camera's first frame after this one's last

    def take_in(self, tracks: list[Track], has_boxes: bool) -> None:
        """What the tracker has just given, for a frame on which the detector did or did not run."""
        time, view = self.tracker.time, self.tracker.views[self._modality]
        is_after_outage = self._interval and not self.is_running  # which says nothing of the frame rate
        if self._time is not None and not is_after_outage:
            self._interval = time - self._time
        self._time, self.is_running, self._silent_since = time, True, None
        self.tracks = {track.id: track for track in tracks}
        if has_boxes:
            self.detected = set(view.sightings)
        self.history.add(time, view, self.tracker.last_motion, has_boxes)
        if self.handover:
            for old, new in view.merged.items():
                self.handover.rename_track(old, new)
            self.handover.observe(view.sightings if has_boxes else None, time)
            for track in tracks:
                if track.name and is_gallery_match(naming_of(track)):
                    self.handover.rule_out_others(track.name, track.id)

    def wait(self, others_time: float) -> None:
        """The other camera has given a frame, at this time of its own clock."""
        if self._silent_since is None:
            self._silent_since = others_time
        if others_time - self._silent_since > max(_SILENCE, _MISSED_FRAMES * self._interval):
            self.tracks, self.is_running = {}, False

    def naming_of(self, track: Track) -> Naming:
        """What the gallery says of it. A cross-modal match is too weak for someone who was seen beside that person."""
        is_weak = track.basis == "cross-modal match"
        if is_weak and track.name and self.handover and self.handover.is_ruled_out(track.name, track.id):
            return refused(naming_of(track), "ambiguous")
        return naming_of(track)

    def is_frozen(self, track: int) -> bool:
        """Whether the track's box has stayed the very same, as when a capture card repeats a lost camera's frame."""
        if track not in self.history.latest:
            return False
        boxes = self.history.latest[track].boxes_at(self.history.time - np.linspace(0, _FROZEN_SECONDS, 5))
        return bool((boxes == boxes[0]).all())
