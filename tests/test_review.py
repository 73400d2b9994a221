"""`reid-fast review`: the page and the GeoJSON."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid_fast.formats.record import DATABASE, Fix, Interval, Leg
from reid_fast.onboard.record import page, review
from reid_fast.onboard.record.crops import from_jpeg, thumbnail_of, to_jpeg
from reid_fast.onboard.record.diagrams import RouteMap, Timeline
from reid_fast.onboard.record.history import LEADS_EACH, histories_of, rank
from reid_fast.onboard.record.markup import tag
from reid_fast.onboard.record.review import write_review
from reid_fast.onboard.record.wording import video_time
from tests.browser import browser, needs_browser
from tests.flights import SEARCH, Walk, video_with_telemetry, write_flight

AWKWARD_NAME = "</h3><script>document.title='x'</script><img src=a onerror=\"alert(1)\"> &amp; 李 مريم"


class Parsed(HTMLParser):
    """`tags` in order with their attributes, all the `text`, and by track the text and the crops' cameras of a card."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.cards, self.crops, self._track = [], "", {}, {}, None
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, attributes := dict(attributes)))
        if name == "article":
            self._track = int(attributes["data-track"])
            self.cards[self._track], self.crops[self._track] = "", []
        if name == "img":
            self.crops[self._track].append(attributes["alt"])

    def handle_endtag(self, name):
        if name == "article":
            self._track = None

    def handle_data(self, text):
        self.text += text
        if self._track is not None:
            self.cards[self._track] += text


@pytest.fixture
def flight(tmp_path):
    return write_flight(tmp_path / "flight", SEARCH, video=video_with_telemetry(tmp_path))


def interval(track=1, start=0, end=0, score=None, camera="visible", nearest="ana", position=(None, None)):
    return Interval(track, start, end, None, None, nearest, score, None, Fix(None, *position), {camera: (0, 0, 1, 1)})


def test_the_page_has_the_named_then_leads_by_score_then_the_rest(cli, flight):
    assert cli("review", flight).out.split() == [str(flight / "review.html"), str(flight / "review.geojson")]
    shown = Parsed((flight / "review.html").read_text())
    assert list(shown.cards) == [1, 3, 2, 7]
    assert "1 person named2 leads1 other track" in shown.text
    assert set(shown.crops[1]) == {"visible", "infrared"}
    for words in (
        "Rests onvisible match",
        "Rests onhandover",
        "First named0:02.0 at 2024-05-07 00:00:00drone at 47.002",
    ):
        assert words in shown.cards[1]
    assert "closest to ana 0.60" in shown.cards[3]
    assert "the drone's, not the person's" in shown.text


def test_the_page_refers_to_nothing_outside_and_a_name_stays_text(tmp_path):
    walks = [Walk(1, 0, 2, name=AWKWARD_NAME, score=1), Walk(2, 0, 2, nearest=AWKWARD_NAME, score=0.5)]
    (path,) = write_review(write_flight(tmp_path, walks))
    shown = Parsed(path.read_text())
    assert shown.text.count(AWKWARD_NAME) == 2
    assert "script" not in dict(shown.tags)
    links = [value for _, attributes in shown.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith(("#", "data:image/jpeg")) for link in links)
    assert "url(" not in shown.text
    assert "In the visible picture" in shown.cards[1]


@given(st.lists(st.sampled_from([*"<>&'\"= a李", "&lt;", "</p>", "<!--", "&#60"])).map("".join))
def test_any_text_comes_back_from_the_markup(text):
    shown = Parsed(tag("p", text, title=text))
    assert (shown.tags, shown.text) == ([("p", {"title": text})], text)


def test_low_cross_modal_scores_still_make_leads():
    visible = [interval(k, k, k, 0.5 + k / 100) for k in range(LEADS_EACH + 2)]
    others = [interval(50, score=0.1, camera="infrared"), interval(51, score=0.2, nearest="bo"), interval(52, 9, 9)]
    ranking = rank(histories_of(visible + others))
    assert [history.track for history in ranking.leads] == [*range(LEADS_EACH + 1, 1, -1), 51, 50]
    assert [history.track for history in ranking.others] == [0, 1, 52]


def test_a_timeline_joins_neighbours_and_shows_gaps():
    timeline = Timeline([Leg(100, 100, Fix()), Leg(199, 199.4, Fix())])
    drawn = timeline.draw([interval(1, 100, 101), interval(1, 101.2, 102), interval(1, 150, 160)], None)
    assert re.findall(r"M(\d+) 0H(\d+)", drawn) == [("0", "26"), ("500", "606")]


@pytest.mark.parametrize("west", [8.0, 179.9995])
def test_the_map_has_north_up_and_east_to_the_right_at_one_scale(west):
    south_west, north_east = (60, west), (60.001, (west + 0.002 + 180) % 360 - 180)
    route = RouteMap([Leg(0, 0, Fix(None, *position)) for position in (south_west, north_east)])
    assert "M86 264h0M314 36h0" in route.draw([interval(position=south_west), interval(position=north_east)])


def test_times_read_as_on_a_player():
    assert list(map(video_time, (0, 59.96, 754.32, 3600))) == ["0:00.0", "1:00.0", "12:34.3", "1:00:00.0"]


def test_geojson_has_longitude_first_and_says_whose_position_it_is(flight):
    collection = json.loads(write_review(flight)[1].read_text())
    first_named = next(feature for feature in collection["features"] if feature["properties"]["name"])
    assert first_named["geometry"] == {"type": "Point", "coordinates": [-8.5, 47.002]}
    expected = {"position_of": "drone", "track": 1, "name": "ana", "basis": "visible match", "nearest": "ana"}
    expected |= {"score": 0.95, "cameras": "visible, infrared", "start": 2, "end": 2}
    assert first_named["properties"] == expected | {"clock": "2024-05-07T00:00:00.000"}
    assert {feature["properties"]["track"] for feature in collection["features"]} == {1, 2, 3, 7}


def test_files_are_replaced_only_with_overwrite_and_the_record_never(cli, flight):
    Path("mine.geojson").write_text("mine")
    assert "mine.geojson exists already" in cli("review", flight, "--out", "mine.html").err
    assert (Path("mine.geojson").read_text(), Path("mine.html").exists()) == ("mine", False)
    assert "is an input" in cli("review", flight, "--out", flight / DATABASE, "--overwrite").err
    assert "is a folder" in cli("review", flight, "--out", ".", "--overwrite").err
    assert cli("review", flight, "--out", "mine.html", "--overwrite").ok
    assert json.loads(Path("mine.geojson").read_text())["type"] == "FeatureCollection"


def test_a_track_that_outlasts_its_name_shows_where_it_ended(tmp_path):
    walks = [Walk(1, 0, 2, name="ana", score=0.9), Walk(1, 2, 6)]
    path, _ = write_review(write_flight(tmp_path / "flight", walks, video=video_with_telemetry(tmp_path)))
    card = Parsed(path.read_text()).cards[1]
    assert "pictures (2 s)" in card
    assert "Last named0:01.8 at 2024-05-06 23:59:59drone at 47.00100°N" in card
    assert "Track ends0:05.8 at 2024-05-07 00:00:03drone at 47.00500°N" in card


def test_a_flight_with_nobody_has_a_page(tmp_path):
    (path,) = write_review(write_flight(tmp_path, [], seconds=1))
    assert "Nobody else was seen" in path.read_text()


@pytest.mark.parametrize("modality", ["visible", "infrared"])
def test_a_thumbnail_is_the_crop_at_half_its_size(modality):
    crop = cv2.resize(np.random.default_rng(0).integers(256, size=(32, 12, 3), dtype=np.uint8), (96, 256))
    stored = to_jpeg(crop, modality, "rgb")
    thumbnail, expected = from_jpeg(thumbnail_of(stored)), cv2.resize(from_jpeg(stored), (48, 128))
    assert thumbnail.shape == expected.shape
    assert np.abs(thumbnail.astype(int) - expected).mean() < 12  # JPEG's loss; another crop would differ by 50


def test_late_cards_are_brief_and_too_many_are_refused(cli, flight, monkeypatch):
    monkeypatch.setattr(page, "_FULL_CARDS", 2)
    crops = Parsed(write_review(flight)[0].read_text()).crops
    assert (len(crops[3]), len(crops[2])) == (3, 2)
    monkeypatch.setattr(review, "MAX_TRACKS", 3)
    assert "a page holds 3" in cli("review", flight, "--overwrite").err


@needs_browser
@pytest.mark.full
def test_in_a_browser(tmp_path):
    walks = [*SEARCH, Walk(9, 3, 5, name=AWKWARD_NAME, score=0.9)]
    path, _ = write_review(write_flight(tmp_path / "flight", walks, video=video_with_telemetry(tmp_path)))
    with browser() as tab:
        for width in (1440, 360):
            tab.open(path, width, 3000)
            tab.wait_until_drawn()
            assert tab.evaluate("[...document.querySelectorAll('.name')].map(h => h.innerText)") == [
                "ana",
                AWKWARD_NAME,
            ]
            assert tab.evaluate("document.title") == "Review of DJI_0001.MP4"
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            heights = "Promise.all([...document.querySelectorAll('article > .crops img')].map(i => i.decode().then("
            assert set(tab.evaluate(heights + "() => i.naturalHeight)))")) == {40}
            requests = [each["request"]["url"] for each in tab.reported("Network.requestWillBeSent")]
            assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
            assert tab.reported("Log.entryAdded") == []
        assert tab.evaluate("const crop = document.images[0]; crop.focus(); crop.height") == 384
