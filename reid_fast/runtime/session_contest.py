"""Choosing among several sessions of one detector, by the pictures that it is given."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.runtime.contest import Candidate, Winners, winner
from reid_fast.runtime.engine import Session, Tensors

logger = logging.getLogger(__name__)

# Whether a rival's outputs (second) show the same people as the exact ones (first). None if nobody is there.
Agree = Callable[[Tensors, Tensors], bool | None]
OpenSession = Callable[[], Session]

INPUTS_TO_COMPARE = 16


class SessionPool(Session):
    """Lets several threads run a network at once: a call that finds no idle session opens one."""

    def __init__(self, open_session: OpenSession) -> None:
        self._open_session = open_session
        self._idle: list[Session] = []

    def run(self, inputs: Tensors) -> Tensors:
        session = self._take() or self._open_session()
        try:
            return session.run(inputs)
        finally:
            self._idle.append(session)

    def close(self) -> None:
        while session := self._take():
            session.close()

    def _take(self) -> Session | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


class SessionContest(Session):
    """Gives the exact session's outputs until a faster one has proved itself, and from then on that one's.

    Only pictures of people can show whether a rival finds the same people. So the rivals run beside the exact session
    on such inputs as they come, which spreads the work over many frames. One that disagrees drops out, and the fastest
    of the others is remembered for this machine.

    Args:
        openers: By name. The first is the exact session, and the others are its rivals.
        agree: Compares two sessions' outputs for one input.
        winners: Where the result is kept.
        name: Under which it is kept.
    """

    def __init__(self, openers: Mapping[str, OpenSession], agree: Agree, winners: Winners, name: str) -> None:
        self._openers, self._agree, self._winners, self._name = openers, agree, winners, name
        self._exact, *rivals = openers
        remembered = winners.get(name) or ""
        first = remembered if remembered in openers else self._exact
        self._in_use: tuple[str, Session] = first, SessionPool(openers[first])
        self._is_decided = remembered in openers or not rivals
        self._unopened = [] if self._is_decided else rivals
        self._rivals: dict[str, Session] = {}  # those that are open, and have agreed so far
        self._durations: dict[str, deque[float]] = {name: deque(maxlen=INPUTS_TO_COMPARE) for name in openers}
        self._dropped: list[Candidate] = []
        self._lock = threading.Lock()  # held while the rivals run, and while the session in use changes

    def prepare(self, example: Tensors, probes: Iterable[Tensors]) -> Tensors:
        """Do now whatever is slow the first time, and give the outputs for `example`.

        With `probes`, which show people, the contest is decided too.
        """
        outputs = self._in_use[1].run(example)
        if self._is_decided:
            return outputs
        while self._unopened:
            self._admit_rival(example)
        for probe in probes:
            self._compare(probe, *_timed(self._in_use[1], probe))
        had_probes = bool(self._durations[self._exact])
        if had_probes or not self._rivals:
            self._decide()
        return outputs

    def run(self, inputs: Tensors) -> Tensors:
        name, session = self._in_use
        outputs, seconds = _timed(session, inputs)
        if not self._is_decided and self._shows_people(outputs):
            with self._lock:
                self._try_rivals(inputs, outputs, seconds)
        if name == self._exact or _all_finite(outputs):
            return outputs
        with self._lock:
            if self._in_use[0] == name:  # another thread may have been first
                logger.warning(f"The detector overflowed in {name}, and runs in {self._exact} from now on.")
                self._keep(self._exact)
        return self.run(inputs)

    def close(self) -> None:
        for session in (self._in_use[1], *self._rivals.values()):
            session.close()

    def _shows_people(self, outputs: Tensors) -> bool:
        return self._agree(outputs, outputs) is not None

    def _try_rivals(self, inputs: Tensors, expected: Tensors, exact_seconds: float) -> None:
        if self._is_decided:  # while this thread waited for its turn
            return
        if self._unopened:  # one at a time, so that no frame waits for them all
            self._admit_rival(inputs)
        self._compare(inputs, expected, exact_seconds)
        if not self._unopened and all(len(self._durations[name]) == INPUTS_TO_COMPARE for name in self._rivals):
            self._decide()

    def _admit_rival(self, inputs: Tensors) -> None:
        name = self._unopened.pop(0)
        self._rivals[name] = SessionPool(self._openers[name])
        with self._dropping_on_error(name):
            self._rivals[name].run(inputs)  # opens it; and a first call is slow

    def _compare(self, inputs: Tensors, expected: Tensors, exact_seconds: float) -> None:
        self._durations[self._exact].append(exact_seconds)
        for name, session in list(self._rivals.items()):
            with self._dropping_on_error(name):
                outputs, seconds = _timed(session, inputs)
                self._durations[name].append(seconds)
                if not (_all_finite(outputs) and self._agree(expected, outputs)):
                    raise ReidError(f"it does not find the same people as {self._exact}.")

    @contextmanager
    def _dropping_on_error(self, rival: str) -> Iterator[None]:
        try:
            yield
        except ReidError as error:
            self._dropped.append(Candidate(rival, failure=str(error)))
            self._rivals.pop(rival).close()

    def _decide(self) -> None:
        # The other threads of a frame loop can only make a call slower, so the quick calls tell most.
        timed = [
            Candidate(name, 1e3 * float(np.quantile(self._durations[name], 0.25)))
            for name in (self._exact, *self._rivals)
            if self._durations[name]
        ]
        for candidate in timed + self._dropped:
            logger.info(f"Detector: {candidate}")
        self._keep(winner(timed) or self._exact)

    def _keep(self, name: str) -> None:
        sessions = dict([self._in_use]) | self._rivals
        self._in_use = name, sessions.pop(name) if name in sessions else SessionPool(self._openers[name])
        self._rivals, self._is_decided = {}, True
        for session in sessions.values():
            session.close()
        self._winners.remember(self._name, name)


def _timed(session: Session, inputs: Tensors) -> tuple[Tensors, float]:
    start = time.perf_counter()
    return session.run(inputs), time.perf_counter() - start


def _all_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors.values())
