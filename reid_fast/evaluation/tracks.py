"""What may be compared when a ranking is scored on unlinked tracks."""

import numpy as np
from numpy.typing import NDArray

from reid_fast.data.dataset import SeenTogether, Trial, identities_of
from reid_fast.data.tracks import MIN_SECONDS_APART, are_apart

NO_COMPARABLE_TRACKS = (
    f"No test track can be scored. That takes one whose pictures are {MIN_SECONDS_APART:g} seconds apart, and who was "
    "seen together with somebody else. Add test footage with several people in view at once."
)


class ComparableTracks:
    """The gallery images that count for a query: its own track's from another time, and known strangers'.

    Any other track may show the query's person, so it is neither right nor wrong. A query with no known stranger is
    not scored, as it could not fail.

    Args:
        trial: Its identities are tracks.
        seen_together: The data set's.
    """

    def __init__(self, trial: Trial, seen_together: SeenTogether) -> None:
        self._queries, self._seen_together = trial.query, seen_together
        self._number = {track: k for k, track in enumerate(identities_of(trial.gallery))}
        self._tracks = np.array([self._number[sample.identity] for sample in trial.gallery])
        self._rows_of_track = np.split(np.argsort(self._tracks, kind="stable"), np.bincount(self._tracks).cumsum()[:-1])
        self._gallery = trial.gallery

    def __call__(self, rows: slice) -> NDArray[np.bool_]:
        """(query, gallery image), for the queries in these rows."""
        queries = self._queries[rows]
        is_stranger = np.zeros((len(queries), len(self._number)), bool)
        for row, query in enumerate(queries):
            others = self._seen_together.get(query.identity, ())
            is_stranger[row, [self._number[track] for track in others if track in self._number]] = True
        comparable = is_stranger[:, self._tracks]
        for row, query in enumerate(queries):
            if query.identity in self._number and is_stranger[row].any():
                own = self._rows_of_track[self._number[query.identity]]
                comparable[row, own] = [are_apart(query, self._gallery[column]) for column in own]
        return comparable
