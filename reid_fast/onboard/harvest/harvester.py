"""Taking the frame loop's results for one recording, and writing them to the harvest in parts."""

import math
from collections.abc import Callable

from reid_fast.core.types import Pixels
from reid_fast.formats.harvest import Recording
from reid_fast.onboard.harvest.collector import Collector
from reid_fast.onboard.harvest.folder import HarvestFolder
from reid_fast.onboard.video.outputs import FrameResult

# A part ends once nobody is in view, so that it cuts no track. Its longest time bounds the memory, and a kill's cost.
_SHORTEST_PART, _LONGEST_PART = 20.0, 120.0  # seconds of video
_SHORTEST_STRETCH = 1.0  # seconds, below which there is no track to be had


def unharvested(recording: Recording, start: float, end: float) -> list[tuple[float, float]]:
    """The stretches between these times that have yet to be read. The last may end at infinity."""
    stretches = []
    beyond_the_video = [] if recording.length is None else [(recording.length, math.inf)]
    for first, last in (*recording.harvested, *beyond_the_video, (math.inf, math.inf)):
        if min(first, end) - start >= _SHORTEST_STRETCH:
            stretches.append((start, min(first, end)))
        start = max(start, last)
    return stretches


class Harvester:
    """A `Sink` for one stretch of one recording.

    Args:
        folder: The harvest.
        recording: From that. It is kept up to date.
        has_failed: Whether one of two cameras has. The other alone would leave a gap that no later run fills.

    Attributes:
        was_aligned: Whether two cameras ever were.
    """

    wants_pictures = False

    def __init__(
        self, folder: HarvestFolder, recording: Recording, has_failed: Callable[[], bool] = lambda: False
    ) -> None:
        self._folder, self._recording, self._has_failed = folder, recording, has_failed
        self._collector = Collector()
        self._part_start: float | None = None
        self._time = 0.0  # of the last frame
        self.was_aligned = False

    @property
    def all_gone(self) -> bool:
        return self._has_failed()

    def write_picture(self, picture: Pixels, time: float) -> None:
        """It wants none."""

    def write_tracks(self, result: FrameResult, is_last: bool = False) -> None:
        if self._has_failed():
            return
        self._time = result.time
        if self._part_start is not None:
            is_quiet = not self._collector.sees_anyone(self._time)
            if self._time - self._part_start >= (_SHORTEST_PART if is_quiet else _LONGEST_PART):
                self._write_part()
        if self._part_start is None:
            self._part_start = self._time
        alignment = result.pair.alignment if result.pair else None
        if alignment:
            self.was_aligned = True
            if alignment.time_offset is not None:
                self._recording.offset = alignment.time_offset
        self._collector.add(result)

    def finish(self, reached_the_end: bool) -> None:
        """Write the last part.

        Args:
            reached_the_end: Whether the last frame was the video's.
        """
        if self._part_start is not None:
            if reached_the_end:
                self._recording.length = self._time
            self._write_part()

    def _write_part(self) -> None:
        assert self._part_start is not None
        harvested = self._recording.harvested
        before = next((stretch for stretch in harvested if stretch[1] == self._part_start), None)
        others = [stretch for stretch in harvested if stretch != before]
        self._recording.harvested = sorted([*others, (before[0] if before else self._part_start, self._time)])
        tracks, self._collector, self._part_start = self._collector.tracks(), Collector(), None
        self._folder.add_part(self._recording, tracks)
