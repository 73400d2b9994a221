"""Made-up flights of coloured patches, written through the real recorder."""

from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from reid_fast.onboard.record.recorder import Recorder
from reid_fast.onboard.tracking.results import Sighting, Track, View
from tests.doubles import ColourModel, patch

FPS = 5
TAKE_OFF = datetime(2024, 5, 6, 23, 59, 58)


class Walk(NamedTuple):
    """A track from `start` until before `end`. `colour` is as for `patch`, and `heat` is None out of the infrared."""

    track: int
    start: float
    end: float
    colour: object = "red"
    name: str | None = None
    nearest: str | None = None
    score: float | None = None
    heat: int | None = None
    basis: str = "visible match"


def frame_of(walks, model):
    """The tracks and the views of one frame, with the people side by side."""
    tracks, views = [], {}
    for modality in ("visible", "infrared"):
        pixels, sightings = np.zeros((60, 10 + 30 * len(walks), 3), np.uint8), {}
        for place, walk in enumerate(walks):
            colour = walk.colour if modality == "visible" else walk.heat and (walk.heat,) * 3
            if colour:
                left = 10 + 30 * place
                pixels[10:50, left : left + 20] = patch(colour)
                vector = model.embed(patch(colour), modality)[0]
                sightings[walk.track] = Sighting(walk.track, (left, 10, left + 20, 50), vector, 0.0, True, True)
        views[modality] = View(pixels, "rgb", sightings)
    for walk in walks:
        naming = walk.name, walk.name or walk.nearest, walk.score, None if walk.name else "below threshold"
        tracks.append(Track(walk.track, 0, (0, 0, 1, 1), *naming, basis=walk.basis if walk.name else None))
    return tracks, views


def fly(recorder, walks, seconds, model=None, start=0):
    for number in range(FPS * start, FPS * seconds):
        time = number / FPS
        recorder.update(time, *frame_of([w for w in walks if w.start <= time < w.end], model or ColourModel()))


def write_flight(folder, walks, seconds=6, video=None, model=None):
    with Recorder(folder, model or ColourModel(), video) as recorder:
        fly(recorder, walks, seconds, model)
    return folder


def subtitles(texts, start=0):
    """A cue for each text, a second long."""

    def stamp(second):
        return f"{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02},000"

    return "".join(f"{k + 1}\n{stamp(k)} --> {stamp(k + 1)}\n{text}\n\n" for k, text in enumerate(texts, start))


def video_with_telemetry(folder, seconds=6, position=lambda k: (47 + k / 1000, -8.5)):
    """An empty video. By default, the drone goes north from 47 N, 8.5 W by a thousandth of a degree a second."""
    line = "{:%Y-%m-%d %H:%M:%S}.000\n[iso: 100] [latitude: {:.6f}] [longitude: {:.6f}]"
    texts = [line.format(TAKE_OFF + timedelta(seconds=k), *position(k)) for k in range(seconds)]
    (folder / "DJI_0001.SRT").write_text(subtitles(texts))
    (folder / "DJI_0001.MP4").touch()
    return folder / "DJI_0001.MP4"


# A named person who passes from one camera to the other, two leads, and someone whom no gallery scored.
SEARCH = [
    Walk(7, 0, 2, "blue"),
    Walk(2, 0, 3, "green", nearest="ana", score=0.4),
    Walk(1, 1, 2, "red", nearest="ana", score=0.8, heat=200),
    Walk(1, 2, 4, "red", name="ana", score=0.95, heat=200),
    Walk(1, 4, 6, None, name="ana", score=0.3, heat=200, basis="handover"),
    Walk(3, 3, 5, "pink", nearest="ana", score=0.6),
]
