"""A few frames that stand for a whole video."""

from reid_fast.core.types import Pixels
from reid_fast.onboard.video.reader import Video

_SECONDS_APART = 0.5  # where the source does not state its length


def spread_frames(video: Video, count: int) -> list[Pixels]:
    """Up to `count` frames, evenly spaced over `video`, which is then closed."""
    frames: list[Pixels] = []
    with video:
        for index, frame in enumerate(video):
            if video.expected_frames:
                is_due = index * count >= len(frames) * video.expected_frames
            else:
                is_due = frame.time >= len(frames) * _SECONDS_APART
            if is_due:
                frames.append(frame.pixels)
            if len(frames) == count:
                break
    return frames
