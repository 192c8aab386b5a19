"""Decides when a handler that waits can be taken out of memory.

That is when every branch of it is in a wait, or waits only for branches that are. A branch that is
cut off does not go on until some wait ends, and it may be the one that sends the email which the
approval answers. So in doubt the handler stays in memory, and only lends its slot.
"""

import asyncio
import logging
import threading
from dataclasses import dataclass, field
from typing import Any, Protocol

from handoff_mq.concurrency import branches, timeouts
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import Trunk
from handoff_mq.concurrency.settling import settle
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.steps.call_queue import Tasks
from handoff_mq.steps.open_steps import OpenStep, OpenSteps
from handoff_mq.steps.progress import Interruption, Progress
from handoff_mq.waits.lingering import Lingerers, worth_ms
from handoff_mq.waits.rules.awaited import Awaited, WaitKind

log = logging.getLogger("handoff_mq")

_WARN_AFTER_MS = 60_000


class Host(Protocol):
    """The worker's side of a running handler."""

    lingerers: Lingerers | None
    """None if the handler must not linger."""

    def suspend(self) -> None:
        """From any thread: stop the handler, and record it as suspended."""

    def pause_timer(self) -> None:
        """From any thread: have its `timeout` stand still."""

    def resume_timer(self) -> None: ...

    def renew_timer(self) -> None:
        """From any thread: give it its whole `timeout` again, as a wake would."""


@dataclass(eq=False)
class Waiter:
    """One branch that is in a wait."""

    awaited: Awaited
    task: asyncio.Task[Any] | None
    tasks: Tasks | None
    """None where the handler's other branches cannot be seen, as in an application's thread."""
    is_idle: bool = False
    """It has looked, found nothing, and stayed in memory for as long as is worth it."""
    news: asyncio.Event = field(default_factory=asyncio.Event)
    """Cuts short its pause between two looks."""


class Suspension:
    """The waiters of one attempt."""

    def __init__(
        self, progress: Progress, open_steps: OpenSteps, trunk: Trunk, host: Host | None
    ) -> None:
        self.waits: list[Awaited] = []
        """What the handler was waiting for when it was suspended."""
        self.is_lingering = False
        self._progress = progress
        self._open = open_steps
        self._trunk = trunk
        self._host = host
        self._waiters: tuple[Waiter, ...] = ()
        self._lock = threading.Lock()
        self._stuck_since: float | None = None
        self._lingers_since: float | None = None

    @property
    def count(self) -> int:
        return len(self._waiters)

    def add(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters += (waiter,)

    def remove(self, waiter: Waiter) -> None:
        with self._lock:
            at = self._waiters.index(waiter)
            self._waiters = self._waiters[:at] + self._waiters[at + 1 :]
        if self._lingers_since and self._host and self._host.lingerers:
            self._host.lingerers.leave(self._progress.lease.record)
        self._stuck_since = self._lingers_since = None
        self.is_lingering = False

    async def consider(self, waiter: Waiter) -> bool:
        """Suspends the handler if it can, and returns whether it did.

        Every waiter calls this, but only the newest does the work, for all of them.
        """
        leader = next((one for one in reversed(self._waiters) if one.tasks), None)
        if waiter is not leader or not (self._host and waiter.tasks):
            return False
        if not all(one.is_idle for one in self._waiters):
            return False
        await settle(self._trunk)
        waiters, around = self._waiters, timeouts.pending(self._trunk)
        if not self._is_still(waiter.tasks):
            return False
        if any(timeout.deadline is None or timeout.is_due for timeout in around):
            return False  # only one that is recorded with a wait outlasts a suspension
        if self._lingers(self._host):
            return False

        def has_only_these(steps: set[OpenStep]) -> bool:
            return len(steps) == len(waiters) and waiters == self._waiters

        if self._progress.notice_stop() or not self._open.close_if(has_only_these):
            return False
        wake_at = min((timeout.deadline or 0 for timeout in around), default=0)
        self.waits = [one.awaited._replace(wake_at=wake_at) for one in waiters]
        self._progress.interruption = Interruption.SUSPENDED
        self._host.suspend()
        return True

    def _lingers(self, host: Host) -> bool:
        """Whether the handler, which could be suspended now, stays for a signal instead."""
        execution = self._progress.lease.record
        if not host.lingerers or any(w.awaited.kind != WaitKind.SIGNAL for w in self._waiters):
            return False
        self._lingers_since = since = self._lingers_since or ticks()
        worth = worth_ms(execution, execution.position - self._progress.checkpoint_position)
        if lingers := ticks() - since < worth and host.lingerers.admit(execution, self._wake):
            host.renew_timer()
            if not self.is_lingering:
                self._wake()  # a signal may have come since the last look, and woken nobody
        self.is_lingering = lingers
        return lingers

    def _wake(self) -> None:
        for waiter in self._waiters:
            if waiter.task:
                call_soon(waiter.task.get_loop(), waiter.news.set)

    def _is_still(self, visible: Tasks) -> bool:
        waiters = self._waiters
        if not all(waiter.is_idle for waiter in waiters) or len(self._open.all()) != len(waiters):
            return False
        waiting = {waiter.task for waiter in waiters if waiter.task}
        if busy := branches.first_busy(waiting.union(visible()), waiting):
            self._warn_in_time(busy)
        return busy is None

    def _warn_in_time(self, busy: asyncio.Task[Any]) -> None:
        self._stuck_since = self._stuck_since or ticks()
        if ticks() - self._stuck_since >= _WARN_AFTER_MS:
            self._stuck_since, envelope = float("inf"), self._progress.lease.record.envelope
            log.warning(
                "%s: %s waits in memory, as its task at %s is in neither a step nor a wait",
                *(envelope.channel, envelope.id, branches.place_of(busy)),
            )
