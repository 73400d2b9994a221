"""DJI's .SRT files. The lines here are made up, in the forms that the aircraft write."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid_fast import ReidError
from reid_fast.formats.record import Fix
from reid_fast.onboard.record import telemetry
from reid_fast.onboard.record.telemetry import Telemetry, telemetry_beside
from tests.flights import subtitles

LABELLED = '<font size="28">FrameCnt: 1\n2024-05-06 07:08:09.250\n[latitude: 46.5] [longitude: -7.25] </font>'
CLOCK = "2024-05-06T07:08:09"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("subtitles") / "flight.SRT"

    def reading(text):
        path.write_bytes(text.encode())
        return Telemetry(path)

    return reading


@pytest.mark.parametrize(
    ("text", "clock"),
    [
        (LABELLED, f"{CLOCK}.250"),
        ("2024-05-06 07:08:09,250,999\n[latitude : 46.5] [longtitude : -7.25] [altitude: 3.0]", f"{CLOCK}.250"),
        ("HOME(-7.0,46.0) 2024.5.6 7:08:09\nGPS(-7.25,46.5,16) BAROMETER:1.9", f"{CLOCK}.000"),
        ("2024.05.06 07:08:09\nGPS(46.5,-7.25,0.0M) BAROMETER:0.3M", f"{CLOCK}.000"),
        ("F/5.6, SS 400, GPS (-7.25, 46.5, 15), HOME (-7.0, 46.0, -5.9m), G.PRY (-2.4°, 0.0°, 1.4°)", None),
        ("F/5.6, RTK (-7.25, 46.5, 24), D 1.0m", None),
        ("[latitude : 0.81157810] [longtitude : -0.12653637]", None),  # radians
    ],
)
def test_each_aircraft_s_form_gives_the_same_place(read, text, clock):
    assert read(subtitles([text])).at(0) == Fix(clock, 46.5, -7.25)


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("GPS(N/A,N/A,3)", (None, None)),
        ("GPS(0.0000,0.0000,0)", (None, None)),
        ("[latitude: 0.000000] [longitude: 0.000000]", (None, None)),
        ("[latitude: 146.5] [longitude: 7.25]", (None, None)),
        ("[latitude: 46.5] [longitude: 7.2", (None, None)),
        ("GPS(46.5,7.25,69.9)", (None, None)),  # either could be the latitude
        ("GPS(46.5,117.25,69.9)", (46.5, 117.25)),
        ("[latitude: 51.5] [longitude: 0.000000]", (51.5, 0)),
    ],
)
def test_a_position_is_never_guessed(read, text, position):
    assert read(subtitles([LABELLED, f"2024.05.06 07:08:09\n{text}"])).at(1) == Fix(f"{CLOCK}.000", *position)


def test_the_clock_runs_within_a_cue_and_nothing_holds_far_outside(read):
    flight = read(subtitles([LABELLED], start=1) + subtitles([LABELLED.replace("46.5", "46.6")], start=3600))
    assert flight.at(0) == Fix("2024-05-06T07:08:08.250", 46.5, -7.25)
    assert flight.at(1.5) == Fix(f"{CLOCK}.750", 46.5, -7.25)
    assert flight.at(3600.1).latitude == 46.6
    assert flight.at(60) == flight.at(3605) == flight.at(-5) == Fix()


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\n\n", "\r\r\n"])
def test_line_ends_and_a_byte_order_mark_change_nothing(read, line_end):
    text = "\ufeff" + subtitles([LABELLED, LABELLED.replace("46.5", "46.6")]).replace("\n", line_end)
    assert [read(text).at(time).latitude for time in (0, 1)] == [46.5, 46.6]


def test_cues_without_spans_are_timed_by_their_clock(read):
    text = "".join(f"{k}\n2024.05.06 07:08:0{k}\n[latitude : 4{k}.5] [longtitude : 7.5]\n\n" for k in range(1, 5))
    assert read(text).at(2.5) == Fix("2024-05-06T07:08:03.500", 43.5, 7.5)


@given(st.integers(0, 250), st.sampled_from(["", "\0\0", "7]", "\ufffd)"]))
def test_a_file_that_was_cut_off_gives_no_wrong_place(read, length, rubbish):
    rest = subtitles([LABELLED, "GPS(-7.25,46.5,16)"], start=1)[:length]
    flight = read(subtitles([LABELLED]) + rest + "\0" + rubbish)
    assert {flight.at(time)[1:] for time in range(4)} <= {(46.5, -7.25), (None, None)}


def test_the_file_beside_a_video_is_found_and_a_useless_one_only_warns(tmp_path, caplog):
    assert telemetry_beside(tmp_path / "a.b.MP4") is None
    (tmp_path / "a.b.srt").write_text(subtitles([LABELLED]))
    assert telemetry_beside(tmp_path / "a.b.MP4").at(0).latitude == 46.5
    (tmp_path / "a.b.srt").write_text(subtitles(["Good evening."]))
    assert telemetry_beside(tmp_path / "a.b.MP4") is None
    assert "no clock time or position" in caplog.text


def test_a_huge_file_is_refused(read, monkeypatch):
    monkeypatch.setattr(telemetry, "MAX_BYTES", 10)
    with pytest.raises(ReidError, match="larger than"):
        read(subtitles([LABELLED]))
