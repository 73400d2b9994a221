"""A stream's packets as numbered and timed frames, from any time on.

No container says how many frames come before a time, so its index cannot give a frame's number. Packets are therefore
counted from the beginning, which costs only their reading, and decoding starts shortly before the time that is wanted.
"""

import bisect
import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
from av.container import InputContainer

from reid_fast.onboard.video.frames import FrameClock

logger = logging.getLogger(__name__)

# These store decoding times only. With B-frames, the display times that FFmpeg makes up for them are out of order.
_FORMATS_WITHOUT_DISPLAY_TIMES = ("avi", "asf")
_NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS marks formats such as a camera's JPEG stream, for which they are made up
_FRAMES_TO_CONFIRM = 30  # in a row that have to come out as their packets foretold, before packets stand for frames
_MAX_PACKETS_TO_CONFIRM = 1000
_MAX_GROUP_BYTES = 256 << 20
_MARGIN_SECONDS = 0.25  # intra refresh can take a frame more than its group to give a whole picture
_WARM_UP = -(2**62)  # a timestamp that marks the frames which are decoded only because later ones refer to them


class DecodedFrame(NamedTuple):
    number: int
    time: float
    picture: av.VideoFrame


class _Timeline:
    """The number and the time of the latest frame."""

    def __init__(self, clock: FrameClock, seconds_per_tick: Fraction | None) -> None:
        self.number, self.time = 0, 0.0
        self._clock, self._seconds_per_tick = clock, seconds_per_tick

    def advance(self, timestamps: Iterable[int | None]) -> None:
        """Count frames with these timestamps, in the stream's ticks and in the order in which they are shown."""
        for ticks in timestamps:
            self.number += 1
            seconds = float(ticks * self._seconds_per_tick) if ticks is not None and self._seconds_per_tick else None
            self.time = self._clock.time_of(self.number, seconds)


class Decoder:
    """Decodes a container's first video stream, once.

    Args:
        container: The open file or stream.
        clock: Times its frames.
        name: What messages call it.
    """

    def __init__(self, container: InputContainer, clock: FrameClock, name: str) -> None:
        self._stream, self._name = container.streams.video[0], name
        self._has_timestamps = not container.format.flags & _NO_TIMESTAMPS
        self._has_display_times = container.format.name not in _FORMATS_WITHOUT_DISPLAY_TIMES
        tick = self._stream.time_base if self._has_timestamps else None
        self._timeline = _Timeline(clock, Fraction(tick.numerator, tick.denominator) if tick else None)
        self._warming_up = False
        self._warned = False

    def frames(self, packets: Iterable[av.Packet], start: float = 0.0) -> Iterator[DecodedFrame]:
        """Every frame from `start` seconds on, and some before. Numbers and times do not depend on `start`."""
        packets = iter(packets) if self._has_timestamps else _with_timestamps(packets)
        if start > 0:
            forecast = _Forecast()
            for packet in itertools.islice(packets, _MAX_PACKETS_TO_CONFIRM):
                forecast.expect(packet)
                for frame in self._decode(packet):
                    forecast.check(frame.picture.pts, self._timestamp(frame.picture))
                    yield frame
                if forecast.is_confirmed:
                    packets = self._skip(packets, forecast, start)
                    break
        for packet in packets:
            yield from self._decode(packet)

    def _decode(self, packet: av.Packet) -> Iterator[DecodedFrame]:
        try:
            pictures = [picture for picture in packet.decode() if isinstance(picture, av.VideoFrame)]
        except av.InvalidDataError:
            if not self._warming_up:
                self._count_damaged_frame()
            return
        for picture in pictures:
            if picture.pts != _WARM_UP:
                self._warming_up = False
                self._timeline.advance([self._timestamp(picture)])
                yield DecodedFrame(self._timeline.number, self._timeline.time, picture)

    def _timestamp(self, picture: av.VideoFrame) -> int | None:
        return picture.pts if self._has_display_times else picture.dts

    def _count_damaged_frame(self) -> None:
        """So that the frames after it keep their numbers."""
        if not self._warned:
            logger.warning(f"{self._name} has damaged frames, which are skipped.")
        self._warned = True
        self._timeline.number += 1

    def _skip(self, packets: Iterator[av.Packet], forecast: "_Forecast", start: float) -> Iterator[av.Packet]:
        """Read on to the group of pictures that holds `start`, and give the packets that are to be decoded.

        Those begin one group earlier, as a group may refer to the one before it: with an open GOP, or intra refresh.
        """
        earlier: list[av.Packet] = []  # the last group that lies wholly before `start`
        passed, groups_passed = self._timeline, 0  # the timeline at its end
        group, keyframe = _read_group([], packets)  # the rest of the one that the decoder is in
        while keyframe and all(packet.pts is not None for packet in group):
            ahead = copy.deepcopy(passed)
            ahead.advance(forecast.timestamps_to_end_of(group))
            if ahead.time >= start - _MARGIN_SECONDS:
                break
            earlier, passed, groups_passed = group, ahead, groups_passed + 1
            group, keyframe = _read_group(keyframe, packets)
        if groups_passed > 1:
            self._stream.codec_context.flush_buffers()
            self._timeline, self._warming_up = passed, True
            for packet in earlier:
                packet.pts = _WARM_UP
        return itertools.chain(earlier, group, keyframe, packets)


class _Forecast:
    """Foretells frames from their packets, and learns whether that works for this stream.

    It does not where a packet is half a frame or an unseen one, or where packets lack display times.
    """

    def __init__(self) -> None:
        self._keyframes = 0
        # Timestamps start again where recordings were joined, so each is paired with the count of keyframes so far.
        self._expected: list[tuple[int, int]] = []  # in the order in which they are shown
        self._right_in_a_row = 0

    @property
    def is_confirmed(self) -> bool:
        return self._right_in_a_row >= _FRAMES_TO_CONFIRM

    def expect(self, packet: av.Packet) -> None:
        self._keyframes += packet.is_keyframe
        if packet.pts is None:
            self._right_in_a_row = 0
        elif not packet.is_discard:  # an edit list hides those
            bisect.insort(self._expected, (self._keyframes, packet.pts))

    def check(self, pts: int | None, timestamp: int | None) -> None:
        """Compare a decoded frame, whose packet had `pts` and which is timed by `timestamp`, with the next expected."""
        expected = [ticks for _, ticks in self._expected]
        self._right_in_a_row = self._right_in_a_row + 1 if expected[:1] == [timestamp] == [pts] else 0
        if pts in expected:
            del self._expected[: expected.index(pts) + 1]

    def timestamps_to_end_of(self, group: list[av.Packet]) -> list[int]:
        """In order, those of the frames that are still expected and of this group's. They are expected no more."""
        for packet in group:
            self.expect(packet)
        expected, self._expected = self._expected, []
        return [ticks for _, ticks in expected]


def _with_timestamps(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """A raw stream has none, so each packet's place serves to tell which frame came from it."""
    for place, packet in enumerate(packets):
        if packet.size:
            packet.pts = place
        yield packet


def _read_group(first: list[av.Packet], packets: Iterator[av.Packet]) -> tuple[list[av.Packet], list[av.Packet]]:
    """`first` and the packets up to the next keyframe; and that keyframe, unless the stream or the room ends first."""
    group, size = list(first), 0
    for packet in packets:
        if packet.is_keyframe:
            return group, [packet]
        group.append(packet)
        size += packet.size
        if size > _MAX_GROUP_BYTES:
            break
    return group, []
