"""A step's wait for a limit. It is a wait like any other, except that nothing is recorded."""

import asyncio
import logging
import threading
from itertools import takewhile
from typing import Any, Protocol

from handoff_mq.concurrency.clock import BEAT, GLANCE, POLL, ticks
from handoff_mq.concurrency.lineage import current_branch
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.errors import ConfigError, LeaseLost
from handoff_mq.limits.limit import Use, token_count
from handoff_mq.limits.limiter import Done, Permit
from handoff_mq.limits.rules.tickets import tenant_number
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records.execution import Execution
from handoff_mq.steps.call_queue import Tasks
from handoff_mq.steps.failures import locate
from handoff_mq.steps.open_steps import OpenStep, StepCall, current_step, outwards
from handoff_mq.steps.steps import Steps
from handoff_mq.store.leases import Lease
from handoff_mq.waits.lending import Lender, Wait, current_slot
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.suspension import Waiter
from handoff_mq.waits.waits import Waits

log = logging.getLogger("handoff_mq")


class PassHolder(Protocol):
    """What a pass needs of the attempt whose step it belongs to."""

    lease: Lease[Execution]
    outbox: Outbox
    slot: Lender | None

    @property
    def steps(self) -> Steps: ...

    @property
    def waits(self) -> Waits: ...


class Pass:
    """One call's way through a limit: `take`, then `settle` with its value, then `release`."""

    def __init__(self, attempt: PassHolder, use: Use) -> None:
        self._attempt = attempt
        self._use = use
        self._new_permit()

    def _new_permit(self) -> None:
        """Readies the pass for one try of its step."""
        tenant = tenant_number(self._attempt.lease.record.envelope.tenant)
        self._permit = Permit(self._use.estimate, tenant)
        self._holder: Permit | None = self._permit
        """The permit that holds or asks for its share of the concurrency. None while lent."""
        self._lock = threading.Lock()
        self._used: int | None = None
        self._is_released = False
        self._released: Done | None = None

    @staticmethod
    def of(attempt: PassHolder, uses: object) -> "Pass":
        use = Use.of(uses)
        if not attempt.outbox.has_settings(use.limiter.settings):
            raise ConfigError("uses needs a limit on this execution's store")
        return Pass(attempt, use)

    @property
    def exclusive(self) -> str | None:
        return self._use.limit.name if self._use.quota.concurrency else None

    @property
    def has_place(self) -> bool:
        holder = self._holder
        return bool(self.exclusive and holder and holder.granted.done() and not self._is_released)

    @property
    def places(self) -> int | None:
        return self._use.quota.concurrency

    async def take(self, step: OpenStep) -> None:
        """Waits for a permit. Each try of a step takes one of its own."""
        call, limit = step.call, self._use.limit.name
        around = outwards(current_step.get() if self.exclusive else None)
        for outer in takewhile(lambda one: one.is_running, around):
            if outer.call.gate and outer.call.gate.exclusive == limit:
                raise ConfigError(
                    f"the step {call.name!r} is inside {outer.call.name!r}, which holds a permit "
                    f"of {limit!r}, so it could wait for ever; give uses= to only one of them"
                )
        if step.has_begun:
            self._new_permit()
        branch = current_branch.set(None)  # its timeouts are not the application's
        try:
            async with Wait(current_slot.get() or self._attempt.slot, step=step) as wait:
                await self._wait(call.name, None if step.has_begun else call.origin.tasks, wait)
        except BaseException:
            self._used = 0
            self.release()
            raise
        finally:
            current_branch.reset(branch)

    async def take_unrecorded(self, call: StepCall) -> None:
        """Waits in memory for a permit, for a call that a framework records by itself."""
        steps = self._attempt.steps
        around = outer.path if (outer := steps.current()) else ()
        call = call._replace(is_wait=True, origin=call.origin._replace(tasks=None))
        waiting = OpenStep(steps, call, steps.replay, around)
        if not steps.open.add(waiting):
            raise LeaseLost(f"this attempt at {self._attempt.lease.record.envelope.id} has ended")
        try:
            with waiting.interruptible():
                await self.take(waiting)
        finally:
            steps.open.release(waiting)

    async def _wait(self, name: str, tasks: Tasks | None, wait: Wait) -> None:
        attempt, permit, limit = self._attempt, self._permit, self._use.limit.name
        earlier = [w for w in attempt.lease.record.waits if w.is_for_limit(limit)]
        permit.handlers_rank = attempt.waits.ranks.get(limit, 0)
        permit.rank = 0 if permit.handlers_rank else min((w.rank for w in earlier), default=0)
        since = min([attempt.lease.clock.now(), *(w.since for w in earlier if w.name == name)])
        awaited = Awaited(name, WaitKind.LIMIT.value, since, channel=limit, tokens=permit.tokens)
        waiter = Waiter(awaited, asyncio.current_task(), tasks)
        permit.granted.set_running_or_notify_cancel()
        granted, was_long = map(asyncio.wrap_future, (permit.granted, permit.was_long))
        self._use.request(permit)
        attempt.waits.suspension.add(waiter)
        try:
            wait.notice(is_brief=True)
            while not await _is_granted_soon(granted, was_long):
                attempt.steps.progress.require_active()
                waiter.is_idle = permit.is_long
                if permit.is_long:
                    await self._suspend_or_tell(waiter)
            granted.result()
            waiter.is_idle = False
            if self._is_stored(name):
                await attempt.steps.progress.recorder.set_wait(name, None)
            attempt.steps.progress.require_active()
        except BaseException:
            granted.cancel()
            raise
        finally:
            attempt.waits.suspension.remove(waiter)
        attempt.waits.ranks[limit] = permit.rank

    async def _suspend_or_tell(self, waiter: Waiter) -> None:
        """Suspends the handler, or else soon says in its record what it is waiting for."""
        attempt = self._attempt
        awaited = waiter.awaited = waiter.awaited._replace(rank=self._permit.rank)
        if await attempt.waits.suspension.consider(waiter):
            await asyncio.Future()  # until the worker cancels it, as it does every branch
        if ticks() - self._permit.asked_at > 1000 * BEAT and not self._is_stored(awaited.name):
            await attempt.steps.progress.recorder.set_wait(awaited.name, awaited)

    def _is_stored(self, name: str) -> bool:
        return any(wait.name == name for wait in self._attempt.lease.record.waits)

    def lend(self) -> None:
        """Lets another step have this one's share of the concurrency, while this one only waits."""
        with self._lock:
            if self._holder and self.has_place:
                self._use.release(self._holder, None)
                self._holder = None

    async def take_back(self) -> None:
        """Waits to get back a share that was lent, unless the whole attempt is being stopped."""
        progress = self._attempt.steps.progress
        with self._lock:
            if self._holder is None and not self._is_released:
                self._holder = Permit(0, self._permit.tenant, rank=1, is_return=True)
                self._holder.granted.set_running_or_notify_cancel()
                self._use.request(self._holder)
            if (holder := self._holder) is None or holder is self._permit:
                return
        loop, is_granted = asyncio.get_running_loop(), asyncio.Event()
        holder.granted.add_done_callback(lambda _: call_soon(loop, is_granted.set))
        while not holder.granted.done():
            if self._is_released or progress.interruption or not progress.lease.is_open:
                return
            await wait_for(is_granted, POLL)
        holder.granted.result()

    def settle(self, value: Any) -> None:
        """Notes the tokens that the call has used.

        The call has been paid for, so a mistake in `actual` is only logged, and does not lose its
        value.
        """
        try:
            if self._use.actual and (used := self._use.actual(value)) is not None:
                self._used = token_count(used, "what actual returns")
        except Exception as error:
            limit = self._use.limit.name
            log.error("the limit %s keeps an estimate, as actual failed: %s", limit, locate(error))

    def release(self) -> None:
        """Gives the permit back. Any thread may call it, and only the first call counts."""
        with self._lock:
            if not self._is_released:
                if self._holder and self._holder is not self._permit:
                    self._use.release(self._holder, None)
                self._is_released = True
                self._released = self._use.release(self._permit, self._used)

    async def released(self) -> None:
        if self._released:
            await asyncio.wrap_future(self._released)


async def _is_granted_soon(granted: asyncio.Future[None], was_long: asyncio.Future[None]) -> bool:
    """Waits a little for a permit, and says whether it has come.

    Hundreds of steps may wait, and each of their looks delays a hand-over. So a step looks often
    only once its wait is long, and it is trying to suspend its handler.
    """
    if not was_long.done():
        either = [granted, was_long]
        await asyncio.wait(either, timeout=BEAT, return_when=asyncio.FIRST_COMPLETED)
    if was_long.done() and not granted.done():
        await asyncio.wait([granted], timeout=GLANCE)
    return granted.done()
