"""Frames of either camera in, one track for each person out."""

import math
from collections import defaultdict
from numbers import Real
from typing import Any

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
from reid_fast.onboard.tracking.two_cameras.history import common_time
from reid_fast.onboard.tracking.two_cameras.names import agreed_namings, is_gallery_match, naming_of
from reid_fast.onboard.tracking.two_cameras.people import CameraTrack, Comparison, People, compare
from reid_fast.onboard.tracking.two_cameras.tracked_camera import TrackedCamera

_OTHER: dict[Modality, Modality] = {"visible": "infrared", "infrared": "visible"}
_COMPARISON_INTERVAL = 0.06  # seconds


class TwoCameraTracker:
    """Follows people through a visible and an infrared camera on one mount, from one thread.

    Args:
        model: As for `Tracker`. It embeds both modalities.
        gallery: The people to name, if any. Nothing is written to it.
        settings: For both cameras. The default is `TrackerSettings()`.
        expected_offset: The seconds to add to an infrared time for the visible one, if the true offset may be more than
            `MAX_OFFSET` (15 seconds) from 0. It need only be that close to the true one.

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
        if isinstance(model, Embedder) and set(model.unadapted.modalities) != set(MODALITIES):
            raise ReidError(
                f"{model.folder} knows only {model.modalities[0]} pictures. Two cameras need a model that was trained "
                "on visible and infrared ones, such as starter."
            )
        if isinstance(model, Embedder):
            for modality in MODALITIES:
                model.modality_of([], modality)  # refuses one that an adapted model lacks
        self.model: Embedder | BoxEmbedder = model
        self.gallery: Gallery | None = gallery
        self.settings: TrackerSettings = settings or TrackerSettings()
        self._expected_offset: float = float(expected_offset)
        self.reset()

    def reset(self) -> None:
        """Forget everyone, what was learnt of them and the alignment, as before another pair of videos."""
        self._cameras = {
            modality: TrackedCamera(Tracker(self.model, self.gallery, settings=self.settings), modality)
            for modality in MODALITIES
        }
        self._histories = self._cameras["visible"].history, self._cameras["infrared"].history
        self._aligner = Aligner(*self._histories, self._expected_offset)
        self._people = People(max(self.settings.memory, self.settings.max_gap) + 1)  # outlasts the cameras' tracks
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
        camera.take_in(tracks, has_boxes=boxes is not None)
        self._cameras[_OTHER[modality]].wait(camera.tracker.time)
        self._give_ids(modality)
        self._compare_cameras(camera)
        if self.alignment is None:
            for visible, infrared in self._pairs_in_view():
                self._part(visible, infrared)
        joined = self._joined_tracks()
        self.views = {modality: self.view_of(modality)}
        self.stopwatch.lap("joining")
        self.stopwatch.end_frame()
        return joined

    def _give_ids(self, modality: Modality) -> None:
        """To the people in the frame that this camera has just been given."""
        camera = self._cameras[modality]
        self._people.see(modality, list(camera.tracks), camera.tracker.time)
        camera.merged = {}
        for old, new in camera.tracker.views[modality].merged.items():
            ended, kept = CameraTrack(modality, old), CameraTrack(modality, new)
            lives_on_in_other_camera = self._people.partner_of(ended) is not None
            if not lives_on_in_other_camera:
                camera.merged[self._people.id_of(ended)] = self._people.id_of(kept)

    def _compare_cameras(self, updated: TrackedCamera) -> None:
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
        for first, second in comparison.certain:
            # The camera that is ahead may know by now that the track went on to someone else.
            if self._histories[0].is_unbroken(first) and self._histories[1].is_unbroken(second):
                visible, infrared = CameraTrack("visible", first.track), CameraTrack("infrared", second.track)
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
                if matched is None or holder == (modality, matched) or camera.is_frozen(matched):
                    continue
                pair = (matched, holder.id) if modality == "visible" else (holder.id, matched)
                handover = self._cameras[holder.modality].handover
                if handover and naming.name and (holder.modality == modality or pair in self._apart):
                    handover.withdraw(naming.name, holder.id)
                    del handed_over[holder]

    def _joined_tracks(self) -> list[Track]:
        handed_over = {
            CameraTrack(modality, track): naming
            for modality, camera in self._cameras.items()
            for track, naming in (camera.handover.namings() if camera.handover else {}).items()
            if track in camera.tracks
        }
        self._withdraw_disproved(handed_over)
        people: dict[int, dict[Modality, Track]] = defaultdict(dict)
        namings: dict[int, list[Naming]] = defaultdict(list)
        for modality in self._by_likeness_to_the_gallery():
            for track in self._cameras[modality].tracks.values():
                key = CameraTrack(modality, track.id)
                person = self._people.id_of(key)
                people[person][modality] = track
                namings[person].append(self._cameras[modality].naming_of(track))
                if key in handed_over:
                    namings[person].append(handed_over[key])
        agreed = agreed_namings(namings)
        return [_joined(person, self._shown(people[person]), agreed[person]) for person in sorted(people)]

    def _shown(self, tracks: dict[Modality, Track]) -> dict[Modality, Track]:
        """One camera's guess at a hidden person's place is left out where the other sees them."""
        seen = {modality: track for modality, track in tracks.items() if track.id in self._cameras[modality].detected}
        return seen or tracks

    def _by_likeness_to_the_gallery(self) -> list[Modality]:
        """The cameras, beginning with one in whose modality people are enrolled, as its scores say more."""
        namer = self._cameras["visible"].tracker.namer
        return sorted(MODALITIES, key=lambda modality: bool(namer and not namer.has_enrolled(modality)))


def _joined(person: int, shown: dict[Modality, Track], naming: Naming) -> Track:
    joined = Track(person, None, None, predicted=all(track.predicted for track in shown.values()), **naming._asdict())
    if visible := shown.get("visible"):
        joined = joined._replace(box=visible.box, row=visible.row, confidence=visible.confidence)
    if infrared := shown.get("infrared"):
        joined = joined._replace(
            infrared_box=infrared.box, infrared_row=infrared.row, infrared_confidence=infrared.confidence
        )
    return joined
