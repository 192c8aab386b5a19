"""Ends an application's wait for a store that has stalled, which reports no error by itself."""

import asyncio
from dataclasses import dataclass
from typing import Any, Protocol

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import StoreUnavailable

_LOOKS = 5
_LOOK_SECONDS = (BRIEF.outage + 0.5) / _LOOKS
"""A little past the budget, so that a driver's own error, which says more, can come first."""
_BYTES_PER_LOOK = 4 << 20
"""A large write gets one more look for each of these."""


@dataclass(slots=True)
class Pulse:
    """How one event loop's writes are getting on."""

    beats: int = 0
    """How often the store has answered a write, or said that it is busy."""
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

    def __init__(self, writer: Writer, size: int = 0) -> None:
        """`size` is how many bytes the block has to write."""
        self._writer = writer
        self._size = size
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._look(self._writer.pulse.beats, 0)

    def _look(self, beats: int, silent_looks: int) -> None:
        loop, pulse = asyncio.get_running_loop(), self._writer.pulse
        silent_looks = silent_looks if pulse.beats == beats else 0
        if silent_looks >= _LOOKS + max(self._size, pulse.size) // _BYTES_PER_LOOK:
            self._timeout.reschedule(0)
        else:
            self._timer = loop.call_later(_LOOK_SECONDS, self._look, pulse.beats, silent_looks + 1)

    async def __aexit__(self, *raised: Any) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(*raised)
        except TimeoutError:
            silence = f"the store has not answered for {BRIEF.outage:g} s"
            raise StoreUnavailable(self._writer.pulse.outage or silence) from None
