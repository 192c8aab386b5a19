"""Marks confirmed deliveries as `sent`, a moment later.

By then a receiver that keeps up has accepted most of them, and they need no write at all.
"""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import uninterrupted, wait_for
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.records import Record
from handoff_mq.store.repository import Repository

_MOMENT_SECONDS = 0.1
_MOST = 2000


class _Confirm(NamedTuple):
    """The broker confirmed a message at this time. Its deliveries are all in one queue."""

    deliveries: list[Delivery]
    message_id: str
    at: int


class Confirms:
    """Holds the broker's confirms until they are recorded. Losing one only publishes it again."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._waiting: list[_Confirm] = []
        self._count = 0
        self._has_some = asyncio.Event()

    async def add(self, deliveries: list[Delivery], message_id: str) -> None:
        self._waiting.append(_Confirm(deliveries, message_id, self._repository.clock.now()))
        self._count += len(deliveries)
        self._has_some.set()
        if self._count > _MOST:
            await self.record()

    async def run(self) -> None:
        try:
            while True:
                await wait_for(self._has_some, None)
                await asyncio.sleep(_MOMENT_SECONDS)
                await uninterrupted(self.record())
        except asyncio.CancelledError:
            await asyncio.wait([asyncio.ensure_future(self.record())], timeout=1)
            raise

    async def record(self) -> None:
        """A write that fails here was outrun by the receiver's acceptance."""
        by_queue, repository = defaultdict(list), self._repository
        for confirm in self._waiting:
            by_queue[confirm.deliveries[0].queue].append(confirm)
        self._waiting, self._count = [], 0
        for queue, confirms in by_queue.items():
            rows = await repository.oldest(queue, 2 * _MOST, LAST_MOMENT, ENDLESS)
            left, is_partial = {row.id for row in rows}, len(rows) == 2 * _MOST
            moves: list[tuple[Record, Record]] = [
                (delivery, delivery.exported().sent(at, message_id))
                for deliveries, message_id, at in confirms
                for delivery in deliveries
                if delivery.envelope.id in left or is_partial
            ]
            await repository.move_all(moves, ENDLESS)
