"""Deletes a service's transit copies once its own records show that nobody needs them.

Going by a listing, rather than by each receipt, also finds what a crash has left behind.
"""

import asyncio
import re

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.model.stored import PROMPT_COPY, SIGNAL_COPY
from handoff_mq.remote import mirror
from handoff_mq.remote.transit.port import Transit
from handoff_mq.storage.repository import Repository

_OURS = re.compile(r"(?P<id>[0-9a-f]{32})\.(?P<role>[a-z]+)\.[0-9a-f]{64}(#[0-9]+)?")
_NEEDS = {"sent": mirror.needs_state}
_NEEDS |= dict.fromkeys(("result", SIGNAL_COPY, PROMPT_COPY), mirror.needs_result)
_BATCH = 500
_LOOKS_PER_SECOND = 1000
_BUSY_SECONDS, _IDLE_SECONDS = 0.5, 30


class Sweeper:
    """A job of the sender's relay, as only the sender knows when a copy is spent."""

    def __init__(self, repository: Repository, service: str, transit: Transit) -> None:
        self._repository = repository
        self._service = service
        self._transit = transit
        self._poked = asyncio.Event()

    def poke(self) -> None:
        self._poked.set()

    async def run(self) -> None:
        pause = _BUSY_SECONDS
        while True:
            kept = await self.sweep()
            # A long listing, as when a receiver is down, must not take over the relay.
            await asyncio.sleep(max(kept / _LOOKS_PER_SECOND, _BUSY_SECONDS))
            pause = _BUSY_SECONDS if self._poked.is_set() else min(pause * 2, _IDLE_SECONDS)
            await wait_for(self._poked, pause)

    async def sweep(self) -> int:
        """Returns how many copies are still needed."""
        service, repository = self._service, self._repository
        named = map(_OURS.fullmatch, await self._transit.names(service))
        copies = [copy for copy in named if copy and copy["role"] in _NEEDS]
        kept = len(copies)
        for at in range(0, len(copies), _BATCH):
            batch = copies[at : at + _BATCH]
            found = await repository.read_all([copy["id"] for copy in batch], ENDLESS)
            pairs = zip(batch, found, strict=True)
            if spent := [copy.string for copy, of in pairs if not _NEEDS[copy["role"]](of)]:
                await self._transit.delete(service, spent)
                kept -= len(spent)
        return kept
