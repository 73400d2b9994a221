"""The states of a track, and the rules by which it passes between them.

    TENTATIVE --is_confirmed--> TRACKED <--> LOST
        |                                     |
        +------------- has_expired -----------+

Tracks are the rows of a structured array, and each rule is a pure function that answers for every row.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from reid_fast.onboard.tracking.observations import STARTING_STRENGTH, Floats, Mask
from reid_fast.onboard.tracking.settings import TrackerSettings


class State(IntEnum):
    TENTATIVE = 0  # new, and perhaps not a person: it has no id, and is not reported
    TRACKED = 1  # it had a box when the detector last ran
    LOST = 2  # it had none


Tracks = NDArray[np.void]
TRACK = np.dtype(
    [
        ("id", np.int64),
        ("state", np.int64),
        ("first_seen", np.float64),
        ("last_seen", np.float64),
        ("boxes", np.int64),  # how many it has had
        ("strength", np.float64),  # the mean of its recent boxes'
        ("near_border", np.bool_),  # whether its last box was
    ],
    align=True,
)

BRIEF_GAP = 0.5  # seconds without a box that are the detector's lapse, and not the person's absence
_TENTATIVE_GAP = 0.1  # seconds for which a tentative track may be passed over
_CERTAIN_STRENGTH = 0.9  # from which a new track does not wait
_OVERLAP_WAIT = 2.5  # how many times `confirm_time` is added for a box that coincides with someone else's
_HANDOVER = 0.3  # seconds for which one person may have two tracks, as the old one ends on stray boxes


def new_tracks(strengths: Floats, time: float) -> Tracks:
    """Tentative tracks, from the strengths of their first boxes."""
    tracks = np.zeros(len(strengths), TRACK)
    tracks["state"] = State.TENTATIVE
    tracks["first_seen"] = tracks["last_seen"] = time
    tracks["boxes"] = 1
    tracks["strength"] = strengths
    return tracks


def has_id(tracks: Tracks) -> Mask:
    return tracks["id"] > 0


def is_carried(tracks: Tracks, time: float, settings: TrackerSettings) -> Mask:
    """Whether motion still says where the track is."""
    return time - tracks["last_seen"] <= settings.max_gap


def is_confirmed(tracks: Tracks, overlaps: Floats, next_time: float, settings: TrackerSettings) -> Mask:
    """Whether a tentative track has waited long enough, or will have when the next boxes come at `next_time`."""
    doubt = np.maximum(_CERTAIN_STRENGTH - tracks["strength"], 0) / (_CERTAIN_STRENGTH - STARTING_STRENGTH)
    wait = settings.confirm_time * (doubt + _OVERLAP_WAIT * overlaps)
    return ~has_id(tracks) & (next_time - tracks["first_seen"] >= wait)


def is_unbroken(tracks: Tracks, time: float) -> Mask:
    """Whether a box at this time would continue the track with no more than a brief gap."""
    return (tracks["state"] != State.LOST) | (time - tracks["last_seen"] <= BRIEF_GAP)


def may_be_hidden(tracks: Tracks, time: float, settings: TrackerSettings) -> Mask:
    """Whether the track was lost inside the picture, not long ago, and after long enough to have a known velocity."""
    settled = tracks["last_seen"] - tracks["first_seen"] > BRIEF_GAP
    return (tracks["state"] == State.LOST) & settled & ~tracks["near_border"] & is_carried(tracks, time, settings)


def may_be_a_return(tracks: Tracks, overlaps: Floats, next_time: float, settings: TrackerSettings) -> Mask:
    """Whether a track in view is new enough to take over an earlier id, and is no stray box of someone else."""
    is_someone = next_time - tracks["first_seen"] >= settings.confirm_time * _OVERLAP_WAIT * overlaps
    is_new = tracks["last_seen"] - tracks["first_seen"] < settings.return_window
    return np.where(has_id(tracks), is_new, is_someone)


def ended_before(earlier: Tracks, later: Tracks) -> Mask:
    """(earlier, later): whether the two can be one person, who cannot be in two places at once."""
    absent = earlier["state"] == State.LOST
    return absent[:, None] & (earlier["last_seen"][:, None] < later["first_seen"] + _HANDOVER)


def has_expired(tracks: Tracks, time: float, boxes_time: float, settings: TrackerSettings) -> Mask:
    """Whether to forget the track. `boxes_time` is that of the last frame with any boxes.

    A frame with no boxes at all does not count against a tentative track, as the detector may have skipped it.
    """
    unseen = time - tracks["last_seen"]
    passed_over = boxes_time - tracks["last_seen"] > _TENTATIVE_GAP
    unconfirmed = ~has_id(tracks) & (passed_over | (unseen > settings.max_gap))
    lost = tracks["state"] == State.LOST
    forgotten = (unseen > max(settings.memory, BRIEF_GAP)) & (lost | (unseen > settings.max_gap))
    expired = unconfirmed | forgotten

    remembered = np.flatnonzero(lost & ~expired)
    surplus = len(remembered) - int(settings.max_remembered)
    if surplus > 0:
        expired[remembered[np.argsort(tracks["last_seen"][remembered], kind="stable")[:surplus]]] = True
    return expired
