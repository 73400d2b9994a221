"""Each track's intervals taken together, and the order in which a person should check the tracks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from reid_fast.formats.record import Interval

# For each enrolled person, among the tracks seen in visible light, and again among those seen only in infrared.
# The two are counted apart because scores across modalities are lower, and would never make the list.
LEADS_EACH = 10
_BRIEF_GAP = 1.01  # seconds, which covers the time between frames down to one a second


@dataclass(frozen=True)
class History:
    """One track, from its first interval to its last."""

    track: int
    intervals: list[Interval]

    @property
    def names(self) -> list[str]:
        """Those that it had at any time."""
        return list(dict.fromkeys(interval.name for interval in self.intervals if interval.name is not None))

    @property
    def best(self) -> Interval | None:
        """The interval with the highest score. None if no gallery scored the track."""
        scored = (interval for interval in self.intervals if interval.score is not None)
        return max(scored, key=score_of, default=None)

    def under(self, name: str | None) -> list[Interval]:
        """The intervals in which it had this name."""
        return [interval for interval in self.intervals if interval.name == name]


class Ranking(NamedTuple):
    """Every track, in the order of a review."""

    named: dict[str, list[History]]  # in order of finding. A track that had two names is under both
    leads: list[History]  # by score
    others: list[History]  # in order of appearance


def histories_of(intervals: Iterable[Interval]) -> list[History]:
    """In order of appearance."""
    by_track: dict[int, list[Interval]] = {}
    for interval in sorted(intervals, key=lambda interval: interval.start):
        by_track.setdefault(interval.track, []).append(interval)
    return [History(track, own) for track, own in by_track.items()]


def rank(histories: list[History]) -> Ranking:
    """Sort tracks that are in order of appearance into the named, the leads and the rest."""
    namings = [(history.under(name)[0].start, name, history) for history in histories for name in history.names]
    named: dict[str, list[History]] = {}
    for _, name, history in sorted(namings, key=lambda naming: naming[:2]):
        named.setdefault(name, []).append(history)

    unnamed = [history for history in histories if not history.names]
    scored = [(best, history) for history in unnamed if (best := history.best)]
    leads: dict[int, History] = {}
    counts: Counter[tuple[str | None, bool]] = Counter()
    for best, history in sorted(scored, key=lambda pair: -score_of(pair[0])):
        group = best.nearest, "visible" in best.boxes
        counts[group] += 1
        if counts[group] <= LEADS_EACH:
            leads[history.track] = history
    return Ranking(named, list(leads.values()), [history for history in unnamed if history.track not in leads])


def stretches(intervals: Iterable[Interval], max_gap: float = 0) -> list[tuple[float, float]]:
    """The start and end of each run of intervals, given in order. A gap of a second, or of `max_gap`, ends no run."""
    runs: list[tuple[float, float]] = []
    for interval in intervals:
        if runs and interval.start - runs[-1][1] <= max(max_gap, _BRIEF_GAP):
            runs[-1] = runs[-1][0], max(runs[-1][1], interval.end)
        else:
            runs.append((interval.start, interval.end))
    return runs


def last_of(intervals: Iterable[Interval]) -> Interval:
    return max(intervals, key=lambda interval: interval.end)


def score_of(interval: Interval) -> float:
    """Its score, or the lowest cosine if it has none."""
    return -1.0 if interval.score is None else interval.score
