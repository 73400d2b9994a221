"""One track on the review page: its crops, when and where it was seen, and what its name or its score rests on."""

import base64
from collections.abc import Iterator

from reid_fast.core.types import MODALITIES
from reid_fast.formats.record import Crop, Interval
from reid_fast.onboard.record.crops import thumbnail_of
from reid_fast.onboard.record.diagrams import RouteMap, Timeline, path_in_picture
from reid_fast.onboard.record.history import History, last_of, score_of, stretches
from reid_fast.onboard.record.markup import Html, tag
from reid_fast.onboard.record.wording import clock_time, position, video_time

_THUMBNAILS = 2  # for each camera, on a brief card
_BASES = {
    "visible match": "looks like the enrolled visible pictures",
    "infrared match": "looks like the enrolled infrared pictures",
    "cross-modal match": "looks like pictures from the other kind of camera, which is weak evidence",
    "handover": "named in the other camera, and followed since",
    "learnt look": "found again by the look learnt while both cameras saw them",
}


def card(
    history: History, name: str | None, crops: list[Crop], timeline: Timeline, route: RouteMap, brief: bool
) -> Html:
    """The track as an element of the page.

    Args:
        history: The track.
        name: The one to list it under, if any. Crops, times and places are then those under the name.
        crops: The track's.
        timeline: The flight's.
        route: The flight's.
        brief: Whether to show only a few crops, and those small.
    """
    intervals = history.under(name)
    facts = [*_evidence(history, name), *_when_and_where(history, name)]
    return tag(
        "article",
        _title(history, name),
        _crop_rows([crop for crop in crops if crop.name == name], brief),
        _unclaimed_crops([crop for crop in crops if crop.name != name], brief),
        timeline.draw(history.intervals, name),
        tag("div", tag("dl", *facts), route.draw(intervals) or path_in_picture(intervals), class_="facts"),
        data_track=history.track,
    )


def _title(history: History, name: str | None) -> Html:
    track, best = tag("b", f"Track {history.track}"), history.best
    if name is not None:
        return tag("h3", tag("bdi", name, class_="name"), track)
    resemblance = best and tag("span", "closest to ", tag("bdi", best.nearest), " ", tag("b", f"{best.score:.2f}"))
    return tag("h3", track, resemblance)


def _evidence(history: History, name: str | None) -> Iterator[Html]:
    if name is None:
        if (best := history.best) and best.reason:
            yield _fact("No name", best.reason)
        return
    intervals = history.under(name)
    for basis in dict.fromkeys(interval.basis for interval in intervals):
        runs = stretches(interval for interval in intervals if interval.basis == basis)
        duration = sum(end - start for start, end in runs)
        meaning = f": {_BASES[basis]}" if basis and basis in _BASES else None
        yield _fact("Rests on", tag("b", basis), meaning, f" ({duration:.0f} s)" if duration >= 1 else " (briefly)")
    if (best := max(intervals, key=score_of)).score is not None:
        yield _fact("Best score", f"{best.score:.2f}")
    for other in history.names:
        if other != name:
            yield _fact("Doubt", "this track was also named ", tag("bdi", other))


def _when_and_where(history: History, name: str | None) -> Iterator[Html]:
    intervals, verb = history.under(name), "seen" if name is None else "named"
    last, very_last = last_of(intervals), last_of(history.intervals)
    yield _moment(f"First {verb}", intervals[0], intervals[0].start)
    yield _moment(f"Last {verb}", last, last.end)
    if very_last.end > last.end + 1:
        yield _moment("Track ends", very_last, very_last.end)


def _moment(label: str, interval: Interval, time: float) -> Html:
    clock, place = clock_time(interval.fix, later=time - interval.start), position(interval.fix)
    return _fact(
        label,
        tag("b", video_time(time)),
        clock and f" at {clock}",
        place and tag("span", "drone at ", tag("span", place, class_="position")),
    )


def _fact(label: str, *value: str | None) -> Html:
    return tag("div", tag("dt", label), tag("dd", *value))


def _unclaimed_crops(crops: list[Crop], brief: bool) -> Html | None:
    """A track can pass to someone else, so what it showed without the name is kept apart."""
    if not crops:
        return None
    return tag("details", tag("summary", "The same track without this name"), _crop_rows(crops, brief))


def _crop_rows(crops: list[Crop], brief: bool) -> Html:
    rows = []
    for modality in MODALITIES:
        shown = [(crop, crop.jpeg) for crop in crops if crop.modality == modality and crop.jpeg]
        if brief:
            best = sorted(shown, key=lambda pair: -pair[0].quality)[:_THUMBNAILS]
            shown = [(crop, thumbnail_of(jpeg)) for crop, jpeg in shown if (crop, jpeg) in best]
        if shown:
            rows.append(tag("div", *(_figure(crop, jpeg) for crop, jpeg in shown), class_=modality))
    return tag("div", *rows, class_="crops")


def _figure(crop: Crop, jpeg: bytes) -> Html:
    source = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    picture = tag("img", src=source, alt=crop.modality, loading="lazy", tabindex=-1)
    return tag("figure", picture, tag("figcaption", video_time(crop.time)))
