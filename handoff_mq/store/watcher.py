"""Knows which queues have work due, from wake-ups and from one poll that serves every job."""

import asyncio
from collections.abc import Callable

from handoff_mq.concurrency.clock import Clock, ticks
from handoff_mq.concurrency.retries import NONE
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.records.queues import Phase, Queue
from handoff_mq.store.repository import Repository, Survey

EXPIRIES = Queue.named("expiries")
"""Stands for the rows of any queue whose deadline has passed."""

_BURST_SECONDS = 0.004


class View:
    """One job's share of the queues."""

    def __init__(self, wanted: Callable[[Queue], bool], clock: Clock) -> None:
        self.wanted = wanted
        self.heads: dict[Queue, int] = {}
        self._clock = clock
        self._changed = asyncio.Event()

    def due(self) -> list[Queue]:
        """The longest due first."""
        if not self.heads:
            return []
        now = self._clock.now()
        return sorted((q for q, at in self.heads.items() if at <= now), key=self.heads.__getitem__)

    def offer(self, queue: Queue, due_at: int) -> None:
        if due_at < self.heads.get(queue, due_at + 1):
            self.heads[queue] = due_at
            self._changed.set()

    def take(self, queue: Queue) -> None:
        """Call before claiming, so that news which comes during the claim is not lost."""
        self.heads.pop(queue, None)

    def poke(self) -> None:
        self._changed.set()

    async def changed(self, since: list[Queue]) -> None:
        """Wait for a poke, for news, or for a queue that is not in `since` to fall due."""
        coming = [at for queue, at in self.heads.items() if queue not in since]
        seconds = max(min(coming) - self._clock.now(), 0) / 1000 + 0.001 if coming else None
        await wait_for(self._changed, seconds)

    async def take_due(self, most: int = 16) -> list[Queue]:
        while not (queues := self.due()[:most]):
            await self.changed([])
        for queue in queues:
            self.take(queue)
        return queues


class Watcher:
    """Shares out the due queues among the jobs."""

    def __init__(self, repository: Repository) -> None:
        self.has_polled = False
        self._repository = repository
        self._views: list[View] = []
        self._routes: dict[Queue, list[View]] = {}
        self._news: dict[Queue, int] = {}
        self._seen: dict[Queue, int] = {}
        self._pause = _BURST_SECONDS
        self._next_poll = 0.0
        self._rescheduled = asyncio.Event()
        self._polling = asyncio.Lock()

    def view(self, wanted: Callable[[Queue], bool]) -> View:
        self._views.append(View(wanted, self._repository.clock))
        self._routes.clear()
        return self._views[-1]

    def nudge(self, queue: Queue, due_at: int) -> None:
        """A row has been written to the queue."""
        if views := self._views_of(queue):
            self._news[queue] = min(due_at, self._news.get(queue, due_at))
            for view in views:
                view.offer(queue, due_at)
            # A view remembers one time per queue, so a poll must find what is due after it.
            self._hurry(self._repository.store.busy_poll)

    def burst(self) -> None:
        """A wake-up came from inside a transaction, whose commit is still to come."""
        self._hurry(_BURST_SECONDS)

    def _hurry(self, pause: float) -> None:
        self._pause = min(self._pause, pause)
        if ticks() + pause * 1000 < self._next_poll:
            self._next_poll = ticks() + pause * 1000
            self._rescheduled.set()

    def _views_of(self, queue: Queue) -> list[View]:
        if queue not in self._routes:
            self._routes[queue] = [view for view in self._views if view.wanted(queue)]
        return self._routes[queue]

    async def run(self) -> None:
        self._repository.wakeups.listeners.add(self)
        try:
            while True:
                await self.poll()
                self._pause = min(self._pause, self._repository.store.idle_poll)
                self._next_poll = ticks() + self._pause * 1000
                self._pause *= 2
                while (left := self._next_poll - ticks()) > 0:
                    await wait_for(self._rescheduled, left / 1000)
        finally:
            self._repository.wakeups.listeners.discard(self)

    async def listen(self) -> None:
        hear = self._repository.wakeups.hear
        await self._repository.ask(lambda store: store.listen(hear), NONE)

    async def poll(self) -> Survey:
        """The live queues and the next deadline."""
        async with self._polling:
            self._news = {}
            asked_at = ticks()
            now, heads, expiry = survey = await self._repository.survey(Phase.LIVE, NONE)
            self._repository.clock.observe(now, asked_at)
        self._share(heads if expiry is None else heads | {EXPIRIES: expiry}, now)
        return survey

    def _share(self, found: dict[Queue, int], now: int) -> None:
        due = {queue: at for queue, at in found.items() if at <= now and self._views_of(queue)}
        if not due.items() <= self._seen.items():
            self._pause = min(self._pause, self._repository.store.busy_poll)  # new work is due
        self._seen = due
        shares: dict[View, dict[Queue, int]] = {view: {} for view in self._views}
        for queue, at in (*found.items(), *self._news.items()):
            for view in self._views_of(queue):
                shares[view][queue] = min(at, shares[view].get(queue, at))
        for view, heads in shares.items():
            if heads != view.heads or not self.has_polled:
                view.heads = heads
                view.poke()
        self.has_polled = True
