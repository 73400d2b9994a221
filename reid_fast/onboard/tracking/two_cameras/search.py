"""Searching the two cameras' last seconds for the time offset and the mapping between them.

A hypothesis is a time offset, a scale and a shift. Any one person in each camera suggests one, and fits it perfectly.
So a hypothesis is trusted only if more speaks for it: the pictures' edges, other people, or a path that nobody else
took. It also has to be clearly better than every hypothesis that would join people differently.

Evidence and odds are logarithms of likelihood ratios, as in tracklet_pairs.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reid_fast.onboard.tracking.observations import Floats
from reid_fast.onboard.tracking.two_cameras.history import History, common_time
from reid_fast.onboard.tracking.two_cameras.registration import register
from reid_fast.onboard.tracking.two_cameras.tracklet_pairs import Hypotheses, TrackletPairs

_NEEDED = 16.0  # the evidence, for a hypothesis that rests on people alone
_NEEDED_IF_CONFIRMED = 2.5  # for one that the pictures' edges, or the mapping that held before, confirm
_MARGIN = 2.0  # over a rival
_OTHER_OFFSET = 0.3  # seconds; offsets that are closer count as one
# Among many offsets, some match by chance. So the prior falls with this power of the seconds from the expected offset,
# and by a further step beside one that is known.
_OFFSET_POWER, _NOT_AS_KNOWN = 2.5, -3.0
_SECONDS_FOR_AN_OFFSET = 1.0  # that a pair has to share, so that the offsets beside it can be judged too


class Hypothesis(NamedTuple):
    """The visible camera's time is the infrared one's plus `offset`, and its pixels are `scale` * those + `shift`."""

    offset: float
    scale: float
    shift: Floats


class Found(NamedTuple):
    hypothesis: Hypothesis
    is_offset_known: bool  # it is not while nobody moves, when it does not matter either


def search(
    visible: History,
    infrared: History,
    offset: float,
    is_offset_known: bool,
    earlier: Hypothesis | None,
    scales: Sequence[float],
) -> Found | None:
    """The hypothesis that can be trusted, if there is one.

    Args:
        visible: That camera's last seconds.
        infrared: The other's.
        offset: The one to expect.
        is_offset_known: Whether it was found before.
        earlier: The last hypothesis that was trusted.
        scales: More to try on the pictures, as those that people suggest may all be wrong.
    """
    pairs = TrackletPairs(visible, infrared, offset)
    if not pairs.seconds.any():
        return search_pictures(visible, infrared, offset, is_offset_known, scales)

    def is_as_known(hypothesis: Hypothesis) -> bool:
        return is_offset_known and abs(hypothesis.offset - offset) <= _OTHER_OFFSET

    # People suggest hypotheses. The pictures are tried near the likeliest of them, and then at the other scales.
    priors = _offset_priors(pairs.offsets, offset, is_offset_known)
    suggested = pairs.refined(pairs.seeds(priors))
    likeliest = int((pairs.total(suggested) + priors[suggested.lags]).argmax())
    attempts = [(pairs.offsets[suggested.lags[likeliest]], suggested.scales[likeliest])]
    registered = _first_registered(visible, infrared, attempts + [(offset, scale) for scale in scales])

    # A mapping that the pictures confirm, or that held before, competes too, and needs less evidence from people.
    confirmed = registered or earlier
    hypotheses = _with_every_offset(suggested, confirmed, len(pairs.offsets)) if confirmed else suggested
    is_suggested = np.arange(len(hypotheses.lags)) < len(suggested.lags)
    odds = pairs.total(hypotheses) + priors[hypotheses.lags] - np.where(is_suggested, _NEEDED, _NEEDED_IF_CONFIRMED)
    best = int(odds.argmax())
    is_rival = pairs.joins_others(hypotheses, best)
    has_close_rival = odds[is_rival].max(initial=-np.inf) > odds[best] - _MARGIN
    if odds[best] < 0 or has_close_rival:  # the pictures alone are enough only at an offset that is known
        return Found(registered._replace(offset=offset), True) if registered and is_as_known(registered) else None

    # The odds depend on how many people each offset's window happens to hold. Only motion tells offsets apart.
    offsets = pairs.offsets[hypotheses.lags]
    misfits = np.where(is_rival, np.inf, pairs.misfits(hypotheses, best))
    has_same_origin = is_suggested == is_suggested[best]
    fits_as_well = has_same_origin & (misfits < _MARGIN)
    chosen = int(np.where(fits_as_well, priors[hypotheses.lags] - misfits, -np.inf).argmax())
    found = Hypothesis(float(offsets[chosen]), float(hypotheses.scales[chosen]), hypotheses.shifts[chosen, :2])
    if is_as_known(found):
        return Found(found, True)

    # A moving camera's pictures also match at a wrong offset, with another shift. So they do not vouch for the offset.
    may_object = has_same_origin | (not visible.is_at_rest())
    plausible_offsets = offsets[may_object & (misfits < misfits[chosen] + _MARGIN)]
    stands_out = (np.abs(plausible_offsets - found.offset) <= _OTHER_OFFSET).all()
    was_seen_long_enough = pairs.seconds[hypotheses.lags[chosen]].max() >= _SECONDS_FOR_AN_OFFSET
    return Found(found, bool(stands_out and was_seen_long_enough))


def search_pictures(
    visible: History, infrared: History, offset: float, is_offset_known: bool, scales: Sequence[float]
) -> Found | None:
    """As `search`, without people. It takes a known offset, or cameras at rest, whose pictures match at any offset."""
    if not (is_offset_known or (visible.is_at_rest() and infrared.is_at_rest())):
        return None
    registered = _first_registered(visible, infrared, [(offset, scale) for scale in scales])
    return Found(registered, is_offset_known) if registered else None


def _offset_priors(offsets: Floats, expected: float, is_known: bool) -> Floats:
    """The evidence against each offset, before anything has been compared."""
    gaps = np.abs(offsets - expected)
    return np.asarray(-_OFFSET_POWER * np.log(np.hypot(1, gaps)) + _NOT_AS_KNOWN * is_known * (gaps > _OTHER_OFFSET))


def _first_registered(visible: History, infrared: History, attempts: list[tuple[float, float]]) -> Hypothesis | None:
    """The mapping from the first of these offsets and expected scales at which the two pictures' edges match."""
    for offset, scale in attempts:
        time = common_time(visible, infrared, offset)
        visible_picture, infrared_picture = visible.picture_at(time), infrared.picture_at(time - offset)
        if visible_picture and infrared_picture and (found := register(visible_picture, infrared_picture, scale)):
            return Hypothesis(offset, found.scale, found.shift)
    return None


def _with_every_offset(others: Hypotheses, mapping: Hypothesis, offset_count: int) -> Hypotheses:
    """`others`, and after them this mapping at each of the offsets."""
    x, y = mapping.shift
    return Hypotheses(
        np.concatenate([others.lags, np.arange(offset_count)]),
        np.concatenate([others.scales, np.full(offset_count, mapping.scale)]),
        np.concatenate([others.shifts, np.tile([x, y, y], (offset_count, 1))]),
    )
