"""Watches a worker's event loop from the background loop, and acts when it stops turning.

To evict work is to end its attempt in the store without the help of its loop, which may never turn
again.
"""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from handoff_mq.concurrency.clock import BEAT, POLL, ticks
from handoff_mq.concurrency.retries import ENDLESS, log_failure
from handoff_mq.concurrency.spawning import owner_of
from handoff_mq.concurrency.tasks import cancel, poll_pauses
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.context.ending import end_attempt
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.endings import Outcome
from handoff_mq.records.execution import Execution
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.steps.journal import salvage_journal, unknown_steps
from handoff_mq.store.leases import LeaseKeeper
from handoff_mq.store.presence import PRESENCE_MS
from handoff_mq.worker.runner import Runner
from handoff_mq.worker.work import Stop, Work

log = logging.getLogger("handoff_mq")


_HARMLESS_SECONDS = 5
"""A task may hold the loop this long, or for a shorter lease, even past its timeout. The loop then
enforces that itself, and the neighbours get to record what their threads have done meanwhile."""


@dataclass
class _Block:
    """A time during which the worker's loop has not answered.

    Its seconds are counted in looks and not by the clock, so a process that was frozen as a whole
    does not wake up to find its loop blocked.
    """

    seconds: float = 0
    task: asyncio.Task[Any] | None = None
    task_seconds: float = 0
    """For how long `task` has been the one that is running."""
    cause: str | None = None
    """Set once the worker counts as unable to work."""


@dataclass(eq=False)
class Watchdog:
    """Enforces timeouts while the worker's loop cannot, so one handler does not hold up the rest.

    Make it on the worker's loop, and run it on the background loop. It looks a few times a second,
    and so adds nothing to a handoff.
    """

    _leases: LeaseKeeper
    _payloads: Payloads
    _runners: Mapping[str, Runner]
    _running: Callable[[], list[Work]]

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._has_answered = True
        self._block = _Block()
        self._evictions: dict[Work, asyncio.Task[None]] = {}
        lease_seconds = max(self._leases.lease_ms / 1000, BEAT)
        self._harmless_seconds = min(lease_seconds, _HARMLESS_SECONDS)
        self._long_seconds = max(self._leases.lease_ms, PRESENCE_MS) / 1000

    @property
    def is_blocked(self) -> bool:
        return not self._has_answered and self._block.seconds >= BEAT

    @property
    def blockage(self) -> str | None:
        """Why the worker cannot work, if its loop is the cause. Safe from any thread."""
        return None if self._has_answered else self._block.cause

    def stack(self) -> str:
        """The code that the loop's thread is running."""
        frame = sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else "its thread has ended"

    async def run(self) -> None:
        try:
            while not self._loop.is_closed():
                await asyncio.sleep(POLL)
                if self._has_answered:
                    self._ask_again()
                else:
                    self._look()
        finally:
            await cancel(list(self._evictions.values()))

    async def while_stuck(self, job: Callable[[], Awaitable[None]], every_seconds: float) -> None:
        """Repeat `job` whenever the loop has been blocked for so long that the worker is stuck."""
        while True:
            if self.blockage:
                await job()
                await asyncio.sleep(every_seconds)
            await asyncio.sleep(POLL)

    async def hand_back_all(self) -> None:
        """Evicts all work, as the process is about to end. Call it on the background loop."""
        running = self._running()
        for work in running:
            work.is_abandoned = True
        await asyncio.gather(
            *(_evict(self._leases, self._runners[s.channel], s, Stop.SHUTDOWN) for s in running)
        )

    def _ask_again(self) -> None:
        if self._block.cause:
            log.warning("the event loop is turning again, after %.0f s", self._block.seconds)
        self._block, self._has_answered = _Block(), False
        self._evictions = {s: task for s, task in self._evictions.items() if not task.done()}
        call_soon(self._loop, setattr, self, "_has_answered", True)

    def _look(self) -> None:
        """One look at a loop that has not answered, which evicts the work that cannot wait.

        If the blocking task belongs to no known work, all overdue work uses an attempt. Otherwise
        the work that is to blame would go on to block every worker in turn.
        """
        block, task = self._block, asyncio.current_task(self._loop)
        block.seconds += POLL
        block.task_seconds = block.task_seconds + POLL if task is block.task else 0
        block.task = task
        owner = owner_of(task)
        # A task that has outlived its handler, such as a client's, is the application's own.
        culprit = owner if isinstance(owner, Work) and owner.is_overrunning else None
        is_held = block.task_seconds >= self._harmless_seconds
        is_overdue = is_held and culprit is not None and culprit.is_overdue
        if is_overdue or block.seconds >= self._long_seconds:
            self._declare_stuck(culprit)
        for work in self._running() if is_held else ():
            if work in self._evictions or work.lease is None:
                continue
            if work.is_overdue and work.is_overrunning and culprit in (work, None):
                self._evictions[work] = asyncio.create_task(self._evict(work, Stop.TIMEOUT))
            elif is_overdue or (work.is_overdue and (work.is_overrunning or block.cause)):
                self._evictions[work] = asyncio.create_task(self._hand_back(work))

    def _declare_stuck(self, culprit: Work | None) -> None:
        block, is_news = self._block, self._block.cause is None
        who = f"work on {culprit.channel}" if culprit else "code outside any handler's tasks"
        block.cause = f"its event loop has been blocked for {block.seconds:.0f} s by {who}"
        if is_news:
            log.error("this worker cannot work: %s, at:\n%s", block.cause, self.stack())

    async def _hand_back(self, work: Work) -> None:
        try:
            await _until_between_steps(self._leases, self._payloads, work, lambda: self.is_blocked)
        except Exception as error:
            log_failure(error)
        if self.is_blocked:
            await self._evict(work, Stop.LEASE_LOST)
        else:
            del self._evictions[work]  # it may be caught in the next block

    async def _evict(self, work: Work, why: Stop) -> None:
        try:
            await _evict(self._leases, self._runners[work.channel], work, why)
        except Exception as error:
            log_failure(error)  # the lease will run out, and the record be taken again


async def _evict(leases: LeaseKeeper, runner: Runner, work: Work, why: Stop) -> None:
    """Record that the work was stopped, and let go of its lease.

    The work's own loop may wake and end the attempt at the same moment. It then reaches the same
    verdict, and the record's token lets only one of the two writes through.
    """
    if (lease := work.lease) is None:
        return
    if (why := work.cut_off(why)) is Stop.SUSPENDED:  # only its own loop knows what it waits for
        why = Stop.SHUTDOWN
    lease.close()
    try:
        record = await lease.settled()
        is_calling = isinstance(record, Delivery) and record.calling
        outcome = Outcome(why.how, lingers_ms=leases.lease_ms if is_calling else 0)
        if not (after := await end_attempt(lease, outcome, runner.policy, ENDLESS)):
            return
    finally:
        lease.release()
    what = "ran past its timeout" if why is Stop.TIMEOUT else "was cut off"
    log.warning("%s: %s %s, and is now %s", runner.name, record.envelope.id, what, after.status)
    if is_calling and after.status is DeliveryStatus.UNKNOWN:
        await _keep_from_reconcile(leases, after, work)


async def _keep_from_reconcile(leases: LeaseKeeper, unknown: Delivery, work: Work) -> None:
    """Holds the delivery's lease while the call can still go on.

    Until it has ended, the provider's "no" would be the wrong answer to a reconcile.
    """
    lease, pauses = leases.hold(unknown), poll_pauses()
    try:
        while work.is_overrunning:
            await asyncio.sleep(next(pauses))
    finally:
        lease.release()


async def _until_between_steps(
    leases: LeaseKeeper, payloads: Payloads, work: Work, is_blocked: Callable[[], bool]
) -> None:
    """Give an open `repeat=False` step a lease's length to be recorded, within its timeout.

    Handing it back at once would make the dead letter `step_unknown` of a step that may yet end
    well: a `def` handler needs no loop to record it, and the loop may come back.
    """
    lease, give_up, pauses = work.lease, ticks() + leases.lease_ms, poll_pauses()
    seen = None
    while lease and is_blocked() and not work.is_overdue and ticks() < give_up:
        record = await lease.settled()
        if not isinstance(record, Execution):
            return
        if record is seen:
            await asyncio.sleep(next(pauses))
            continue
        entries, _ = await salvage_journal(leases.repository(), seen := record, payloads, ENDLESS)
        if not unknown_steps(entries) and await lease.settled() is record:
            return
