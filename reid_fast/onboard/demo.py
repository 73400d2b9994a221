"""Enrolling some of a data set's test people by day, and finding them in a generated clip in which night falls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from reid_fast.core.types import MODALITIES, Boxes, Modality, Pixels
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.generated import generated_clip
from reid_fast.data.preprocess import decode
from reid_fast.embedder import Embedder
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.record.recorder import Recorder
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.tracking.two_cameras.tracker import TwoCameraTracker
from reid_fast.onboard.video.annotation import Annotator
from reid_fast.onboard.video.outputs import VideoWriter
from reid_fast.onboard.video.pair_annotation import PairAnnotator

_PEOPLE_IN_CLIP = 6
_PEOPLE_ENROLLED = 3
_PHOTOS_ENROLLED = 4
_FRAMES, _FPS = 200, 15
_DUSK, _NIGHT = 80, 100  # the frames between which the visible picture fades to black
_LEAST_LIGHT = 0.5  # in which people are still detected

# The thermal camera sees this part of the visible picture, at a lower resolution, and its clock is ahead.
_THERMAL_FIELD = (70, 16, 730, 480)
_THERMAL_SCALE = 0.75
_THERMAL_CLOCK = 0.4  # seconds

_Crops = dict[tuple[str, Modality], list[Pixels]]  # by identity and modality


class _Shot(NamedTuple):
    """One frame of one camera."""

    pixels: Pixels
    boxes: Boxes
    people: list[str]  # who is in each box


@dataclass
class _Tally:
    """Counts of tracked boxes."""

    enrolled: Sequence[str]
    of_enrolled: int = 0
    named_right: int = 0
    named_wrong: int = 0

    def add(self, shot: _Shot, row: int | None, name: str | None) -> None:
        if row is not None:
            self.of_enrolled += shot.people[row] in self.enrolled
            self.named_right += name == shot.people[row]
            self.named_wrong += name not in (None, shot.people[row])

    def __str__(self) -> str:
        return (
            f"{self.named_right} of the {self.of_enrolled} boxes of enrolled people were named, "
            f"and {self.named_wrong} boxes got a wrong name."
        )


def track_generated_clip(model: Embedder, samples: Sequence[Sample], video: Path, record: Path) -> str:
    """Track a clip made of these samples, and say how many of the names claimed were right.

    The clip has two cameras if there are people with pictures of both modalities, and otherwise one.

    Args:
        model: Embeds the people.
        samples: Crops of people whom the model was not trained on.
        video: Where to write the annotated clip. The gallery is written beside it.
        record: The folder for the clip's record.
    """
    seen = {(sample.identity, sample.modality) for sample in samples if sample.modality in model.modalities}
    in_both = [name for name in identities_of(samples) if all((name, modality) in seen for modality in MODALITIES)]
    modality = model.modalities[0]
    people = (in_both or [name for name in identities_of(samples) if (name, modality) in seen])[:_PEOPLE_IN_CLIP]
    crops: _Crops = defaultdict(list)
    for sample in samples:
        if sample.identity in people:
            crops[sample.identity, sample.modality].append(decode(sample.path))
    with (
        Gallery(video.with_suffix(".db"), model) as gallery,
        closing(VideoWriter(video)) as writer,
        Recorder(record, model) as recorder,
    ):
        _enrol(gallery, model, people[:_PEOPLE_ENROLLED], crops)
        if in_both:
            moments = zip(_at_dusk(_shots(people, crops, "visible")), _shots(people, crops, "infrared"), strict=True)
            lines = _track_two_cameras(moments, gallery, model, writer, recorder)
        else:
            lines = _track_one_camera(_shots(people, crops, modality), gallery, model, writer, recorder)
        if not gallery.calibration:
            lines.append("The run held out too few people to set a threshold, so the clip shows scores only.")
    return "\n".join(lines)


def _enrol(gallery: Gallery, model: Embedder, names: Sequence[str], crops: _Crops) -> None:
    """The photos are taken out of `crops`, so that the clip does not show them."""
    modality = model.modalities[0]
    for name in names:
        own = crops[name, modality]
        photos = [own.pop() for _ in range(min(len(own) // 2, _PHOTOS_ENROLLED))]
        if photos:
            gallery.add(name, model.embed(photos, modality), modality)


def _track_one_camera(
    shots: Iterator[_Shot], gallery: Gallery, model: Embedder, writer: VideoWriter, recorder: Recorder
) -> list[str]:
    tracker, annotator, tally = Tracker(model, gallery), Annotator(), _Tally(gallery.names())
    for index, shot in enumerate(shots):
        time = index / _FPS
        tracks = tracker.update(shot.pixels, shot.boxes, model.modalities[0], time)
        writer.write(annotator.draw(shot.pixels, tracks, time), time)
        recorder.update(time, tracks, tracker.views)
        for track in tracks:
            tally.add(shot, track.row, track.name)
    return [f"{model.modalities[0]}: {tally}"]


def _track_two_cameras(
    moments: Iterator[tuple[_Shot, _Shot]], gallery: Gallery, model: Embedder, writer: VideoWriter, recorder: Recorder
) -> list[str]:
    tracker, annotator = TwoCameraTracker(model, gallery), PairAnnotator()
    by_day, by_night = _Tally(gallery.names()), _Tally(gallery.names())
    for index, (visible, whole_scene) in enumerate(moments):
        time, thermal = index / _FPS, _in_thermal_camera(whole_scene)
        tracker.update(visible.pixels, visible.boxes, "visible", time)
        tracks = tracker.update(thermal.pixels, thermal.boxes, "infrared", time + _THERMAL_CLOCK)
        pictures: dict[Modality, Pixels] = {"visible": visible.pixels, "infrared": thermal.pixels}
        writer.write(annotator.draw(pictures, tracks, tracker.alignment, time), time)
        recorder.update(time, tracks, {modality: tracker.view_of(modality) for modality in MODALITIES})
        for track in tracks:
            if index < _DUSK:
                by_day.add(visible, track.row, track.name)
            elif index >= _NIGHT:
                by_night.add(thermal, track.infrared_row, track.name)
    return [f"By day, in the visible camera: {by_day}", f"By night, in the thermal camera: {by_night}"]


def _shots(people: list[str], crops: _Crops, modality: Modality) -> Iterator[_Shot]:
    for pixels, boxes, shown in generated_clip([crops[name, modality] for name in people], modality, _FRAMES):
        yield _Shot(pixels, boxes, [people[person] for person in shown])


def _at_dusk(shots: Iterator[_Shot]) -> Iterator[_Shot]:
    for index, shot in enumerate(shots):
        light = float(np.interp(index, [_DUSK, _NIGHT], [1, 0]))
        pixels = cv2.convertScaleAbs(shot.pixels, alpha=light)
        yield shot._replace(pixels=pixels) if light >= _LEAST_LIGHT else _Shot(pixels, shot.boxes[:0], [])


def _in_thermal_camera(shot: _Shot) -> _Shot:
    x1, y1, x2, y2 = _THERMAL_FIELD
    pixels = cv2.resize(shot.pixels[y1:y2, x1:x2], None, fx=_THERMAL_SCALE, fy=_THERMAL_SCALE)
    inside = np.flatnonzero((shot.boxes[:, 0] >= x1) & (shot.boxes[:, 2] <= x2))
    boxes = (shot.boxes[inside] - (x1, y1, x1, y1)) * _THERMAL_SCALE
    return _Shot(pixels, boxes, [shot.people[row] for row in inside])
