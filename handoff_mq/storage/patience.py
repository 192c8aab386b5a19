"""Ends an application's wait for a store that has stalled, which reports no error by itself."""

import asyncio
from dataclasses import dataclass
from typing import Any, Protocol

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import StoreUnavailable

_LOOK_SECONDS = 1.1
"""Five end just past the budget, so that a driver's own error, which says more, can come first."""
_BYTES_PER_LOOK = 4 << 20
"""A large write gets one more look for each of these."""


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
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._look(-1, 0)

    def _look(self, seen: int, silent_looks: int) -> None:
        loop, pulse = asyncio.get_running_loop(), self._writer.pulse
        signs = pulse.beats + pulse.answers * self._reads
        silent_looks = silent_looks if signs == seen else 0
        for_size = max(self._size, pulse.size) // _BYTES_PER_LOOK
        if (silent_looks - for_size) * _LOOK_SECONDS > self._seconds:
            self._timeout.reschedule(0)
        else:
            self._timer = loop.call_later(_LOOK_SECONDS, self._look, signs, silent_looks + 1)

    async def __aexit__(self, *raised: Any) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(*raised)
        except TimeoutError:
            silence = f"the store has not answered for {self._seconds:.0f} s"
            raise StoreUnavailable(self._writer.pulse.outage or silence) from None
