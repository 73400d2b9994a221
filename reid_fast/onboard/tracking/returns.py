"""The evidence that a new track is someone who was lost, as the logarithm of the odds."""

import numpy as np

from reid_fast.onboard.tracking import lifecycle
from reid_fast.onboard.tracking.appearance import Appearance
from reid_fast.onboard.tracking.observations import Floats, Indices
from reid_fast.onboard.tracking.settings import TrackerSettings

_SLOPE = 16.0  # for each unit of similarity
_FEW_PICTURES = -1.6  # for each of the two tracks, divided by the square root of its pictures' summed quality

# Someone alone is likely to be the one who comes back. The odds fall as a power of the number of people known, and
# faster for those who walked out of the picture, since in a busy place most of them were passing by.
_PRIOR_ALONE = 2.5
_POWER_IF_HIDDEN, _POWER_IF_LEFT = 0.5, 1.5

_PATH_PRIOR, _PATH_WEIGHT, _PATH_FADE = 1.5, 0.3, 0.4
_PATH_FADE_TIME = 0.2  # seconds unseen, beyond which the odds of being on the predicted path fall with that power
_RIVALS_WEIGHT = 0.45  # how much resembling other people counts against a return


def return_evidence(
    tracks: lifecycle.Tracks,
    known: Indices,
    new: Indices,
    appearance: Appearance,
    motion: Floats,
    settings: TrackerSettings,
) -> Floats:
    """(known, new) evidence, which is 0 where the two cannot be one person.

    Args:
        tracks: All tracks.
        known: Those that have an id and a known appearance, in view or not.
        new: Those in view that may be a return.
        appearance: The templates of all tracks.
        motion: (known, new) evidence from the first's predicted place and the second's box.
        settings: The tracker's.
    """
    earlier, later = tracks[known], tracks[new]
    possible = lifecycle.ended_before(earlier, later)
    similarities = appearance.track_similarities(known, new)
    weights = appearance.weights

    prior = _PRIOR_ALONE - np.where(earlier["near_border"], _POWER_IF_LEFT, _POWER_IF_HIDDEN) * np.log(len(known))
    evidence = (prior + _FEW_PICTURES / np.sqrt(weights[known]))[:, None] + _FEW_PICTURES / np.sqrt(weights[new])
    evidence += _SLOPE * (similarities - settings.return_similarity)

    # Being on someone's predicted path speaks for a return. Being elsewhere does not speak against one.
    unseen = later["last_seen"] - earlier["last_seen"][:, None]
    on_path = motion + _PATH_PRIOR - _PATH_FADE * np.log1p(unseen / _PATH_FADE_TIME)
    evidence += possible * np.log1p(np.exp(_PATH_WEIGHT * on_path))

    gaps = np.maximum(later["first_seen"] - earlier["last_seen"][:, None], 0)
    contradiction = appearance.contradiction(known, similarities, appearance.least_similarity(gaps))
    evidence += possible * np.minimum(weights[new], 1) * contradiction

    odds = np.exp(evidence) * (known[:, None] != new)
    rivals = np.maximum(odds.sum(axis=0) - odds, 0)
    return np.asarray(possible * (evidence - np.log1p(_RIVALS_WEIGHT * rivals)))
