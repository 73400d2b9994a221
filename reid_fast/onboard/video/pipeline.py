"""The frame loop: a source through a detector and a tracker, into the outputs."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Modality, Pixels
from reid_fast.data.preprocess import for_display
from reid_fast.onboard.detection.mot import Detections
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.video.live import newest_frames
from reid_fast.onboard.video.outputs import VideoWriter, annotated, json_line, mot_lines
from reid_fast.onboard.video.sources import VideoSource

Detect = Callable[[int, Pixels], Detections]  # from a frame's number and pixels


@dataclass(frozen=True)
class Outputs:
    lines: TextIO
    mot: Path | None = None
    video: Path | None = None


class Summary(NamedTuple):
    frames: int
    dropped: int
    milliseconds: dict[str, tuple[float, float]]  # p50 and p99, by stage


def follow(
    source: VideoSource,
    detect: Detect,
    tracker: Tracker,
    outputs: Outputs,
    modality: Modality | None,
    color: Color = "rgb",
    stop: threading.Event | None = None,
) -> Summary:
    """To the source's end, or until `stop` is set. No file is opened before the first frame has been tracked."""
    stop, watch, done, last = stop or threading.Event(), Stopwatch(), 0, 0
    with ExitStack() as stack:
        video = stack.enter_context(closing(VideoWriter(outputs.video))) if outputs.video else None
        mot: TextIO | None = None
        for frame in stack.enter_context(closing(newest_frames(source, stop) if source.live else source.read())):
            if source.live:  # waiting for the camera is no cost of ours
                watch.restart()
            clock, pixels = {"unix_time": round(time.time(), 3)} if source.live else {}, frame.pixels()
            watch.lap("decoding")
            boxes, scores = detect(frame.number, pixels)
            watch.lap("detection")
            modality = tracker.model.modality_of([pixels], modality, "--modality")
            tracks = tracker.update(pixels, boxes, modality, frame.time, scores, color)
            watch.restart()
            print(json_line(frame.number, frame.time, tracks, **clock), file=outputs.lines, flush=True)
            if outputs.mot:
                mot = mot or stack.enter_context(outputs.mot.open("w"))
                print(mot_lines(frame.number, tracks), end="", file=mot, flush=True)
            watch.lap("text output")
            if video:
                video.write(annotated(for_display(pixels, color), tracks), frame.time)
                watch.lap("video output")
            watch.end_frame()
            done, last = done + 1, frame.number
            if stop.is_set():
                break
    if not done and not stop.is_set():
        raise ReidError(f"{source.name} has no frames. Check the source.")
    stages = list(watch.percentiles().items())
    return Summary(done, last - done, dict([*stages[:2], *tracker.stopwatch.percentiles().items(), *stages[2:]]))
