"""Tells senders what this worker is consuming, and how many slots it has free."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping

from handoff_mq.errors import HandoffError
from handoff_mq.model.names import new_id
from handoff_mq.runtime import presence
from handoff_mq.runtime.engine import Engine
from handoff_mq.runtime.presence import PRESENCE_MS, Offer, Worker
from handoff_mq.runtime.tasks import uninterrupted, wait_for

log = logging.getLogger("handoff_mq")

_HEARTBEAT_SECONDS = PRESENCE_MS / 3000
_LEAST_GAP_SECONDS = 0.1


class Beacon:
    def __init__(self, engine: Engine, offers: Callable[[], Mapping[str, Offer]]) -> None:
        self.reported: Mapping[str, Offer] = {}
        self.tell_others: Callable[[Worker], Awaitable[None]] | None = None
        self._engine = engine
        self._offers = offers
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
            await wait_for(self._changed, _HEARTBEAT_SECONDS)

    async def withdraw(self) -> None:
        try:
            if self.reported:
                async with asyncio.timeout(1):
                    await self._write({})
        except (HandoffError, TimeoutError) as error:
            log.warning("cannot withdraw this worker, so it will time out instead: %r", error)

    async def _write(self, offers: Mapping[str, Offer]) -> None:
        worker = Worker(self._id, socket.gethostname(), os.getpid(), offers)
        await presence.record(self._engine.ledger(), worker)
        self.reported = offers
        if self.tell_others:
            await self.tell_others(worker)
