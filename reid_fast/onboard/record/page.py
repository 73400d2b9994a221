"""The review page: one HTML file with no script, which loads nothing."""

from collections.abc import Iterator
from importlib.resources import files

from reid_fast.formats.record import Leg
from reid_fast.onboard.record.cards import card
from reid_fast.onboard.record.diagrams import RouteMap, Timeline
from reid_fast.onboard.record.history import LEADS_EACH, History, Ranking
from reid_fast.onboard.record.markup import Html, tag
from reid_fast.onboard.record.reader import Record
from reid_fast.onboard.record.wording import clock_time, counted, video_time

_FULL_CARDS = 300  # those after them are brief, which keeps the page of a long flight small
_CARDS_PER_GROUP = 60  # a browser lays a group out only when it nears the window. Rows of 1 to 6 cards fill it
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Page:
    """The page of one record. Crops are read a track at a time, so they are never all in memory.

    Args:
        record: It has to stay open while the parts are made.
        legs: The record's.
        ranking: Its tracks.
    """

    def __init__(self, record: Record, legs: list[Leg], ranking: Ranking) -> None:
        self._record, self._legs, self._ranking = record, legs, ranking
        self._timeline, self._route = Timeline(legs), RouteMap(legs)
        self._cards_made = 0

    def parts(self) -> Iterator[str]:
        """The HTML, piece by piece."""
        named, leads, others = self._ranking
        title = f"Review of {self._record.about.video or 'a flight'}"
        yield '<!doctype html><html lang="en">'
        yield _head(title)
        yield "<body>"
        yield tag(
            "nav",
            tag("a", counted(len(named), "person named", "people named"), href="#named"),
            tag("a", counted(len(leads), "lead", "leads"), href="#leads"),
            tag("a", counted(len(others), "other track", "other tracks"), href="#others"),
        )
        yield self._header(title)

        note = "Nobody was named, which does not mean that nobody enrolled was there."
        order = "In the order in which they were found. A timeline is green while the track had the name."
        yield _heading("named", "Named", order if named else note)
        yield from self._cards([(history, name) for name, histories in named.items() for history in histories])

        note = (
            f"Not named, highest score first: for each enrolled person, the {LEADS_EACH} closest tracks in visible "
            f"light and the {LEADS_EACH} closest in infrared alone. Scores across the two kinds of camera are lower."
        )
        yield _heading("leads", "Leads", note if leads else "No unnamed track has a score from a gallery.")
        yield from self._cards([(history, None) for history in leads])

        note = "In order of appearance. One person may have several tracks."
        yield _heading("others", "Everyone else", note if others else "Nobody else was seen.")
        yield from self._cards([(history, None) for history in others])
        yield "</body></html>\n"

    def _header(self, title: str) -> Html:
        about, timeline = self._record.about, self._timeline
        clocks = [clock for leg in self._legs if (clock := clock_time(leg.fix))]
        start, end = video_time(timeline.start), video_time(timeline.end)
        notes = [f"From {start} to {end} of the video, with the model {about.model}."]
        if clocks:
            whose = "" if clocks[0].endswith("UTC") else ", on the drone's clock"
            notes.append(f"From {clocks[0]} to {clocks[-1]}{whose}.")
        overview = None
        if self._route.has_route:
            notes.append("Every position is the drone's, not the person's, who may be far from it.")
            overview = self._route.overview(
                interval
                for name, histories in self._ranking.named.items()
                for history in histories
                for interval in history.under(name)
            )
        else:
            notes.append("The drone's position is not known, so each track shows its place in the picture.")
        notes.append("A name rests on clothes and build, and is no proof. Check the crops: click one to enlarge it.")
        warning = "This record is incomplete: its run was still going, was killed, or could not write it all."
        text = tag(
            "div",
            tag("h1", title),
            None if about.complete else tag("p", warning, class_="warning"),
            *(tag("p", note) for note in notes),
        )
        return tag("header", text, overview)

    def _cards(self, tracks: list[tuple[History, str | None]]) -> Iterator[Html]:
        """For tracks, each with the name under which it is listed."""
        for first in range(0, len(tracks), _CARDS_PER_GROUP):
            cards = [self._card(history, name) for history, name in tracks[first : first + _CARDS_PER_GROUP]]
            yield tag("div", *cards, class_="cards", style=f"--cards:{len(cards)}")

    def _card(self, history: History, name: str | None) -> Html:
        self._cards_made += 1
        brief = self._cards_made > _FULL_CARDS
        return card(history, name, self._record.crops(history.track), self._timeline, self._route, brief)


def _head(title: str) -> Html:
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(files("reid_fast.onboard.record").joinpath("page.css").read_text("utf-8"))),
    )


def _heading(anchor: str, title: str, note: str) -> Html:
    return tag("hgroup", tag("h2", title), tag("p", note), id=anchor)
