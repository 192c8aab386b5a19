"""Decides when a handler that waits can be taken out of memory.

That is when every branch of it is in a wait, or waits only for branches that are. A branch that is
cut off does not go on until some wait ends, and it may be the one that sends the email which the
approval answers. So in doubt the handler stays in memory, and only lends its slot.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from handoff_mq.concurrency import branches, bridge
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.spawning import current_scope
from handoff_mq.concurrency.threads import is_own_thread
from handoff_mq.execution.open_steps import OpenStep, OpenSteps
from handoff_mq.execution.progress import Progress
from handoff_mq.model.waits import Awaited

log = logging.getLogger("handoff_mq")

Tasks = Callable[[], Collection[asyncio.Task[Any]]]
"""Gives all the tasks of a handler."""

_SETTLE_SECONDS = 0.002
_WARN_AFTER_MS = 60_000


class Host(Protocol):
    """The worker's side of a running handler."""

    task: asyncio.Task[None] | None

    def suspend(self) -> None:
        """From any thread: stop the handler, and record it as suspended."""


@dataclass(eq=False)
class Waiter:
    """One branch that is in a wait."""

    awaited: Awaited
    task: asyncio.Task[Any] | None
    tasks: Tasks | None
    """None where the handler's other branches cannot be seen, as in an application's thread."""
    is_idle: bool = False
    """It has looked, found nothing, and stayed in memory for as long as is worth it."""


def visible_tasks(host: Host | None) -> Tasks | None:
    """Call it in the thread that calls the wait, which alone knows where it is."""
    loop, scope, main = bridge.running_loop(), current_scope.get(), host and host.task
    if not main or not scope or scope.owner is not host:
        return None
    if loop is main.get_loop():
        return lambda: {main, *scope.branches_on(loop)}
    if not is_own_thread():
        return None
    return lambda: asyncio.all_tasks(loop) if loop else ()  # a `def` may run a loop of its own


class Suspension:
    """The waiters of one attempt."""

    def __init__(self, progress: Progress, open_steps: OpenSteps, host: Host | None) -> None:
        self.waits: list[Awaited] = []
        """What the handler was waiting for when it was suspended."""
        self._progress = progress
        self._open = open_steps
        self._host = host
        self._waiters: tuple[Waiter, ...] = ()
        self._lock = threading.Lock()
        self._stuck_since: float | None = None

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
        self._stuck_since = None

    async def consider(self, waiter: Waiter) -> bool:
        """Suspends the handler if it can. One waiter looks for all, and it is the newest."""
        leader = next((one for one in reversed(self._waiters) if one.tasks), None)
        if waiter is not leader or not (self._host and waiter.tasks):
            return False
        await asyncio.sleep(0)  # for the task that has just answered the waiter's own look
        if (first := self._stillness(waiter.tasks)) is None:
            return False
        waiters = self._waiters
        # A task that has just ended wakes the one that joins it only a few turns later.
        await asyncio.sleep(_SETTLE_SECONDS)
        if self._stillness(waiter.tasks) != first:
            return False

        def has_only_these(steps: set[OpenStep]) -> bool:
            return len(steps) == len(waiters) and waiters == self._waiters

        if self._progress.interruption or not self._open.close_if(has_only_these):
            return False
        self.waits = [one.awaited for one in waiters]
        self._progress.interruption = "suspended"
        self._host.suspend()
        return True

    def _stillness(self, visible: Tasks) -> dict[object, object] | None:
        """What each of the other tasks is blocked on, or None if anything is still going on."""
        waiters = self._waiters
        if not all(waiter.is_idle for waiter in waiters) or len(self._open.all()) != len(waiters):
            return None
        waiting = {waiter.task for waiter in waiters if waiter.task}
        tasks = waiting.union(task for task in visible() if not task.done())
        others = tasks - waiting
        if busy := next((t for t in others if not branches.is_joining(t, tasks, waiting)), None):
            self._warn_in_time(busy)
            return None
        return {task: branches.blocker(task) for task in others}

    def _warn_in_time(self, busy: asyncio.Task[Any]) -> None:
        self._stuck_since = self._stuck_since or ticks()
        if ticks() - self._stuck_since >= _WARN_AFTER_MS:
            self._stuck_since, envelope = float("inf"), self._progress.lease.record.envelope
            log.warning(
                "%s: %s waits in memory, as its task at %s is in neither a step nor a wait",
                *(envelope.channel, envelope.id, branches.place_of(busy)),
            )
