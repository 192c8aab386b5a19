"""A handler that waits in memory, with none of its steps at work, is idle.

It then costs little more than a suspended one. Its `timeout` stands still, it has no place among
its tenant's, and a crash of its worker is not held against it. It wakes when one of its waits ends
or a step begins, and takes a place again before that code goes on.
"""

import concurrent.futures
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import aside
from handoff_mq.errors import LeaseLost
from handoff_mq.execution.open_steps import OpenStep, OpenSteps
from handoff_mq.execution.progress import Progress
from handoff_mq.execution.suspension import Host
from handoff_mq.model.execution import Execution
from handoff_mq.model.nudges import Nudge, Why
from handoff_mq.model.order import held_by
from handoff_mq.model.records import change
from handoff_mq.model.rows import Change
from handoff_mq.storage import tenant_places
from handoff_mq.storage.leases import outliving
from handoff_mq.storage.repository import Repository

_STORED_AFTER_MS = 400
"""By then, a handler that can be suspended has been."""


class Idleness:
    """Made on a handler's first wait. Any thread may use it."""

    def __init__(self, progress: Progress, steps: OpenSteps, host: Host, cap: int | None) -> None:
        self._progress = progress
        self._open = steps
        self._host = host
        self._cap = cap
        self._lock = threading.Lock()
        self._at_limits: set[object] = set()
        """Its waits for permits. A step must start as it gets one, so these keep the place."""
        self._awaited: dict[object, str] = {}
        self._working: OpenStep | None = None
        self._since: float | None = None
        self._is_stored = False
        self._waking: concurrent.futures.Future[None] | None = None
        steps.wake = self._wake_for_a_step

    def notice(self, wait: object, *, is_for_a_permit: bool, awaited: str | None) -> None:
        """Call it a few times a second, for as long as the wait goes on.

        `awaited` is its entry for `Execution.awaited`, if it has one.
        """
        with self._lock, suppress(LeaseLost):
            if awaited is not None:
                self._awaited[wait] = awaited
            if is_for_a_permit:
                self._at_limits.add(wait)
            if self._is_stored or self._waking or (self._since is None and self._has_work()):
                return
            if self._since is None:
                self._since = ticks()
                self._host.pause_timer()
            is_due = ticks() - self._since > _STORED_AFTER_MS and not self._at_limits
            if is_due and not (self._progress.completing or self._has_work()):
                self._progress.lease.begin(partial(_marked, True, tuple(self._awaited.values())))
                self._is_stored = True

    def _has_work(self) -> bool:
        """Hundreds of waits may ask, so it looks first at the step that it found last."""
        if not (self._working in self._open and _is_at_work(self._working)):
            self._working = next(filter(_is_at_work, self._open.all()), None)
        return self._working is not None

    def wake(self, wait: object = None) -> concurrent.futures.Future[None] | None:
        """That wait is over, or a step begins. Returns what the code must wait for, if anything."""
        with self._lock:
            self._at_limits.discard(wait)
            self._awaited.pop(wait, None)
            if self._is_stored and not self._waking:
                self._waking = aside().run(bridge.submit, self._take_place())
            elif self._since is not None and not self._waking:
                self._since = None
                self._host.resume_timer()
            return self._waking

    async def _wake_for_a_step(self) -> None:
        if waking := self.wake():
            await outliving(waking)

    async def _take_place(self) -> None:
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


def _is_at_work(step: OpenStep | None) -> bool:
    return step is not None and step.has_begun and not (step.call.is_wait or step.waiting)


async def _marked(
    is_idle: bool, awaited: Sequence[str], repository: Repository, old: Execution, lease_end: int
) -> tuple[Execution, Change]:
    new = old.progressed(lease_end, is_idle=is_idle, awaited=awaited)
    write = change(old, new)
    if is_idle and held_by(old.envelope):  # it may be in a cycle, now or later
        nudge = Nudge(old.envelope.id, repository.clock.now(), Why.IDLE)
        write = write.plus(Change([nudge.put()]))
    return new, write
