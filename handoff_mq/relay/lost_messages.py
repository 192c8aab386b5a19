"""Publishes again what the broker confirmed and then lost, but not what is only waiting in it."""

import asyncio

from handoff_mq.brokers.port import Address, Transport
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.store.repository import Repository
from handoff_mq.store.watcher import Watcher

SUSPECT_AFTER_MS = 5000
_CHECK_SECONDS = 2
_SCAN = 2000
_LONGEST_WAIT_MS = 300_000


def lost(waiting: list[Delivery], depth: int, overtaken_before: int, now: int) -> list[Delivery]:
    """Which of the oldest confirmed deliveries the broker cannot still have.

    A queue is first in, first out. So a message is gone if one that was sent well after it has
    arrived, or if the queue is too short to hold both it and those behind it.
    """
    messages = list(dict.fromkeys(delivery.message_id for delivery in waiting))
    gone = set(messages[: max(len(messages) - depth, 0)])
    return [
        delivery
        for delivery in waiting
        if (delivery.message_id in gone or delivery.due_at < overtaken_before)
        # Each publish that comes to nothing doubles the wait for the next.
        and now - delivery.due_at
        >= min(SUSPECT_AFTER_MS << min(max(delivery.attempts - 2, 0), 10), _LONGEST_WAIT_MS)
    ]


class LossFinder:
    """Compares each channel's oldest `sent` deliveries with the length of its broker queue."""

    def __init__(self, repository: Repository, watcher: Watcher, transport: Transport) -> None:
        self._repository = repository
        self._transport = transport
        self._view = watcher.view(lambda queue: queue.is_relayed(DeliveryStatus.SENT))
        self._all_there: dict[Queue, tuple[int, int]] = {}
        """The oldest time and the broker's depth at each queue's last check that missed nothing."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for queue, oldest in list(self._view.heads.items()):
                if self._repository.clock.now() - oldest >= SUSPECT_AFTER_MS:
                    while await self._check(queue, oldest) == _SCAN:
                        pass

    async def _check(self, queue: Queue, oldest: int) -> int:
        """Put a queue's lost deliveries back in the outbox, and return how many there were.

        It counts the broker's queue before it reads ours. A message that had left the broker by the
        count is accepted by the time of the read, and so is not taken for lost.
        """
        repository = self._repository
        depth = await self._transport.depth(Address.channel(queue.channel))
        if self._all_there.get(queue) == (oldest, depth):
            return 0  # nothing has moved, as when no consumer is running
        now, delivered = repository.clock.now(), queue.at(DeliveryStatus.DELIVERED)
        newest = await repository.decode(await repository.newest(delivered, 1, ENDLESS))
        rows = await repository.oldest(queue, _SCAN, now, ENDLESS)
        waiting = [
            record for record in await repository.decode(rows) if isinstance(record, Delivery)
        ]
        overtaken_before = newest[0].envelope.sent_at - SUSPECT_AFTER_MS if newest else 0
        moves: list[tuple[Record, Record]] = [
            (delivery, delivery.returned(now, "the broker lost it"))
            for delivery in lost(waiting, depth, overtaken_before, now)
        ]
        await repository.move_all(moves, ENDLESS)
        if not lost(waiting, depth, overtaken_before, now + _LONGEST_WAIT_MS):
            self._all_there[queue] = oldest, depth
        return len(moves)
