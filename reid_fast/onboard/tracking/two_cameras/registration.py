"""The mapping between a visible and an infrared picture, from the edges that both show.

Brightness does not carry over between the two, and an edge may even change its sign. Its direction does. So the
pictures become fields of edge directions, which are correlated over every shift at each of a few scales.
"""

from typing import NamedTuple

import cv2
import numpy as np

from reid_fast.core.types import Boxes, Pixels, Size
from reid_fast.onboard.tracking.observations import Floats

_CANVAS = (160, 192)  # height and width, in which both pictures are drawn about their centres
_NARROW_FIELD = 0.7  # the share of the canvas that the picture with the narrower field of view fills
_MAX_SHIFT = 0.25  # between the two centres, as a share of the canvas
_SCALES = np.geomspace(0.82, 1.22, 11)  # as factors on the expected scale
_SURROUNDINGS = (9, 9)  # pixels, whose mean direction is taken away: that a scene is full of horizontals says nothing
_EDGE_WIDTH = 3  # pixels, over which blur spreads the outline of a person or of the frame
_FAINT_EDGE = 8.0  # a gradient below this is noise, as Sobel's filter gives it for 8 bits
_SIGNIFICANT = 7.0  # standard deviations by which the best shift has to stand out from all the others


class Picture(NamedTuple):
    """What is kept of a frame."""

    thumbnail: Pixels  # grey, 8 bits
    size: Size  # of the frame
    people: Boxes  # in the frame's pixels. They are left out, as any two people look alike in outline


class Registration(NamedTuple):
    """visible = scale * infrared + shift, in the frames' pixels."""

    scale: float
    shift: Floats  # x and y
    significance: float


def register(visible: Picture, infrared: Picture, expected_scale: float) -> Registration | None:
    """The mapping whose scale is near the expected one, or None if no mapping stands out, as in smoke or darkness."""
    narrow_field = np.minimum(visible.size, np.multiply(infrared.size, expected_scale))
    zoom = _NARROW_FIELD * float(np.min(_CANVAS / narrow_field))  # canvas pixels for each visible one
    visible_spectrum = _edge_spectrum(visible, zoom)
    reach = np.rint(np.multiply(_CANVAS, _MAX_SHIFT)).astype(int)
    rows, columns = (np.arange(-side, side + 1) for side in reach)

    def best_shift(scale: float) -> Registration:
        product = cv2.mulSpectrums(visible_spectrum, _edge_spectrum(infrared, zoom * scale), 0, conjB=True)
        correlation = cv2.idft(product)[..., 0][np.ix_(rows, columns)]
        row, column = np.unravel_index(correlation.argmax(), correlation.shape)
        between_centres = np.array([_peak(correlation[row]), _peak(correlation[:, column])]) - reach[::-1]
        shift = _centre(visible.size) - scale * _centre(infrared.size) + between_centres / zoom
        return Registration(scale, shift, float(correlation.max() / (correlation.std() + 1e-9)))

    significances = np.array([best_shift(scale).significance for scale in expected_scale * _SCALES])
    best = best_shift(expected_scale * float(np.interp(_peak(significances), range(len(_SCALES)), _SCALES)))
    return best if best.significance >= _SIGNIFICANT else None


def _peak(values: Floats) -> float:
    """The place of the highest value, between two samples by a parabola through its neighbours."""
    place = int(values.argmax())
    if place in (0, len(values) - 1):
        return place
    before, highest, after = values[place - 1 : place + 2]
    return place + float((after - before) / (2 * (2 * highest - before - after)))


def _centre(size: Size) -> Floats:
    return np.array(size[::-1]) / 2


def _edge_spectrum(picture: Picture, zoom: float) -> Pixels:
    """The Fourier transform of the picture's edge directions, on the canvas, at `zoom` times the frame's size."""
    offset = _centre(_CANVAS) - zoom * _centre(picture.size)
    step = zoom * picture.size[1] / picture.thumbnail.shape[1]
    to_canvas = np.column_stack([step * np.eye(2), offset + (step - 1) / 2])
    grey = cv2.warpAffine(picture.thumbnail, to_canvas, _CANVAS[::-1], borderMode=cv2.BORDER_REPLICATE)
    across, down = cv2.Sobel(grey, cv2.CV_32F, 1, 0), cv2.Sobel(grey, cv2.CV_32F, 0, 1)

    used = np.zeros(_CANVAS, np.float32)
    whole_frame = np.array([[0, 0, *picture.size[::-1]]])
    for boxes, margin, value in ((whole_frame, -_EDGE_WIDTH, 1), (picture.people, _EDGE_WIDTH, 0)):
        corners = zoom * boxes + np.tile(offset, 2) + margin * np.array([-1, -1, 1, 1])
        for x1, y1, x2, y2 in np.rint(corners).astype(int).clip(0):
            used[y1:y2, x1:x2] = value

    # Doubling a gradient's angle makes it equal to its opposite. Strong and weak edges count alike.
    weight = used / (across**2 + down**2 + _FAINT_EDGE**2)
    directions = [(across**2 - down**2) * weight, 2 * across * down * weight]
    return cv2.dft(cv2.merge([(part - cv2.blur(part, _SURROUNDINGS)) * used for part in directions]))
