"""How the frame loop's networks share the CPU.

A network's threads wait for each other at every layer. So two frames on half of the cores each are done sooner than
one after the other on all. That takes a second frame, which a live source does not have.
"""

import os
from pathlib import Path

from reid_fast.formats.bundle import Bundle, is_bundle
from reid_fast.onboard.video.reader import Video
from reid_fast.runtime.backends.cpu.processor import allowed_cores

_SMALL_MODEL_BYTES = 4 << 20  # as edge is in int8, with which a frame's people cost about as much as its detector


def detector_share(video: Video, every: int) -> tuple[int, int | None]:
    """How many frames a detector works on at once, and its most threads for each. It runs on one frame in `every`."""
    has_two_frames_ready = video.source.is_on_disk and every == 1
    return (2, _half_of_the_cores()) if has_two_frames_ready else (1, None)


def model_threads(model: Path, video: Video) -> int | None:
    """The most threads for the model in this folder. A large one is most of the work, and so takes every core."""
    if not (video.source.is_on_disk and is_bundle(model)):
        return None
    bundle = Bundle.open(model)
    is_small = all(bundle.manifest.files[graph.cpu_file].size <= _SMALL_MODEL_BYTES for graph in bundle.graphs)
    return _half_of_the_cores() if is_small else None


def _half_of_the_cores() -> int:
    return max((allowed_cores() or os.cpu_count() or 1) // 2, 1)
