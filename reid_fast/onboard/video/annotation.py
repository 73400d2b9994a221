"""Drawing tracks on a frame, with labels that cover neither each other nor anyone's head."""

import colorsys
import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from functools import lru_cache

import cv2
import numpy as np

from reid_fast.core.types import Pixels
from reid_fast.onboard.tracking.results import Track
from reid_fast.onboard.video.lettering import lettering

_Colour = tuple[int, ...]
_Point = tuple[int, int]  # x and y
_Box = tuple[int, int, int, int]  # x1, y1, x2 and y2, inside the frame

_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_MIN_FONT_SIZE, _LINES_PER_FRAME = 12, 50
_MAX_NAME_CHARACTERS = 32
_HEAD_SHARE = 0.22  # of a box's height, from its top
_UNNAMED_REACH = 3  # how many label heights from its box an unnamed track's label may be
_GOLDEN_RATIO = 0.618  # steps of this much round the colour wheel keep neighbouring ids far apart


class Annotator:
    """Draws one video's frames. A label stays on its side of its box for as long as there is room there."""

    def __init__(self) -> None:
        self._sides: dict[int, int] = {}  # by track id, which of the places that touch its box its label had

    def draw(
        self,
        picture: Pixels,
        tracks: Sequence[Track],
        time: float,
        unix_time: float | None = None,
        caption: str | None = None,
    ) -> Pixels:
        """A copy of the picture with its tracks and its time.

        A name is drawn only where it is claimed, and other tracks show their id. A predicted box has only corners.
        An unnamed track with no room nearby goes without a label.

        Args:
            picture: RGB, 8 bits.
            tracks: Those of this frame. Any without a box is left out.
            time: Seconds since the first frame.
            unix_time: For a live source, when the frame came.
            caption: A few words to show in place of the time.
        """
        canvas = _Canvas(picture)
        named_first = sorted((track for track in tracks if track.box), key=lambda track: (track.name is None, track.id))
        boxes = [canvas.clip(track.box) for track in named_first if track.box]
        for track, box in zip(reversed(named_first), reversed(boxes), strict=True):
            canvas.outline(box, _colour_of(track), bold=track.name is not None, corners_only=track.predicted)
            canvas.reserve_head(box)
        text = caption or _clock_text(time, unix_time)
        clock = canvas.label(list(text), _WHITE, _BLACK)  # by character, each drawn only once
        clock_place = canvas.reserve_first_free(clock, canvas.corners(clock)) or (0, 0)
        for label, place in [(clock, clock_place), *self._place_labels(canvas, named_first, boxes)]:
            canvas.paste(label, place)
        return canvas.picture

    def _place_labels(self, canvas: "_Canvas", tracks: list[Track], boxes: list[_Box]) -> list[tuple[Pixels, _Point]]:
        """Earlier tracks have the first pick. A label that does not touch its box gets a line to it."""
        previous_sides, self._sides = self._sides, {}
        placed = []
        for track, box in zip(tracks, boxes, strict=True):
            colour = _colour_of(track)
            label = canvas.label(_label_text(track), _BLACK, colour)
            sides = _touching_places(box, label)
            if place := canvas.reserve_first_free(label, [sides[previous_sides.get(track.id, 0)], *sides]):
                self._sides[track.id] = sides.index(place)
            else:
                reach = max(canvas.picture.shape[:2]) // len(label) if track.name else _UNNAMED_REACH
                place = canvas.reserve_first_free(label, _distant_places(box, label, reach))
                if place is None:
                    continue
                canvas.connect(box, label, place, colour)
            placed.append((label, place))
        return placed


def _colour_of(track: Track) -> _Colour:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(track.id * _GOLDEN_RATIO % 1, 0.55, 1))


@lru_cache(maxsize=256)
def _shades(paper: _Colour, ink: _Colour) -> Pixels:
    """The colour for each value of a text's mask."""
    return np.linspace(paper, ink, 256).astype(np.uint8)


def _label_text(track: Track) -> list[str]:
    """In pieces that are laid out from left to right, whichever way the name is written."""
    name = track.name or f"#{track.id}"
    if len(name) > _MAX_NAME_CHARACTERS:
        name = name[: _MAX_NAME_CHARACTERS - 3] + "..."
    return [name] if track.score is None else [name, f" {track.score:.2f}"]


def _clock_text(time: float, unix_time: float | None) -> str:
    minutes, hundredths = divmod(round(100 * time), 6000)
    text = f"{minutes // 60}:{minutes % 60:02}:{hundredths / 100:05.2f}"
    if unix_time is not None:
        text += f"  {datetime.fromtimestamp(unix_time, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    return text


def _touching_places(box: _Box, label: Pixels) -> list[_Point]:
    """Where a label's top left corner may go, best first: above the box, below it, and on the legs."""
    x1, y1, x2, y2 = box
    height, width = label.shape[:2]
    return [(x, y) for y in (y1 - height, y2 + 1, y2 + 1 - height) for x in (x1, x2 + 1 - width)]


def _distant_places(box: _Box, label: Pixels, reach: int) -> Iterator[_Point]:
    """Places in rings round the box, each a label's height further out."""
    x1, y1, x2, y2 = box
    height, width = label.shape[:2]
    for ring in range(1, reach + 1):
        gap = ring * height
        columns = x1, x2 + 1 + gap // 2, x1 - width - gap // 2
        yield from itertools.product(columns, (y1 - height - gap, y2 + 1 + gap))
        yield from itertools.product(columns[1:], (y1, (y1 + y2) // 2))


class _Canvas:
    """A picture, and which of its pixels are taken by a head or a label."""

    def __init__(self, picture: Pixels) -> None:
        self.picture = picture.copy()
        self._height, self._width = picture.shape[:2]
        self._taken = np.zeros(picture.shape[:2], bool)
        self._font_size = max(min(self._height, self._width) // _LINES_PER_FRAME, _MIN_FONT_SIZE)
        self._line_width = self._font_size // _MIN_FONT_SIZE

    def clip(self, box: Sequence[float]) -> _Box:
        x1, x2 = (int(min(max(x, 0), self._width - 1)) for x in box[::2])
        y1, y2 = (int(min(max(y, 0), self._height - 1)) for y in box[1::2])
        return x1, y1, x2, y2

    def corners(self, label: Pixels) -> Iterable[_Point]:
        return itertools.product((0, self._width - label.shape[1]), (0, self._height - label.shape[0]))

    def outline(self, box: _Box, colour: _Colour, bold: bool, corners_only: bool) -> None:
        x1, y1, x2, y2 = box
        thickness = self._line_width + bold + corners_only
        if not corners_only:
            # The colours are pale, so a dark rim keeps a box clear on a bright background.
            rim = (thickness + 1) // 2 + (thickness > 1)  # the first pixel beyond OpenCV's line
            cv2.rectangle(self.picture, (x1 - rim, y1 - rim), (x2 + rim, y2 + rim), _BLACK)
            cv2.rectangle(self.picture, (x1, y1), (x2, y2), colour, thickness)
            return
        arm = max(min(x2 - x1, y2 - y1) // 4, 1)
        for (x, inward_x), (y, inward_y) in itertools.product([(x1, arm), (x2, -arm)], [(y1, arm), (y2, -arm)]):
            corner = np.array([(x + inward_x, y), (x, y), (x, y + inward_y)], np.int32)
            cv2.polylines(self.picture, [corner], False, colour, thickness)

    def label(self, pieces: Sequence[str], ink: _Colour, paper: _Colour) -> Pixels:
        margin = lettering(" ", self._font_size)
        mask = np.hstack([margin, *(lettering(piece, self._font_size) for piece in pieces), margin])
        return _shades(paper, ink).take(mask[: self._height, : self._width], axis=0)

    def reserve_head(self, box: _Box) -> None:
        x1, y1, x2, y2 = box
        self._taken[y1 : y1 + round(_HEAD_SHARE * (y2 - y1)) + 1, x1 : x2 + 1] = True

    def reserve_first_free(self, label: Pixels, places: Iterable[_Point]) -> _Point | None:
        """The first of these places where the label covers nothing that is taken."""
        for place in places:
            taken = self._taken[self._area(label, place)]
            if not taken.any():
                taken[...] = True
                return place
        return None

    def connect(self, box: _Box, label: Pixels, place: _Point, colour: _Colour) -> None:
        """A line from the label's middle to the nearest point of its box."""
        rows, columns = self._area(label, place)
        x, y = (columns.start + columns.stop) // 2, (rows.start + rows.stop) // 2
        nearest = min(max(x, box[0]), box[2]), min(max(y, box[1]), box[3])
        cv2.line(self.picture, (x, y), nearest, colour, self._line_width, cv2.LINE_AA)

    def paste(self, label: Pixels, place: _Point) -> None:
        self.picture[self._area(label, place)] = label

    def _area(self, label: Pixels, place: _Point) -> tuple[slice, slice]:
        """The label's rows and columns, once it has been moved into the frame."""
        height, width = label.shape[:2]
        x, y = min(max(place[0], 0), self._width - width), min(max(place[1], 0), self._height - height)
        return slice(y, y + height), slice(x, x + width)
