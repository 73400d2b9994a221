"""Harvesting the recordings that the command line names, one after another."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import reid_fast
from reid_fast.cli.footage import SIDE, Finder, open_pair, stopping
from reid_fast.cli.options import BackendChoice
from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Modality
from reid_fast.embedder import Embedder
from reid_fast.formats.harvest import Recording, Split
from reid_fast.onboard.harvest.folder import HarvestFolder, fingerprint_of
from reid_fast.onboard.harvest.harvester import Harvester, unharvested
from reid_fast.onboard.tracking.settings import MAX_OFFSET, TrackerSettings
from reid_fast.onboard.video.camera import Camera
from reid_fast.onboard.video.pair_pipeline import track_pair
from reid_fast.onboard.video.pipeline import track_video
from reid_fast.onboard.video.reader import StartsTooLate, Video

logger = logging.getLogger(__name__)


class Footage(NamedTuple):
    """What the command line says of one recording."""

    video: str
    infrared: str | None
    camera: str | None
    detections: Path | None
    infrared_detections: Path | None

    @property
    def infrared_video(self) -> str:
        """The source that has the thermal pictures of a pair, which may be beside the visible ones."""
        return self.infrared if self.infrared and not SIDE.fullmatch(self.infrared) else self.video

    def check(self, start: float, end: float | None, fps: float | None) -> None:
        """Refuse a missing or a live source before time is spent on the others. Nothing is opened."""
        for name in (self.video, self.infrared_video):
            source = reid_fast.read_video(name, start, end, fps).source
            if not (source.files and source.files[0].is_file()):
                raise ReidError(f"{source.name} is no file, so it could not be resumed. Record it, and give the file.")


@dataclass
class HarvestJob:
    """What all the recordings of one command share."""

    model: Embedder
    settings: TrackerSettings
    finder: Finder
    infrared_finder: Finder
    backend: BackendChoice
    modality: Modality | None  # of the only camera, or the first
    color: Color  # of the only camera, or the thermal one
    every: int
    fps: float | None
    was_stopped: bool = False

    def recording(self, folder: HarvestFolder, footage: Footage, split: Split | None) -> Recording:
        with reid_fast.read_video(footage.video, fps=self.fps) as video:
            modality = self.model.modality_of([next(video).pixels], self.modality, "--modality")
        sources = {modality: fingerprint_of(video.source.files)}
        if footage.infrared:
            sources["infrared"] = fingerprint_of(
                reid_fast.read_video(footage.infrared_video, fps=self.fps).source.files
            )
        return folder.recording(Path(footage.video), sources, footage.camera, split)

    def harvest(self, folder: HarvestFolder, footage: Footage, recording: Recording, start: float, end: float) -> None:
        """Whatever lies between these times and is not in the folder yet."""
        stretches, tracks_before = unharvested(recording, start, end), recording.tracks
        if not stretches:
            logger.info(f"{footage.video} has been harvested already, as {recording.name}.")
            return
        for first, last in stretches:
            if not self.was_stopped:
                logger.info(f"Harvesting {footage.video}" + (f" from {first:.1f} s." if first else "."))
                with reid_fast.read_video(footage.video, first, None if last == math.inf else last, self.fps) as video:
                    self._read(video, footage, folder, recording)
        logger.info(f"{recording.tracks - tracks_before:,} tracks of {recording.name} went to {recording.split}/.")

    def _read(self, video: Video, footage: Footage, folder: HarvestFolder, recording: Recording) -> None:
        """Track one stretch. What was read before an error or a signal is kept."""
        pair = (
            open_pair(video, footage.video, footage.infrared, recording.offset, self.fps) if footage.infrared else None
        )

        def failures() -> dict[Modality, Exception]:
            """A pair that is resumed may be past the end of its shorter video, which is no failure."""
            errors = pair.errors if pair else {}
            return {camera: error for camera, error in errors.items() if not isinstance(error, StartsTooLate)}

        harvester = Harvester(folder, recording, has_failed=lambda: bool(failures()))

        def stop() -> None:
            self.was_stopped = True
            (pair or video).stop()

        try:
            with stopping(stop):
                if pair is None:
                    camera = self._camera(self.finder, footage.detections, video, self.modality, self.color)
                    track_video(video, camera, reid_fast.Tracker(self.model, settings=self.settings), harvester)
                else:
                    thermal, boxes = pair.videos["infrared"], footage.infrared_detections
                    cameras: dict[Modality, Camera] = {
                        "visible": self._camera(self.finder, footage.detections, video, "visible", "rgb"),
                        "infrared": self._camera(self.infrared_finder, boxes, thermal, "infrared", self.color),
                    }
                    tracker = reid_fast.TwoCameraTracker(self.model, None, self.settings, recording.offset)
                    track_pair(pair, cameras, tracker, harvester)
                    for failed, error in failures().items():
                        raise ReidError(f"The {failed} camera's video cannot be read. {error}")
        except ReidError:
            harvester.finish(reached_the_end=False)
            raise
        harvester.finish(reached_the_end=video.end == math.inf and not self.was_stopped)
        if pair and not harvester.was_aligned and not self.was_stopped:
            logger.warning(
                f"{footage.video} and {footage.infrared} were never aligned, so no track has both cameras' pictures. "
                f"Check that they belong together. If they start more than {MAX_OFFSET} seconds apart, harvest them "
                "into a new folder with --expected-offset."
            )

    def _camera(
        self, finder: Finder, detections: Path | None, video: Video, modality: Modality | None, color: Color
    ) -> Camera:
        finder.detections = detections
        finder.read_detections(video, self.settings.min_score)
        return finder.camera(self.model, self.backend, modality, color, self.every, video)
