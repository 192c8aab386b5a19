"""Tells senders what this worker is consuming, how many slots it has free, and what is stuck."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from handoff_mq.concurrency.tasks import uninterrupted, wait_for
from handoff_mq.errors import HandoffError
from handoff_mq.records.names import new_id
from handoff_mq.store import presence
from handoff_mq.store.presence import PRESENCE_MS, Offer, Presence, Running
from handoff_mq.store.repository import CurrentRepository

log = logging.getLogger("handoff_mq")

HEARTBEAT_SECONDS = PRESENCE_MS / 3000
_LEAST_GAP_SECONDS = 0.1


@dataclass(eq=False)
class Heartbeat:
    """Keeps this worker's note in the store up to date."""

    _repository: CurrentRepository
    _offers: Callable[[], Mapping[str, Offer]]
    _stuck: Callable[[], Mapping[str, str]]
    _running: Callable[[], Sequence[Running]]
    _paused: Callable[[], Sequence[str]]

    def __post_init__(self) -> None:
        self.reported: Mapping[str, Offer] = {}
        self.tell_others: Callable[[Presence], Awaitable[None]] | None = None
        self._is_withdrawn = False
        self._id = new_id()
        self._changed = asyncio.Event()

    def poke(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            offers = self._offers()
            if offers or self.reported:
                await uninterrupted(self._write(offers))
                await asyncio.sleep(_LEAST_GAP_SECONDS)
            await wait_for(self._changed, HEARTBEAT_SECONDS)

    async def stand_in(self) -> None:
        """Reports no free slots, from another loop, while the worker's own is blocked."""
        if not self._is_withdrawn:
            await self._record({n: o._replace(free_slots=0) for n, o in self._offers().items()})

    async def withdraw(self, *, from_own_loop: bool = True) -> None:
        """Reports that the worker is gone.

        Only the worker's own loop can reach the broker, to tell other services as well.
        """
        self._is_withdrawn = True
        try:
            if self.reported:
                async with asyncio.timeout(1):
                    await (self._write({}) if from_own_loop else self._record({}))
        except (HandoffError, TimeoutError) as error:
            log.warning("cannot withdraw this worker, so it will time out instead: %r", error)

    async def _write(self, offers: Mapping[str, Offer]) -> None:
        worker = await self._record(offers)
        if self.tell_others:
            await self.tell_others(worker)

    async def _record(self, offers: Mapping[str, Offer]) -> Presence:
        worker = Presence(self._id, socket.gethostname(), os.getpid(), offers, self._stuck())
        at_home = worker._replace(running=self._running(), paused=self._paused())
        await presence.record(self._repository(), at_home)
        self.reported = offers
        return worker
