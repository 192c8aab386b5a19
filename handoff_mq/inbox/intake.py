"""Consumes one channel from the broker, and pauses while its inbox is long."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from handoff_mq.brokers.port import Address, Transport
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import race
from handoff_mq.records.queues import queue_prefix
from handoff_mq.records.status import ExecutionStatus, Kind
from handoff_mq.store.repository import Repository
from handoff_mq.worker.dispatcher import Dispatcher

LONG_INBOX = 2000
_PAUSED_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Intake:
    """Takes from the broker only so far ahead, so that a long backlog waits there."""

    _repository: Repository
    _transport: Transport
    _channel: str
    _dispatcher: Dispatcher
    _on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.is_consuming = False
        """Stays true through a pause: the worker is busy then, not gone."""
        self._address = Address.channel(self._channel)
        self._uncounted = 0
        self._time_to_count = asyncio.Event()

    def accepted(self, count: int) -> None:
        self._uncounted += count
        if self._uncounted >= LONG_INBOX // 2:
            self._time_to_count.set()

    async def run(self) -> None:
        try:
            while True:
                consume = self._transport.consume(self._address, lambda: self._report(True))
                await race(consume, self._until_long())
                while await self._has_enough(LONG_INBOX // 2 + 1):
                    await asyncio.sleep(_PAUSED_POLL_SECONDS)
        finally:
            self._report(False)

    def _report(self, is_consuming: bool) -> None:
        if is_consuming != self.is_consuming:
            self.is_consuming = is_consuming
            self._on_change()

    async def _until_long(self) -> None:
        while True:
            await self._time_to_count.wait()
            self._time_to_count.clear()
            self._uncounted = 0
            if await self._has_enough(LONG_INBOX):
                return

    async def _has_enough(self, count: int) -> bool:
        """Whether so many handoffs wait in the inbox that the worker may stop consuming.

        It may not while the broker could hold a quiet tenant's work, or what a handler here waits
        for.
        """
        dispatcher, channel = self._dispatcher, self._channel
        is_needed = dispatcher.has_tenants(channel) or dispatcher.awaits_delivery(channel)
        return not is_needed and await self._waiting() >= count

    async def _waiting(self) -> int:
        """Counts what this worker could start now, so retries and newer versions do not count."""
        prefix = queue_prefix(Kind.CONSUMER, ExecutionStatus.WAITING, self._address.name)
        now, heads, _ = await self._repository.survey(prefix, ENDLESS)
        queues = list(filter(self._dispatcher.admission.target, heads))
        return sum(await self._repository.count(queues, now, LONG_INBOX, ENDLESS))
