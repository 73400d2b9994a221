"""From a tracker's results to tracks that each surely show one person."""

import itertools
from collections.abc import Iterator

import numpy as np

from reid_fast.core.geometry import areas_of, intersections, ious
from reid_fast.core.types import MODALITIES, Boxes, Modality
from reid_fast.onboard.harvest.tracklets import Picture, Tracklet, thinned, with_spans
from reid_fast.onboard.tracking.results import Sighting, Track, View, in_infrared
from reid_fast.onboard.tracking.two_cameras.alignment import Alignment
from reid_fast.onboard.video.outputs import FrameResult

_MIN_CROPS = 4  # of a track
_MAX_SHARED = 0.3  # the share of a box that may lie on the predicted place of somebody who is hidden
_LOST_AFTER = 1.0  # seconds without a sighting, from which a tracklet no longer counts as in view
# The two cameras' tracklets are one person if their boxes coincide so well, at moments so far apart.
_LINK_OVERLAP, _LINK_SECONDS = 0.5, 0.5


class Collector:
    """Gathers crops for some minutes of one recording.

    A wrong label costs training more than a missing one, and training can join tracks again. So a track is cut wherever
    the tracker lost it, found it again by its looks, or may have passed it to someone else.
    """

    def __init__(self) -> None:
        self._tracklets: list[Tracklet] = []  # in the order of their starts
        self._open: dict[Modality, dict[int, Tracklet]] = {modality: {} for modality in MODALITIES}  # by track id
        self._coincided: dict[tuple[Tracklet, Tracklet], tuple[float, float]] = {}  # the first time and the last

    def sees_anyone(self, time: float) -> bool:
        return any(time - tracklet.end < _LOST_AFTER for own in self._open.values() for tracklet in own.values())

    def add(self, result: FrameResult) -> None:
        """Take in one frame, or one moment of two cameras, from a tracker that reports hidden people."""
        for view in result.views.values():
            for (old, new), own in itertools.product(view.merged.items(), self._open.values()):
                if old in own:
                    own[new] = own.pop(old)
        for modality, view in result.views.items():
            is_second_camera = result.pair is not None and modality == "infrared"
            own_tracks = map(in_infrared, result.tracks) if is_second_camera else result.tracks
            hidden = [track.box for track in own_tracks if track.box and track.id not in view.sightings]
            self._continue(result.time, modality, view, np.reshape(hidden, (-1, 4)))
        if result.pair and result.pair.alignment:
            self._compare_cameras(result.time, result.tracks, result.pair.alignment)

    def _continue(self, time: float, modality: Modality, view: View, hidden: Boxes) -> None:
        own = self._open[modality]
        if any(sighting.continuous and track not in own for track, sighting in view.sightings.items()):
            self._cut_parted(time, modality, view)
        for track, sighting in view.sightings.items():
            if track not in own or not sighting.continuous:
                own[track] = Tracklet(modality, time, time)
                self._tracklets.append(own[track])
            own[track].add(time, _checked_against(hidden, sighting), view)

    def _cut_parted(self, time: float, modality: Modality, view: View) -> None:
        """An unbroken track has taken a new id, as it does when the two cameras disagree. Either may be wrong."""
        own = self._open[modality]
        for track in [track for track in own if track not in view.sightings and time - own[track].end < _LOST_AFTER]:
            if all(track in tracklets for tracklets in self._open.values()):
                for tracklets in self._open.values():
                    del tracklets[track]

    def _compare_cameras(self, time: float, tracks: list[Track], alignment: Alignment) -> None:
        """A shared id is not enough: it outlasts a gap, after which either camera may have found someone else."""
        for track in tracks:
            visible, infrared = (self._open[modality].get(track.id) for modality in MODALITIES)
            if not (visible and infrared and track.box and track.infrared_box):
                continue
            are_in_view = time - min(visible.end, infrared.end) < _LOST_AFTER
            overlap = ious(np.array([track.box]), alignment.to_visible([track.infrared_box]))[0, 0]
            if are_in_view and overlap >= _LINK_OVERLAP:
                first, _ = self._coincided.get((visible, infrared), (time, time))
                self._coincided[visible, infrared] = first, time

    def tracks(self) -> Iterator[list[Picture]]:
        """The pictures of each track that has enough of them, in the order in which the tracks began."""
        for tracklets in self._linked():
            pictures = {tracklet: tracklet.pictures() for tracklet in tracklets}
            kept = set()
            for modality in MODALITIES:
                kept.update(thinned([p for own in pictures.values() for p in own if p.modality == modality]))
            if len(kept) >= _MIN_CROPS:
                yield [picture for own in pictures.values() for picture in with_spans([p for p in own if p in kept])]

    def _linked(self) -> list[list[Tracklet]]:
        """The tracklets of each track. One camera's tracklet can so bridge a cut in the other's."""
        group_of = {tracklet: [tracklet] for tracklet in self._tracklets}
        lasted = {pair: last - first for pair, (first, last) in self._coincided.items()}
        for visible, infrared in sorted(lasted, key=lasted.__getitem__, reverse=True):
            first, second = group_of[visible], group_of[infrared]
            can_be_one = not any(a.overlaps(b) for a, b in itertools.product(first, second))  # nor if they are already
            if can_be_one and lasted[visible, infrared] >= _LINK_SECONDS:
                group_of |= dict.fromkeys(first + second, first + second)
        return list({id(group): group for group in group_of.values()}.values())


def _checked_against(hidden: Boxes, sighting: Sighting) -> Sighting:
    """Where two people meet, a detector draws one box. It seems clear, and may show either of them or both."""
    box = np.array([sighting.box])
    is_shared = (intersections(box, hidden) > _MAX_SHARED * areas_of(box)).any()
    return sighting._replace(clear=False) if is_shared else sighting
