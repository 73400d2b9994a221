"""The drone's clock and position, from the subtitles that DJI's aircraft write beside each video.

Each cue of such a .SRT file has a span of the video's time, and then text that differs between aircraft.
"""

import bisect
import logging
import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from reid_fast.core.errors import ReidError
from reid_fast.formats.record import Fix

logger = logging.getLogger(__name__)

MAX_BYTES = 500_000_000  # three hours from the most talkative aircraft
_MAX_LINE = 10_000  # characters that are read at once
_MAX_CUE_LINES = 50
_CUE_SPACING = 0.1  # seconds; of cues closer together, the first serves
_MAX_GAP = 1.5  # seconds for which a cue holds where no other does. Some aircraft begin at 1 s, or give no length

_TIME = r"(\d{1,3}):(\d\d):(\d\d(?:[,.]\d{1,3})?)"
_SPAN = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_CLOCK = re.compile(r"(\d{4})[-./](\d\d?)[-./](\d\d?)[ T]+(\d\d?):(\d\d):(\d\d)(?:[,.](\d{3}))?")
_NUMBER = r"\s*([-+]?\d{1,5}(?:\.\d+)?)\s*"
# A closing bracket is required, as a file that was cut off may end within a number.
_LATITUDE = re.compile(rf"\[\s*latitude\s*:{_NUMBER}\]", re.I)
_LONGITUDE = re.compile(rf"\[\s*long(t?)itude\s*:{_NUMBER}\]", re.I)
_TRIPLE = re.compile(rf"\b(?:GPS|RTK)\s*\({_NUMBER},{_NUMBER},{_NUMBER}(m?)\s*\)", re.I)

_Position = tuple[float, float]  # latitude and longitude


class _Cue(NamedTuple):
    start: float
    end: float
    clock: datetime | None
    position: _Position | None


class Telemetry:
    """One .SRT file.

    Raises:
        ReidError: It is too large, or holds neither a clock nor a position.
    """

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise ReidError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Split the video and its subtitles.")
        self.path = path
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = iter(lambda: file.readline(_MAX_LINE), "")
            self._cues = sorted(_cues(lines), key=lambda cue: cue.start)
        self._starts = [cue.start for cue in self._cues]
        if not self._cues:
            raise ReidError(f"{path} holds no clock time or position in a known form. Use the file as DJI wrote it.")

    @property
    def has_positions(self) -> bool:
        return any(cue.position for cue in self._cues)

    def at(self, time: float) -> Fix:
        """The clock and the drone's position at this many seconds into the video. Neither is guessed across a gap."""
        cue = self._cues[max(bisect.bisect_right(self._starts, time) - 1, 0)]
        if not cue.start - _MAX_GAP <= time <= cue.end + _MAX_GAP:
            return Fix()
        since_cue = timedelta(seconds=time - cue.start)
        clock = (cue.clock + since_cue).isoformat(timespec="milliseconds") if cue.clock else None
        return Fix(clock, *cue.position) if cue.position else Fix(clock)


def telemetry_beside(video: Path) -> Telemetry | None:
    """That of the .SRT with the video's name, if there is one. A file that cannot be used does not stop the search."""
    path = next((path for path in map(video.with_suffix, (".SRT", ".srt", ".Srt")) if path.is_file()), None)
    if path is None:
        return None
    try:
        telemetry = Telemetry(path)
    except (ReidError, OSError) as error:
        logger.warning(f"The record gets no clock times or positions. {error}")
        return None
    if telemetry.has_positions:
        logger.info(f"The drone's position comes from {path}.")
    else:
        logger.warning(f"The record gets clock times from {path}, but that holds no position in a known form.")
    return telemetry


def _cues(lines: Iterable[str]) -> Iterator[_Cue]:
    """The cues that say something. In a file without spans, they are timed by the clock, from its first reading."""
    first_clock, last_start = None, -math.inf
    for span, text in _blocks(lines):
        if span and 0 <= span[0] - last_start < _CUE_SPACING:
            continue
        clock, position = _clock(text), _position(text)
        if span is None and clock and (first_clock or last_start == -math.inf):
            first_clock = first_clock or clock
            span = ((clock - first_clock).total_seconds(),) * 2
        if span and (clock or position):
            last_start = span[0]
            yield _Cue(*span, clock, position)


def _blocks(lines: Iterable[str]) -> Iterator[tuple[tuple[float, float] | None, str]]:
    """Each cue's span and text. A cue begins at its number or its span, whatever blank lines there are."""
    span: tuple[float, float] | None = None
    text: list[str] = []
    for line in lines:
        times = _SPAN.match(line)
        if times or line.strip().isdigit():
            if text:
                yield span, "".join(text)
            span, text = (_seconds(*times.groups()[:3]), _seconds(*times.groups()[3:])) if times else None, []
        elif len(text) < _MAX_CUE_LINES and not line.isspace():
            text.append(line)
    yield span, "".join(text)


def _seconds(hours: str, minutes: str, seconds: str) -> float:
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))


def _clock(text: str) -> datetime | None:
    if not (found := _CLOCK.search(text)):
        return None
    year, month, day, hour, minute, second, milliseconds = map(int, found.groups("0"))
    try:
        clock = datetime(year, month, day, hour, minute, second, 1000 * milliseconds)
    except ValueError:
        return None
    return clock if 1970 <= year < 9999 else None


def _position(text: str) -> _Position | None:
    """None without a fix, which aircraft write as N/A or as zeros."""
    position = _labelled_position(text) or _unlabelled_position(text)
    return position if position and any(position) and _is_on_earth(position) else None


def _labelled_position(text: str) -> _Position | None:
    found_latitude, found_longitude = _LATITUDE.search(text), _LONGITUDE.search(text)
    if not (found_latitude and found_longitude):
        return None
    latitude, longitude, is_misspelt = float(found_latitude[1]), float(found_longitude[2]), bool(found_longitude[1])
    # Some firmware that writes "longtitude" gives radians. As degrees, all such values lie far out in the Atlantic.
    if is_misspelt and abs(latitude) <= math.pi / 2 and abs(longitude) <= math.pi:
        return round(math.degrees(latitude), 6), round(math.degrees(longitude), 6)
    return latitude, longitude


def _unlabelled_position(text: str) -> _Position | None:
    """From GPS(a, b, c). Longitude comes first where c counts satellites, and latitude where c is in metres."""
    if not (found := _TRIPLE.search(text)):
        return None
    first, second, third, unit = found.groups()
    in_order, swapped = (float(first), float(second)), (float(second), float(first))
    if _is_on_earth(in_order) != _is_on_earth(swapped):  # only a longitude goes beyond 90
        return in_order if _is_on_earth(in_order) else swapped
    if unit:
        return in_order
    return swapped if third.isdigit() else None


def _is_on_earth(position: _Position) -> bool:
    return abs(position[0]) <= 90 and abs(position[1]) <= 180
