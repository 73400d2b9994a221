"""What a tracker gives for each frame: its tracks, and what each camera saw of them."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from reid_fast.core.types import Color, Vectors
from reid_fast.data.frames import Frame

Box = tuple[float, float, float, float]  # x1, y1, x2 and y2, in pixels

# What a name rests on.
Basis = Literal[
    "visible match",  # the visible picture matches enrolled visible ones
    "infrared match",  # the infrared picture matches enrolled infrared ones
    "cross-modal match",  # a picture matches enrolled ones of the other modality
    "handover",  # it was earned in the other modality, and the person has been followed since
    "learnt look",  # the person was found again, by how they looked while both cameras saw them
]


class Track(NamedTuple):
    """One person in one frame. With two cameras, `row`, `box` and `confidence` are those of the visible one."""

    id: int  # stays with a person who leaves and returns
    row: int | None  # of the boxes given, or None where the box is predicted
    box: Box | None  # the detector's, steadied by the track; or predicted. None only with two cameras
    name: str | None  # who this is, if that can be claimed
    nearest: str | None  # the closest person in the gallery, which is no claim
    score: float | None  # the similarity to `nearest`
    reason: str | None = None  # why the gallery gives no name
    confidence: float | None = None  # the detector's score, if it gave one
    predicted: bool = False  # whether each box comes from motion, as the detector skipped or missed the person
    basis: Basis | None = None  # what `name` rests on
    infrared_box: Box | None = None  # with two cameras, the box in the infrared one's picture
    infrared_row: int | None = None
    infrared_confidence: float | None = None


def in_infrared(track: Track) -> Track:
    """A track of two cameras, as the infrared one alone would give it."""
    return track._replace(row=track.infrared_row, box=track.infrared_box, confidence=track.infrared_confidence)


class Sighting(NamedTuple):
    """One track in one frame of one camera."""

    track: int  # its id
    box: Box  # the detector's, as whole pixels inside the frame
    vector: Vectors | None  # None on a predicted frame, or where the box was not embedded
    occlusion: float  # the share of the box that people in front cover, 0 to 1
    continuous: bool  # False after the track was lost or re-linked, or if it may have passed to another person
    clear: bool = False  # whether the box is strong, and hardly overlaps anyone else's


class View(NamedTuple):
    """What one camera saw in the frame that a tracker was last given."""

    pixels: Frame  # as the tracker saw them. They are not a copy
    color: Color
    sightings: Mapping[int, Sighting]  # by track id, for the tracks that the detector found in this frame
    # For each id that ends with this frame, the earlier one under which its person goes on.
    merged: Mapping[int, int] = {}
