"""Has waits return in the order in which they first ended, so that a race has one winner.

Under `asyncio.wait(..., FIRST_COMPLETED)`, a later call of the handler may find several waits over.
The first one must still return first, and early enough for the handler to cancel the others.
"""

import asyncio
from concurrent.futures import Future

_TURNS_TO_REACT = 5
"""Of the event loop, from a wait's return until the task that joins it has acted on that."""


class Turns:
    """A line of waits, which may be on any loop. A place is a position in the journal, or later."""

    def __init__(self) -> None:
        self._line: dict[int, Future[None]] = {}

    def join(self, place: int) -> None:
        self._line[place] = Future()
        self._line[place].set_running_or_notify_cancel()  # so that no follower can cancel it

    def leave(self, place: int) -> None:
        self._line.pop(place).set_result(None)

    async def until_first(self, place: int) -> None:
        """It pauses first, for the waits that were started together with this one to join."""
        while True:
            for _ in range(_TURNS_TO_REACT):
                await asyncio.sleep(0)
            ahead = max((other for other in list(self._line) if other < place), default=None)
            if ahead is None:
                return
            if turn := self._line.get(ahead):
                await asyncio.wrap_future(turn)
