"""Frames of either camera in, one track for each person out."""

import math
from collections import defaultdict
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Color, Modality
from reid_fast.embedder import Embedder
from reid_fast.onboard.blas import one_blas_thread
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.tracking.embedders import BoxEmbedder
from reid_fast.onboard.tracking.naming import Naming
from reid_fast.onboard.tracking.results import Track, View
from reid_fast.onboard.tracking.settings import TrackerSettings
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.tracking.two_cameras.alignment import Aligner, Alignment
from reid_fast.onboard.tracking.two_cameras.handover import Handover
from reid_fast.onboard.tracking.two_cameras.history import History, common_time
from reid_fast.onboard.tracking.two_cameras.names import agreed_namings, is_gallery_match, naming_of, refused
from reid_fast.onboard.tracking.two_cameras.people import CameraTrack, Comparison, People, compare

_OTHER: dict[Modality, Modality] = {"visible": "infrared", "infrared": "visible"}
_COMPARISON_INTERVAL = 0.06  # seconds
_SILENCE, _MISSED_FRAMES = 0.5, 3  # a camera has stopped once it has missed both so many seconds and so many frames
_FROZEN_SECONDS = 0.5  # for which a box stays the very same only if its picture is frozen


class _Camera:
    """One camera's own tracker, and what it last gave."""

    def __init__(self, tracker: Tracker, modality: Modality, memory: float) -> None:
        self.tracker = tracker
        self.history = History()
        self.handover = Handover(tracker.namer, modality, memory) if tracker.namer else None
        self.tracks: dict[int, Track] = {}  # by id. There are none once the camera has stopped
        self.merged: dict[int, int] = {}  # the people's ids that its last frame changed, as in `View`
        self.is_running = False
        self.time: float | None = None  # of its last frame
        self.interval = 0.0  # between its last two frames
        self.silent_since: float | None = None  # the time of the other camera's first frame after this one's last

    def naming_of(self, track: Track) -> Naming:
        """What the gallery says of it. A cross-modal match is too weak for someone who was seen beside that person."""
        is_weak = track.basis == "cross-modal match"
        if is_weak and track.name and self.handover and self.handover.is_ruled_out(track.name, track.id):
            return refused(naming_of(track), "ambiguous")
        return naming_of(track)


class TwoCameraTracker:
    """Follows people through a visible and an infrared camera on one mount, from one thread.

    Args:
        model: As for `Tracker`. It embeds both modalities.
        gallery: The people to name, if any. Nothing is written to it.
        settings: For both cameras. The default is `TrackerSettings()`.
        expected_offset: The seconds to add to an infrared time for the visible one, if the true offset may be more than
            15 seconds from 0. It need only be within 15 seconds of that.

    Attributes:
        views: By its modality, the last frame and the vectors of the people in it.
    """

    def __init__(
        self,
        model: Embedder | BoxEmbedder,
        gallery: Gallery | None = None,
        settings: TrackerSettings | None = None,
        expected_offset: float = 0.0,
    ) -> None:
        if not isinstance(expected_offset, Real) or not math.isfinite(expected_offset):
            raise ReidError(f"The expected offset is {expected_offset!r}. Give a number of seconds.")
        if isinstance(model, Embedder) and set(model.modalities) != set(MODALITIES):
            raise ReidError(
                f"{model.folder} knows only {model.modalities[0]} pictures. Two cameras need a model that was trained "
                "on visible and infrared ones, such as starter."
            )
        self.model: Embedder | BoxEmbedder = model
        self.gallery: Gallery | None = gallery
        self.settings: TrackerSettings = settings or TrackerSettings()
        self._expected_offset: float = float(expected_offset)
        self.reset()

    def reset(self) -> None:
        """Forget everyone, what was learnt of them and the alignment, as before another pair of videos."""
        memory = max(self.settings.memory, self.settings.max_gap)
        self._cameras = {
            modality: _Camera(Tracker(self.model, self.gallery, settings=self.settings), modality, self.settings.memory)
            for modality in MODALITIES
        }
        self._histories = self._cameras["visible"].history, self._cameras["infrared"].history
        self._aligner = Aligner(*self._histories, self._expected_offset)
        self._people = People(memory + 1)
        self._compared = -math.inf  # when the two cameras last were
        self._apart: set[tuple[int, int]] = set()  # the visible and infrared tracks that were then two people
        self.stopwatch = Stopwatch()
        self.views: dict[Modality, View] = {}

    @property
    def alignment(self) -> Alignment | None:
        """How the two cameras relate, or None while that is not known. No tracks are joined then."""
        return self._aligner.alignment

    @property
    def best_offset(self) -> float:
        """The time offset by which to interleave two recordings: the one found, or else the one expected."""
        return self._aligner.offset

    def is_running(self, modality: Modality) -> bool:
        """Whether that camera has given a frame lately, so that its boxes are in the tracks."""
        return self._cameras[modality].is_running

    def view_of(self, modality: Modality) -> View:
        """That camera's last frame, with its sightings under the ids that the people have now."""
        camera = self._cameras[modality]
        view = camera.tracker.views[modality]
        ids = {track: self._people.id_of(CameraTrack(modality, track)) for track in view.sightings}
        sightings = {ids[track]: sighting._replace(track=ids[track]) for track, sighting in view.sightings.items()}
        return view._replace(sightings=sightings, merged=camera.merged)

    @one_blas_thread()
    def update(
        self,
        frame: Any,
        boxes: Any,
        modality: Modality,
        time: float | None = None,
        scores: ArrayLike | None = None,
        color: Color = "rgb",
        camera_motion: ArrayLike | None = None,
    ) -> list[Track]:
        """Take one camera's next frame, and give everyone whom either camera sees, in the order of their ids.

        Call it for each frame of each camera, as they come. The two need not take turns, and either may stop.

        Args:
            frame: As for `Tracker.update`.
            boxes: As for `Tracker.update`.
            modality: Which camera the frame is from: "visible" or "infrared".
            time: In seconds, on that camera's own clock. The default is the machine's, which suits live cameras.
            scores: As for `Tracker.update`.
            color: As for `Tracker.update`.
            camera_motion: As for `Tracker.update`, from this camera's last frame.
        """
        if modality not in MODALITIES:
            raise ReidError(f"There is no camera {modality!r}. Say which the frame is from: visible or infrared.")
        camera = self._cameras[modality]
        camera.tracker.stopwatch = self.stopwatch  # one table of stages for both cameras
        tracks = camera.tracker.update(frame, boxes, modality, time, scores, color, camera_motion)
        self._take_in(modality, tracks, has_boxes=boxes is not None)
        self._compare_cameras(camera)
        if self.alignment is None:
            for visible, infrared in self._pairs_in_view():
                self._part(visible, infrared)
        joined = self._joined_tracks()
        self.views = {modality: self.view_of(modality)}
        self.stopwatch.lap("joining")
        self.stopwatch.end_frame()
        return joined

    def _take_in(self, modality: Modality, tracks: list[Track], has_boxes: bool) -> None:
        camera, other = self._cameras[modality], self._cameras[_OTHER[modality]]
        time, view = camera.tracker.time, camera.tracker.views[modality]
        is_after_outage = camera.interval and not camera.is_running  # which says nothing of the frame rate
        if camera.time is not None and not is_after_outage:
            camera.interval = time - camera.time
        camera.time = time
        camera.tracks, camera.is_running, camera.silent_since = {track.id: track for track in tracks}, True, None
        camera.history.add(time, view, camera.tracker.last_motion, has_boxes)
        self._people.see(modality, list(camera.tracks), time)
        camera.merged = {}
        for old, new in view.merged.items():
            if (
                self._people.partner_of(CameraTrack(modality, old)) is None
            ):  # or else the id lives on in the other camera
                ended, kept = (self._people.id_of(CameraTrack(modality, track)) for track in (old, new))
                camera.merged[ended] = kept
            if camera.handover:
                camera.handover.rename_track(old, new)
        if camera.handover:
            camera.handover.observe(view.sightings if has_boxes else None, time)
            for track in tracks:
                if track.name and is_gallery_match(naming_of(track)):
                    camera.handover.rule_out_others(track.name, track.id)
        if other.silent_since is None:
            other.silent_since = time
        if time - other.silent_since > max(_SILENCE, _MISSED_FRAMES * other.interval):
            other.tracks, other.is_running = {}, False

    def _compare_cameras(self, updated: _Camera) -> None:
        time = common_time(*self._histories, self._aligner.offset)
        if not math.isfinite(time) or abs(time - self._compared) < _COMPARISON_INTERVAL:
            return
        self._aligner.follow_zoom()
        alignment, comparison = self.alignment, Comparison([], set(), None)
        if alignment:
            comparison = compare(*self._histories, alignment, self._aligner.offset)
        self._apart = comparison.apart
        for visible, infrared in self._pairs_in_view():
            if (visible.id, infrared.id) in comparison.apart:
                self._part(visible, infrared)
        for tracklets in comparison.certain:
            is_unbroken = [h.latest.get(t.track) is t for h, t in zip(self._histories, tracklets, strict=True)]
            if all(is_unbroken):
                visible, infrared = (
                    CameraTrack("visible", tracklets[0].track),
                    CameraTrack("infrared", tracklets[1].track),
                )
                updated.merged |= self._people.join(visible, infrared)
                self._hand_over(visible, infrared)
                self._hand_over(infrared, visible)
        self._aligner.correct(comparison.certain, comparison.support)
        self._compared = common_time(*self._histories, self._aligner.offset)

    def _pairs_in_view(self) -> list[tuple[CameraTrack, CameraTrack]]:
        """The visible and the infrared track of each person who has both."""
        tracks = (CameraTrack("visible", track) for track in self._cameras["visible"].tracks)
        pairs = ((track, self._people.partner_of(track)) for track in tracks)
        return [
            (track, partner) for track, partner in pairs if partner and partner.id in self._cameras["infrared"].tracks
        ]

    def _part(self, *pair: CameraTrack) -> None:
        """The id stays with a name from the gallery, or else with the track that has been unbroken for longer."""

        def right_to_the_id(track: CameraTrack) -> tuple[bool, float]:
            camera = self._cameras[track.modality]
            tracklet, naming = camera.history.latest.get(track.id), naming_of(camera.tracks[track.id])
            return is_gallery_match(naming), camera.history.time - tracklet.times[0] if tracklet else 0

        self._people.part(max(pair, key=right_to_the_id))

    def _hand_over(self, giver: CameraTrack, receiver: CameraTrack) -> None:
        camera, handover = self._cameras[giver.modality], self._cameras[receiver.modality].handover
        if handover and giver.id in camera.tracks and (naming := camera.naming_of(camera.tracks[giver.id])).name:
            handover.receive(receiver.id, naming)

    def _withdraw_disproved(self, handed_over: dict[CameraTrack, Naming]) -> None:
        """Take back each name that the other camera now matches with someone who is elsewhere."""
        for modality, camera in self._cameras.items():
            matches = {track.name: track.id for track in camera.tracks.values() if is_gallery_match(naming_of(track))}
            for holder, naming in list(handed_over.items()):
                matched = matches.get(naming.name)
                if matched is None or holder == (modality, matched) or self._is_frozen(CameraTrack(modality, matched)):
                    continue
                pair = (matched, holder.id) if modality == "visible" else (holder.id, matched)
                handover = self._cameras[holder.modality].handover
                if handover and naming.name and (holder.modality == modality or pair in self._apart):
                    handover.withdraw(naming.name, holder.id)
                    del handed_over[holder]

    def _is_frozen(self, track: CameraTrack) -> bool:
        history = self._cameras[track.modality].history
        if track.id not in history.latest:
            return False
        boxes = history.latest[track.id].boxes_at(history.time - np.linspace(0, _FROZEN_SECONDS, 5))
        return bool((boxes == boxes[0]).all())

    def _joined_tracks(self) -> list[Track]:
        handed_over = {
            CameraTrack(modality, track): naming
            for modality, camera in self._cameras.items()
            for track, naming in (camera.handover.namings() if camera.handover else {}).items()
            if track in camera.tracks and not _is_hidden(camera.tracks[track])
        }
        self._withdraw_disproved(handed_over)
        people: dict[int, dict[Modality, Track]] = defaultdict(dict)
        namings: dict[int, list[Naming]] = defaultdict(list)
        for modality in self._by_likeness_to_the_gallery():
            for track in self._cameras[modality].tracks.values():
                key = CameraTrack(modality, track.id)
                person = self._people.id_of(key)
                people[person][modality] = track
                namings[person] += [
                    self._cameras[modality].naming_of(track),
                    *([handed_over[key]] if key in handed_over else []),
                ]
        agreed = agreed_namings(namings)
        return [_joined(person, people[person], agreed[person]) for person in sorted(people)]

    def _by_likeness_to_the_gallery(self) -> list[Modality]:
        """The cameras, beginning with one in whose modality people are enrolled, as its scores say more."""
        namer = self._cameras["visible"].tracker.namer
        return sorted(MODALITIES, key=lambda modality: bool(namer and not namer.has_enrolled(modality)))


def _is_hidden(track: Track) -> bool:
    return track.predicted and track.reason == "hidden"


def _joined(person: int, tracks: dict[Modality, Track], naming: Naming) -> Track:
    """One camera's guess at a hidden person's place is left out where the other sees them."""
    shown = {modality: track for modality, track in tracks.items() if not _is_hidden(track)} or tracks
    joined = Track(person, None, None, predicted=all(track.predicted for track in shown.values()), **naming._asdict())
    if visible := shown.get("visible"):
        joined = joined._replace(box=visible.box, row=visible.row, confidence=visible.confidence)
    if infrared := shown.get("infrared"):
        joined = joined._replace(
            infrared_box=infrared.box, infrared_row=infrared.row, infrared_confidence=infrared.confidence
        )
    return joined
