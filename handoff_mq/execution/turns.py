"""Has waits return in the order in which they ended, so that a race has one winner.

Under `asyncio.wait(..., FIRST_COMPLETED)`, a handler that wakes may find several waits over. The
first one must still return first, and early enough for the handler to cancel the others.
"""

import asyncio
import itertools
from concurrent.futures import Future
from enum import IntEnum

_TURNS_TO_REACT = 5
"""Of the event loop, from a wait's return until the task that joins it has acted on that."""


class Rank(IntEnum):
    """The parts of the line, from its front."""

    RECORDED = 0
    """In the order of the journal."""
    UNSEEN = 1
    """Nobody has looked yet, so it may have ended before any that is behind it."""
    ENDED = 2
    """In the order of the times at which they ended."""


Place = tuple[Rank, int, int]
Line = dict[Place, Future[None]]
"""The waits of one attempt, which may be on any loop."""

_numbers = itertools.count()


class Turn:
    """One wait's place in the line. A wait that is still open has none."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._place: Place | None = None

    def move(self, rank: Rank, order: int = 0) -> None:
        place, turn = (rank, order, next(_numbers)), Future[None]()
        turn.set_running_or_notify_cancel()  # so that no follower can cancel it
        self._line[place] = turn
        self.leave()
        self._place = place

    def leave(self) -> None:
        if self._place:
            self._line.pop(self._place).set_result(None)
            self._place = None

    async def until_first(self) -> None:
        """It pauses first, for the waits that were started together with this one to join."""
        while place := self._place:
            for _ in range(_TURNS_TO_REACT):
                await asyncio.sleep(0)
            ahead = max((other for other in list(self._line) if other < place), default=None)
            if ahead is None:
                return
            if turn := self._line.get(ahead):
                await asyncio.wrap_future(turn)
