"""Two cameras' pictures side by side, each with its own boxes. One person has the same colour and label in both."""

from collections.abc import Mapping

import cv2
import numpy as np

from reid_fast.core.types import MODALITIES, Modality, Pixels, Size
from reid_fast.data.preprocess import for_display
from reid_fast.onboard.tracking.results import Track, in_infrared
from reid_fast.onboard.tracking.two_cameras.alignment import Alignment
from reid_fast.onboard.video.annotation import Annotator

_LIKELY_VISIBLE_HEIGHT = 720


class PairAnnotator:
    """Draws one pair of videos. The first pictures set the size: the lower is enlarged to the other's height."""

    def __init__(self) -> None:
        self._annotators = {modality: Annotator() for modality in MODALITIES}
        self._panels: dict[Modality, Size] = {}

    def draw(
        self,
        pictures: Mapping[Modality, Pixels],
        tracks: list[Track],
        alignment: Alignment | None,
        time: float,
        unix_time: float | None = None,
    ) -> Pixels:
        """The visible picture with the time, and to its right the infrared one with the state of the alignment.

        Args:
            pictures: The latest of each camera that is running, of which there is at least one.
            tracks: Those of this moment.
            alignment: The tracker's.
            time: Seconds since the first frame.
            unix_time: For live sources, when the frames came.
        """
        self._panels = self._panels or _panel_sizes(pictures)
        panels = []
        for modality, size in self._panels.items():
            panel, shown = np.zeros((*size, 3), np.uint8), []
            if modality in pictures:
                scale = _paste(for_display(pictures[modality], "rgb"), panel)
                own = map(in_infrared, tracks) if modality == "infrared" else tracks
                shown = [_scaled(track, scale) for track in own]
            caption = _caption(alignment, len(pictures)) if modality == "infrared" else None
            panels.append(self._annotators[modality].draw(panel, shown, time, unix_time, caption))
        return np.hstack(panels)


def _panel_sizes(pictures: Mapping[Modality, Pixels]) -> dict[Modality, Size]:
    """A camera that has not started gets as much room as the other."""
    shapes = {modality: pictures.get(modality, next(iter(pictures.values()))).shape for modality in MODALITIES}
    height = max(shape[0] for shape in shapes.values())
    if "visible" not in pictures:
        height = max(height, _LIKELY_VISIBLE_HEIGHT)
    return {modality: (height, round(shape[1] * height / shape[0])) for modality, shape in shapes.items()}


def _paste(picture: Pixels, panel: Pixels) -> float:
    """Put the picture into the panel's top left corner, as large as fits, and give its scale."""
    scale = float(np.divide(panel.shape[:2], picture.shape[:2]).min())
    height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
    panel[:height, :width] = cv2.resize(picture, (width, height))
    return scale


def _scaled(track: Track, scale: float) -> Track:
    if track.box is None:
        return track
    x1, y1, x2, y2 = (scale * coordinate for coordinate in track.box)
    return track._replace(box=(x1, y1, x2, y2))


def _caption(alignment: Alignment | None, cameras: int) -> str:
    if cameras == 1:
        return "one camera only"
    if alignment is None:
        return "not aligned"
    return "aligned" if alignment.time_offset is None else f"aligned, offset {alignment.time_offset:+.2f} s"
