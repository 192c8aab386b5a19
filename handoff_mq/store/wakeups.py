"""Tells this process's watchers, and other processes', which queues have new work."""

import asyncio
import contextvars
import logging
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from handoff_mq.concurrency.clock import Clock
from handoff_mq.errors import HandoffError
from handoff_mq.records import stored
from handoff_mq.records.names import new_id
from handoff_mq.records.queues import Phase, Queue
from handoff_mq.records.rows import Row
from handoff_mq.records.status import Kind
from handoff_mq.store.port import Store

log = logging.getLogger("handoff_mq")

_GAP_SECONDS = 0.01
_FLOOD_ROWS, _FLOOD_GAP_SECONDS = 12, 0.05
"""With this many rows between wake-ups, fewer wake-ups save more work than they lose time."""
_MOST_QUEUES = 40  # PostgreSQL takes 8,000 bytes
_NAP_MS = 2000
_DUE_AT = attrgetter("due_at")
_URGENT = {
    "pending",
    "waiting",
    "unknown",
    stored.PAUSES_CELL,
    stored.TENANT_CELL,
    stored.BLOCKED_CELL,
}


def _is_urgent(queue: Queue) -> bool:
    """Whether some job should act on a new row of the queue before its next poll."""
    if queue.kind is Kind.CHORE:
        return queue.phase == Phase.LIVE and not queue.is_transient
    return queue.status in _URGENT or queue.is_cancelling


class Listener(Protocol):
    """What wake-ups are for. `Watcher` describes the two methods."""

    def nudge(self, queue: Queue, due_at: int) -> None: ...

    def burst(self) -> None: ...


class Wakeups:
    """Sends and hears wake-ups. One that is lost costs only time, because watchers also poll."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.listeners: set[Listener] = set()
        self._store = store
        self._clock = clock
        self._origin = new_id()[:8]
        self._queues: set[str] = set()
        self._early = False
        self._rows = 0
        self._announcing: asyncio.Task[None] | None = None

    def written(self, rows: Sequence[Row], *, committed: bool = True) -> None:
        self._rows += len(rows)
        earliest = {row.queue: row.due_at for row in sorted(rows, key=_DUE_AT, reverse=True)}
        for name, due_at in earliest.items():
            if _is_urgent(queue := Queue.named(name)) or self._is_nap(queue, due_at):
                self._tell(queue, due_at, early=not committed)
                self._queues.add(name)
                self._early |= not committed
        if self._queues and (self._announcing is None or self._announcing.done()):
            self._announcing = asyncio.create_task(self._announce(), context=contextvars.Context())

    def _is_nap(self, queue: Queue, due_at: int) -> bool:
        """Whether an execution is suspended so briefly that the next poll might be too late."""
        return queue.stage == "suspended" and due_at < self._clock.now() + _NAP_MS

    def _tell(self, queue: Queue, due_at: int, *, early: bool) -> None:
        for listener in self.listeners:
            listener.nudge(queue, due_at)
            if early:
                listener.burst()

    async def _announce(self) -> None:
        while self._queues:
            names = [self._queues.pop() for _ in range(min(len(self._queues), _MOST_QUEUES))]
            timing = "early" if self._early and self._rows <= _FLOOD_ROWS else "committed"
            self._early = False
            is_flood, self._rows = self._rows > _FLOOD_ROWS, 0
            try:
                await self._store.announce(" ".join([self._origin, timing, *names]))
            except HandoffError as error:
                log.debug("a wake-up was lost, and polling will make up for it: %s", error)
            await asyncio.sleep(_FLOOD_GAP_SECONDS if is_flood else _GAP_SECONDS)

    def hear(self, message: str) -> None:
        try:
            origin, timing, *names = message.split()
        except ValueError:
            log.warning("ignored a wake-up that handoff_mq did not send")
            return
        if origin != self._origin:
            for queue in map(Queue.named, names):
                self._tell(queue, self._clock.now(), early=timing == "early")

    async def flush(self) -> None:
        if self._announcing is not None:
            await asyncio.wait([self._announcing], timeout=1)
            self._announcing.cancel()
