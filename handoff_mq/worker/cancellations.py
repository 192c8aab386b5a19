"""Finds out that a running handler has been cancelled, sooner than its lease's renewal would."""

import asyncio
from collections.abc import Callable

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.store.repository import Repository
from handoff_mq.store.watcher import Watcher
from handoff_mq.worker.work import Work

_LOOK_SECONDS = 0.2


class Cancellations:
    """A cancel moves a running execution to a queue of its own, which the usual poll shows.

    So this asks the store nothing for as long as nobody cancels.
    """

    def __init__(
        self, repository: Repository, watcher: Watcher, running: Callable[[], list[Work]]
    ) -> None:
        self._repository = repository
        self._running = running
        self._view = watcher.view(lambda queue: queue.is_cancelling)

    async def run(self) -> None:
        while True:
            while not self._view.heads:
                await self._view.changed([])
            await self._look({queue.channel for queue in self._view.heads})
            await asyncio.sleep(_LOOK_SECONDS)

    async def _look(self, channels: set[str]) -> None:
        leases = [work.lease for work in self._running() if work.lease and work.channel in channels]
        if rows := [(lease.record.envelope.id, lease.record.kind) for lease in leases]:
            tokens = await self._repository.ask(lambda store: store.tokens(rows), ENDLESS)
            pairs = zip(leases, tokens, strict=True)
            changed = [lease for lease, token in pairs if token != lease.record.token]
            await asyncio.gather(*(lease.is_cancelled() for lease in changed))
