"""Ends an application's wait for a store that has stalled, which reports no error by itself."""

import asyncio
from contextvars import Context
from dataclasses import dataclass
from typing import Protocol

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import StoreUnavailable

_LOOK_SECONDS = 0.275
"""The last look comes just past the budget, so that a driver's own error can come first."""
_BYTES_PER_SECOND = 4 << 20
"""A large write gets one more second for each of these."""


@dataclass(slots=True)
class Pulse:
    """How one event loop's calls on the store are getting on."""

    beats: int = 0
    """How often the store has answered a write, or said that it is busy."""
    answers: int = 0
    """How often it has answered any call. A store that has stalled for writes may still read."""
    size: int = 0
    """The bytes of the latest write, if it went alone."""
    outage: str = ""
    """The store's latest error since the last beat."""

    def beat(self) -> None:
        self.beats += 1
        self.outage = ""


class Writer(Protocol):
    """A repository. One that borrows another's takes on its pulse at the first call."""

    pulse: Pulse
    waiting: "PatientCalls"


class PatientCalls:
    """The calls on one repository that have patience. One timer serves them all."""

    def __init__(self) -> None:
        self.calls: set[Patience] = set()
        self._is_looking = False

    def add(self, call: "Patience") -> None:
        self.calls.add(call)
        if not self._is_looking:
            self._look_later()

    def _look_later(self) -> None:
        self._is_looking = bool(self.calls)
        if self.calls:
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, context=Context())

    def _look(self) -> None:
        for call in [call for call in self.calls if call.has_run_out()]:
            self.calls.remove(call)
            call.task.cancel()
        self._look_later()


class Patience:
    """Cancels its block and raises `StoreUnavailable`, once the pulse has stopped for 5 s.

    A plain timeout would also fail a call that waits its turn in a long burst. This counts looks
    and not seconds, so the time for which the application blocks its loop is left out too.
    """

    def __init__(
        self, writer: Writer, size: int = 0, *, reads: bool = False, seconds: float = 0
    ) -> None:
        """`size` is how many bytes the block has to write. With `reads`, any answer is a sign of
        life. `seconds` is for a caller that would wait longer than the 5."""
        self._writer = writer
        self._size = size
        self._reads = reads
        self._seconds = max(seconds, BRIEF.outage)
        self._signs, self._silent_looks = -1, 0

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.task, self._cancels = task, task.cancelling()
        self._writer.waiting.add(self)

    def has_run_out(self) -> bool:
        """Takes one look."""
        pulse = self._writer.pulse
        signs = pulse.beats + pulse.answers * self._reads
        self._signs, self._silent_looks = signs, (self._silent_looks + 1) * (signs == self._signs)
        for_size = max(self._size, pulse.size) // _BYTES_PER_SECOND
        return self._silent_looks * _LOOK_SECONDS > self._seconds + for_size

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self in (calls := self._writer.waiting.calls):
            return calls.remove(self)
        if self.task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            silence = f"the store has not answered for {self._seconds:.0f} s"
            raise StoreUnavailable(self._writer.pulse.outage or silence) from None
