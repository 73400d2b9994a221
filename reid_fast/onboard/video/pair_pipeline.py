"""The frame loop for two cameras."""

import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

from reid_fast.core.types import Modality
from reid_fast.onboard.tracking.two_cameras.alignment import Alignment
from reid_fast.onboard.tracking.two_cameras.tracker import TwoCameraTracker
from reid_fast.onboard.video.camera import Camera, Summary
from reid_fast.onboard.video.outputs import FrameResult, PairResult, Sink
from reid_fast.onboard.video.pair_annotation import PairAnnotator
from reid_fast.onboard.video.pairs import Moment, SideBySide, TwoSources
from reid_fast.onboard.video.pipeline import FrameLoop, Stages


class PairSummary(NamedTuple):
    cameras: dict[Modality, Summary]
    stages: Stages
    aligned_share: float  # of the moments
    alignment: Alignment | None  # the last that was trusted


def track_pair(
    pair: TwoSources | SideBySide, cameras: Mapping[Modality, Camera], tracker: TwoCameraTracker, outputs: Sink
) -> PairSummary:
    """Track people until both videos end or are stopped, or no output has a reader left.

    Args:
        pair: The frames.
        cameras: Find the people in them.
        tracker: Follows them.
        outputs: Where the tracks go. The caller closes them.
    """
    annotator, videos = PairAnnotator(), list(pair.videos.values())
    last: FrameResult | None = None
    alignment, count, aligned = None, 0, 0

    def expect(moment: Moment) -> None:
        for modality, frame in moment.items():
            cameras[modality].expect(frame)

    with (
        closing(pair.moments(lambda: tracker.best_offset)) as moments,
        FrameLoop(videos, list(cameras.values()), outputs) as loop,
    ):
        for moment, is_last in loop.turns(moments, expect):
            is_live = any(frame.live for frame in moment.values())
            unix_time = round(time.time(), 3) if is_live else None
            seconds = moment["visible"].time if "visible" in moment else moment["infrared"].time + tracker.best_offset
            for modality, frame in moment.items():
                tracks = loop.track(frame, cameras[modality], tracker)

            # Once the offset is found, the camera that is behind catches up, and meanwhile the time stands still.
            has_advanced = last is None or seconds > last.time
            seconds = max(seconds, last.time if last else 0.0)
            running = {modality: camera for modality, camera in cameras.items() if tracker.is_running(modality)}
            numbers = {modality: camera.number for modality, camera in running.items()}
            last = FrameResult(
                seconds,
                tracks,
                {modality: tracker.view_of(modality) for modality in moment},
                numbers.get("visible"),
                unix_time,
                not all(cameras[modality].is_readable for modality in moment),
                PairResult(numbers.get("infrared"), tracker.alignment),
            )
            pictures = {modality: camera.original for modality, camera in running.items()}
            draw = partial(annotator.draw, pictures, tracks, tracker.alignment, seconds, unix_time)
            loop.write(last, draw if has_advanced else None, is_last)
            count, aligned = count + 1, aligned + (tracker.alignment is not None)
            alignment = tracker.alignment or alignment
            if outputs.all_gone:
                break
        was_stopped = outputs.all_gone or any(video.stopped for video in videos)
    summaries = {
        modality: camera.summary(pair.videos[modality], was_stopped or modality in pair.errors)
        for modality, camera in cameras.items()
    }
    return PairSummary(summaries, loop.stages(tracker), aligned / max(count, 1), alignment)
