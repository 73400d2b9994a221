"""Tracks as JSON Lines, as MOT text and drawn on the video. Each is written as it comes, so a cut loses little."""

import colorsys
import json
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Pixels
from reid_fast.onboard.tracking.tracker import Track

_TICK = Fraction(1, 1000)
_CONTAINERS = {".mp4": {"movflags": "frag_keyframe+empty_moov"}, ".mkv": {}}
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def json_line(number: int, time: float, tracks: Sequence[Track], **more: float) -> str:
    rows = [
        {
            "id": t.id, "box": [round(x, 2) for x in t.box], "name": t.name, "nearest": t.nearest,
            "score": None if t.score is None else round(t.score, 4),
        }
        for t in tracks
    ]  # fmt: skip
    return json.dumps({"frame": number, "time": round(time, 4), **more, "tracks": rows})


def mot_lines(number: int, tracks: Sequence[Track]) -> str:
    boxes = ((track.id, *track.box) for track in tracks)
    return "".join(f"{number},{k},{x:.2f},{y:.2f},{x2 - x:.2f},{y2 - y:.2f},1,-1,-1,-1\n" for k, x, y, x2, y2 in boxes)


def annotated(picture: Pixels, tracks: Sequence[Track]) -> Pixels:
    """A name is drawn only where it is claimed. Other tracks show their id and score."""
    picture, (height, width) = picture.copy(), picture.shape[:2]
    scale = max(height / 1300, 0.42)
    weight = round(2.2 * scale)
    for track in sorted(tracks, key=lambda track: track.name is not None):
        colour = [255 * c for c in colorsys.hsv_to_rgb(track.id * 0.618 % 1, 0.55, 1)]
        x1, y1, x2, y2 = np.clip(track.box, 0, [width - 1, height - 1] * 2).astype(int).tolist()
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, weight * (3 if track.name else 1))
        text = (track.name or f"#{track.id}") + ("" if track.score is None else f" {track.score:.2f}")
        (across, up), below = cv2.getTextSize(text, _FONT, scale, weight)
        left, top = max(min(x1, width - across - 4), 0), max(y1 - up - below - 3, 0)
        cv2.rectangle(picture, (left, top), (left + across + 4, top + up + below + 3), colour, cv2.FILLED)
        cv2.putText(picture, text, (left + 2, top + up + 2), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)
    return picture


class VideoWriter:
    """H.264 with each frame at its own time, in fragments that play even if the file was never closed."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _CONTAINERS:
            raise ReidError(f"A video cannot be saved as {path.name}. End the name with .mp4 or .mkv.")
        self._path, self._tick = path, -1
        self._container: Any = None

    def write(self, picture: Pixels, time: float) -> None:
        if self._container is None:
            self._container = av.open(f"file:{self._path}", "w", options=_CONTAINERS[self._path.suffix.lower()])
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": "30"}
            self._stream = self._container.add_stream("h264", rate=30, options=options)
            codec = self._stream.codec_context
            codec.height, codec.width = (side + side % 2 for side in picture.shape[:2])
            codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        frame = av.VideoFrame.from_ndarray(picture, "rgb24")
        frame.pts = self._tick = max(round(time / _TICK), self._tick + 1)
        frame.time_base = _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._container is not None:
            with self._container:
                self._container.mux(self._stream.encode())
