"""`found` and `lost`."""

import json

from hypothesis import given
from hypothesis import strategies as st

from reid_fast.onboard.tracking.events import Events
from reid_fast.onboard.tracking.results import Track


def track(number, name):
    return Track(number, 0, (1.234, 2, 3, 4), name, "ana", 0.87654, basis="visible match" if name else None)


def events_of(*stretches):
    """From (seconds, tracks) stretches at ten frames a second: when each event came, and what it said."""
    events, frames = Events(), [tracks for seconds, tracks in stretches for _ in range(round(10 * seconds))]
    timed = [(k / 10, event) for k, tracks in enumerate(frames) for event in events.update(k / 10, tracks)]
    timed += [("end", event) for event in events.finish()]
    return [(when, event.event, event.name, event.track, event.time) for when, event in timed]


def test_a_person_is_found_once_lost_once_and_found_again():
    assert events_of((1, [track(1, None)]), (4, [track(1, "ana")]), (3, []), (1, [track(5, "ana")])) == [
        (1.0, "found", "ana", 1, 1.0),
        (7.0, "lost", "ana", 1, 4.9),
        (8.0, "found", "ana", 5, 8.0),
        ("end", "lost", "ana", 5, 8.9),
    ]


def test_passers_by_give_no_events():
    assert events_of((3, [track(1, None)]), (3, [])) == []


def test_a_lapse_or_a_new_id_is_no_event():
    lapses = (1, [track(1, "ana")]), (1.5, []), (1, [track(2, "ana")]), (8, [track(2, None)]), (1, [track(2, "ana")])
    assert events_of(*lapses) == [(0.0, "found", "ana", 1, 0.0), ("end", "lost", "ana", 2, 12.4)]


def test_a_track_that_goes_on_without_the_name_is_lost_in_the_end():
    assert events_of((1, [track(1, "ana")]), (20, [track(1, None)]))[1:] == [(11.0, "lost", "ana", 1, 0.9)]


def test_a_track_under_another_name_no_longer_holds_the_first():
    assert events_of((1, [track(1, "ana")]), (3, [track(1, "bo")]))[2] == (3.0, "lost", "ana", 1, 0.9)


def test_an_event_as_json():
    (event,) = Events().update(1 / 3, [track(4, "ana")])
    expected = {"event": "found", "name": "ana", "track": 4, "time": 0.3333, "box": [1.23, 2, 3, 4]}
    expected |= {"infrared_box": None, "score": 0.8765, "basis": "visible match"}
    assert json.loads(json.dumps(event.as_json())) == expected


@given(st.lists(st.tuples(st.floats(0.1, 3), st.permutations(["ana", "bo", None, None]), st.integers(0, 3))))
def test_found_and_lost_take_turns(stretches):
    frames = [(seconds, [track(*pair) for pair in enumerate(names[:count])]) for seconds, names, count in stretches]
    events = events_of(*frames)
    for name in ("ana", "bo"):
        kinds = [event[1] for event in events if event[2] == name]
        assert kinds == ["found", "lost"] * (len(kinds) // 2)
        assert bool(kinds) == any(each.name == name for _, tracks in frames for each in tracks)
