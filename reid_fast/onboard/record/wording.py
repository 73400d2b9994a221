"""Times and places as a person reads them, on the review page and in a search's results."""

from datetime import datetime, timedelta

from reid_fast.formats.record import Fix


def video_time(seconds: float) -> str:
    """M:SS.s or H:MM:SS.s, which `track --start` takes too."""
    minutes, tenths = divmod(round(10 * abs(seconds)), 600)
    whole_minutes = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{'-' if seconds < 0 else ''}{whole_minutes}:{tenths / 10:04.1f}"


def clock_time(fix: Fix, later: float = 0) -> str | None:
    """As in 2022-06-21 16:06:17, so many seconds after the fix."""
    if fix.clock is None:
        return None
    return f"{datetime.fromisoformat(fix.clock) + timedelta(seconds=later):%Y-%m-%d %H:%M:%S %Z}".rstrip()


def position(fix: Fix) -> str | None:
    """With its hemispheres, so that latitude and longitude cannot be mixed up."""
    if fix.latitude is None or fix.longitude is None:
        return None
    north_south, east_west = "S" if fix.latitude < 0 else "N", "W" if fix.longitude < 0 else "E"
    return f"{abs(fix.latitude):.5f}°{north_south} {abs(fix.longitude):.5f}°{east_west}"


def counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
