"""The review page's drawings, as SVG: timelines, the drone's route, and a person's path through the picture."""

import math
from collections.abc import Iterable, Sequence

from reid_fast.core.types import MODALITIES
from reid_fast.formats.record import Fix, Interval, Leg
from reid_fast.onboard.record.history import stretches
from reid_fast.onboard.record.markup import Html, tag
from reid_fast.onboard.record.wording import video_time

_TIMELINE_WIDTH, _LANE_HEIGHT, _SHORTEST_BAR = 1000, 10, 6
_MAP_WIDTH, _MAP_HEIGHT, _MAP_MARGIN = 400, 300, 36
_METRES_PER_DEGREE = 111_195
_LEAST_EXTENT = 50  # metres, so that the jitter of a hovering drone does not fill the map
_MAX_POINTS = 400  # of a line

_Point = tuple[int, int]


class Timeline:
    """Draws when a track was seen, on the scale of the whole flight."""

    def __init__(self, legs: Sequence[Leg]) -> None:
        self.start, self.end = (legs[0].start, legs[-1].end) if legs else (0.0, 0.0)

    def draw(self, intervals: Sequence[Interval], name: str | None) -> Html:
        """A lane for each camera that saw the track, in which the times under `name` stand out."""
        lanes = []
        for modality in MODALITIES:
            if seen := [interval for interval in intervals if modality in interval.boxes]:
                named = [interval for interval in seen if name is not None and interval.name == name]
                bars = tag("path", d=self._bars(seen)), tag("path", d=self._bars(named), class_="named")
                size = f"0 0 {_TIMELINE_WIDTH} {_LANE_HEIGHT}"
                lanes += [tag("span", modality), tag("svg", *bars, viewBox=size, preserveAspectRatio="none")]
        axis = tag("div", tag("span", video_time(self.start)), tag("span", video_time(self.end)), class_="axis")
        return tag("div", *lanes, axis, class_="timeline")

    def _bars(self, intervals: Sequence[Interval]) -> str:
        scale = (_TIMELINE_WIDTH - _SHORTEST_BAR) / ((self.end - self.start) or 1)
        runs = stretches(intervals, max_gap=_SHORTEST_BAR / scale)  # so that a long flight has no more bars than pixels
        bars = [(scale * (start - self.start), scale * (end - self.start) + _SHORTEST_BAR) for start, end in runs]
        return "".join(f"M{left:.0f} 0H{right:.0f}V{_LANE_HEIGHT}H{left:.0f}z" for left, right in bars)


class RouteMap:
    """Draws where the drone was, with north up. It has no background, which would have to come from a server."""

    def __init__(self, legs: Sequence[Leg]) -> None:
        self._route = _positions(leg.fix for leg in legs)
        self._origin = self._route[0] if self._route else (0.0, 0.0)
        easts, norths = zip(*map(self._metres, self._route or [self._origin]), strict=True)
        self._centre = (min(easts) + max(easts)) / 2, (min(norths) + max(norths)) / 2
        self._scale = min(
            (_MAP_WIDTH - 2 * _MAP_MARGIN) / max(max(easts) - min(easts), _LEAST_EXTENT),
            (_MAP_HEIGHT - 2 * _MAP_MARGIN) / max(max(norths) - min(norths), _LEAST_EXTENT),
        )

    @property
    def has_route(self) -> bool:
        return bool(self._route)

    def overview(self, named: Iterable[Interval]) -> Html:
        """The whole route with a scale, marked where anyone was named. The small maps refer to its line."""
        route = tag("path", d=_line(list(map(self._point, self._route))), id="route")
        metres = _round_length(_MAP_WIDTH / 4 / self._scale)
        scale = tag("path", d=f"M12 {_MAP_HEIGHT - 10}h{metres * self._scale:.0f}", class_="scale")
        labels = tag("text", f"{metres:,} m", x=12, y=_MAP_HEIGHT - 17), tag("text", "↑ N", x=12, y=24)
        marks = tag("path", d=_dots(self._points(named)), class_="marks")
        x, y = self._point(self._origin)
        start = tag("circle", cx=x, cy=y, r=9)
        return _diagram("The drone's route from the ring. Green: someone named", route, start, marks, scale, *labels)

    def draw(self, intervals: Sequence[Interval]) -> Html | None:
        """The route, marked where the drone was during these intervals. None if that is not known."""
        if not (points := self._points(intervals)):
            return None
        marks = tag("path", d=_dots(points), class_="marks")
        return _diagram("Drone's position", tag("use", href="#route"), marks)

    def _points(self, intervals: Iterable[Interval]) -> list[_Point]:
        return list(map(self._point, _positions(interval.fix for interval in intervals)))

    def _metres(self, position: tuple[float, float]) -> tuple[float, float]:
        """East and north of the route's start."""
        north, east = position[0] - self._origin[0], math.remainder(position[1] - self._origin[1], 360)
        return _METRES_PER_DEGREE * east * math.cos(math.radians(self._origin[0])), _METRES_PER_DEGREE * north

    def _point(self, position: tuple[float, float]) -> _Point:
        east, north = self._metres(position)
        x, y = self._scale * (east - self._centre[0]), self._scale * (self._centre[1] - north)
        return round(_MAP_WIDTH / 2 + x), round(_MAP_HEIGHT / 2 + y)


def path_in_picture(intervals: Sequence[Interval]) -> Html:
    """Where the person moved in the picture of the camera that saw them last, ending at their last box."""
    modality, (x1, y1, x2, y2) = next(iter(intervals[-1].boxes.items()))
    boxes = [interval.boxes[modality] for interval in intervals if modality in interval.boxes]
    feet = [(round(_MAP_WIDTH * (box[0] + box[2]) / 2), round(_MAP_HEIGHT * box[3])) for box in boxes]
    outline = f"M{_MAP_WIDTH * x1:.0f} {_MAP_HEIGHT * y1:.0f}H{_MAP_WIDTH * x2:.0f}V{_MAP_HEIGHT * y2:.0f}"
    last_box = tag("path", d=f"{outline}H{_MAP_WIDTH * x1:.0f}z", class_="box")
    return _diagram(f"In the {modality} picture", tag("path", d=_line(feet)), last_box)


def _diagram(caption: str, *shapes: Html) -> Html:
    drawing = tag("svg", *shapes, viewBox=f"0 0 {_MAP_WIDTH} {_MAP_HEIGHT}")
    return tag("figure", drawing, tag("figcaption", caption), class_="place")


def _positions(fixes: Iterable[Fix]) -> list[tuple[float, float]]:
    return [(fix.latitude, fix.longitude) for fix in fixes if fix.latitude is not None and fix.longitude is not None]


def _line(points: Sequence[_Point]) -> str:
    thinned = [*points[:: 1 + len(points) // _MAX_POINTS], points[-1]]
    return "M" + "L".join(f"{x} {y}" for x, y in thinned)


def _dots(points: Iterable[_Point]) -> str:
    """Lines of no length, which their round ends turn into dots."""
    return "".join(f"M{x} {y}h0" for x, y in dict.fromkeys(points))


def _round_length(most: float) -> int:
    """The longest of 1, 2, 5, 10, 20 and so on that is at most this."""
    power = 10 ** max(math.floor(math.log10(most)), 0)
    return int(max((step * power for step in (2, 5) if step * power <= most), default=power))
