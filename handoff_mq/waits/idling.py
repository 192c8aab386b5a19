"""Notices that a handler is idle: it waits in memory, and none of its code is at work.

It then costs little more than a suspended one. Its `timeout` stands still, it does not count toward
`per_tenant`, and a crash of its worker is not held against it. It wakes when one of its waits ends
or a step begins, and that code goes on once its tenant has room again.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.branches import Doing, doings
from handoff_mq.concurrency.clock import BEAT, POLL, ticks
from handoff_mq.concurrency.lineage import Trunk, aside
from handoff_mq.errors import LeaseLost
from handoff_mq.ordering import tenant_places
from handoff_mq.ordering.rules.order import held_by
from handoff_mq.records.execution import Execution
from handoff_mq.records.rows import NO_CHANGE, Change
from handoff_mq.steps.open_steps import OpenStep, OpenSteps
from handoff_mq.steps.progress import Progress
from handoff_mq.store.leases import outliving
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.nudges import Nudge, Why
from handoff_mq.waits.suspension import Host

_STORED_AFTER_MS = 400
"""How long a handler is idle before its record says so. One that can be suspended is by then."""
MS_PER_WAIT = 1
"""Many waits look less often: at most once in this long for each wait that their handler has."""


class WaitReport(NamedTuple):
    """What one wait in memory reports at each look."""

    task: asyncio.Task[Any] | None
    is_for_a_permit: bool
    """If so, the handler keeps its tenant's share, since a step must start as it gets a permit."""
    is_for_a_handoff: bool
    is_overdue: bool
    """It has waited for a handoff so long that a busy task no longer counts as work."""
    awaited: str | None
    """Its entry for `Execution.awaited`, if it has one."""


class Idleness:
    """Tracks whether one handler is idle. It is made on the first wait, for use by any thread."""

    def __init__(
        self, progress: Progress, steps: OpenSteps, trunk: Trunk, host: Host, cap: int | None
    ) -> None:
        self._progress = progress
        self._open = steps
        self._trunk = trunk
        self._host = host
        self._cap = cap
        self._lock = threading.Lock()
        self._waits: dict[object, WaitReport] = {}
        self._next_look = self._rested_at = 0.0
        self._since: float | None = None
        self._is_stored = False
        self._awaited: Sequence[str] = ()
        self._waking: concurrent.futures.Future[None] | None = None
        steps.wake = self._wake_for_a_step

    @property
    def pause(self) -> float:
        """The seconds between two looks of one wait. All of them together have a bounded rate."""
        return max(POLL, len(self._waits) * MS_PER_WAIT / 1000)

    def notice(self, wait: object, waiting: WaitReport) -> None:
        """Looks whether the handler has become idle or busy. Each wait calls it at each look."""
        with self._lock, suppress(LeaseLost):
            self._waits[wait], now = waiting, ticks()
            if self._waking or now < self._next_look:  # hundreds of waits may call at once
                return
            self._next_look, waits = now + 900 * self.pause, self._waits.values()
            found = self._doings()
            if found is None or (Doing.WORKING in found and not any(w.is_overdue for w in waits)):
                # Brief work beside a wait, such as a heartbeat's, is not worth two writes.
                if not self._is_stored or now - self._rested_at > 1000 * BEAT:
                    self._wake()
                return
            self._rested_at = now
            if self._since is None:
                self._since = now
                self._host.pause_timer()
            awaited = tuple(one.awaited for one in waits if one.awaited is not None)
            awaited += ("",) if found - {Doing.WAITING} else ()  # "": it may go on by itself
            if self._is_stored:
                is_due = awaited != self._awaited
            else:
                is_at_a_limit = any(one.is_for_a_permit for one in waits)
                is_due = now - self._since > _STORED_AFTER_MS and not is_at_a_limit
            if is_due and not self._progress.completing:
                self._progress.lease.begin(partial(_marked, True, awaited))
                self._is_stored, self._awaited = True, awaited

    def _doings(self) -> set[Doing] | None:
        """Returns what the handler, its steps and the tasks that they await are doing.

        Returns None if a step is at work, as any step is that has no wait inside it.
        """
        steps, waits = self._open.all(), self._waits.values()
        begun = [step for step in steps if step.has_begun and not step.call.is_wait]
        if not all(step.waiting for step in begun):
            return None
        loop, tasks = asyncio.get_running_loop(), {one.task for one in waits}
        if loop is bridge.background_loop() or any(t and t.get_loop() is not loop for t in tasks):
            return set()  # nothing tells which thread waits for which
        links = {
            task: _task_of(step)
            for step in steps
            if (task := step.call.origin.task) and task is not _task_of(step)
        }
        for task in filter(None, map(_task_of, begun)):
            if links.get(task) is None:
                links.pop(task, None)
        found = doings([self._trunk.task] if self._trunk.task else [], tasks, links)
        for step in begun:
            its = doings([task] if (task := _task_of(step)) else [], tasks, links)
            if its == {Doing.SLEEPING} and not any(one.is_for_a_handoff for one in waits):
                return None  # it only listens for a signal, as a step that can be stopped does
            found |= its
        return found

    def wake(self, wait: object = None) -> concurrent.futures.Future[None] | None:
        """Ends the idleness, because that wait is over or a step begins.

        Returns what the code must wait for before it goes on, if anything.
        """
        with self._lock:
            self._waits.pop(wait, None)
            self._next_look = self._next_look if self._waits else 0
            self._wake()
            return self._waking

    def _wake(self) -> None:
        if self._waking:
            return
        if self._is_stored:
            self._waking = aside().run(bridge.submit, self._store_awake())
        elif self._since is not None:
            self._since = None
            self._host.resume_timer()

    async def _wake_for_a_step(self) -> None:
        if waking := self.wake():
            await outliving(waking)

    async def _store_awake(self) -> None:
        """Records that the handler is no longer idle, and waits until its tenant has room."""
        lease = self._progress.lease
        try:
            if (await lease.settled()).is_idle and lease.is_open:
                await lease.advance(partial(_marked, False, ()))
                if self._cap and lease.record.is_counted:
                    await tenant_places.take_back(lease, self._cap)
        finally:
            with self._lock:
                self._since, self._waking, self._is_stored = None, None, lease.record.is_idle
                self._host.resume_timer()


def _task_of(step: OpenStep) -> asyncio.Task[Any] | None:
    return step.trunk.task if step.trunk and not step.call.is_wait else None


async def _marked(
    is_idle: bool, awaited: Sequence[str], repository: Repository, old: Execution, lease_end: int
) -> tuple[Execution, Change]:
    new = old.progressed(lease_end, is_idle=is_idle, awaited=awaited)
    if is_idle and held_by(old.envelope):  # the nudge looks for a deadlock, now and later
        return new, Change([Nudge(old.envelope.id, repository.clock.now(), Why.IDLE).put()])
    return new, NO_CHANGE
