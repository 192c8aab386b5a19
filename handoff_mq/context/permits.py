"""A step's wait for a limit. It is a wait like any other, except that nothing is recorded."""

import asyncio
import logging
import threading
from dataclasses import dataclass
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import current_branch
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.context.attempt import Attempt
from handoff_mq.errors import ConfigError, LeaseLost
from handoff_mq.limits.limit import Use, token_count
from handoff_mq.limits.limiter import Done, Permit
from handoff_mq.limits.rules.tickets import tenant_number
from handoff_mq.steps.failures import locate
from handoff_mq.steps.open_steps import OpenStep, StepCall, current_step
from handoff_mq.steps.turns import Tasks
from handoff_mq.waits.lending import Wait, current_slot
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.suspension import Waiter

log = logging.getLogger("handoff_mq")

_LOOK_SECONDS = 0.05
"""Between the tries of a step that waits long to suspend its handler."""
_REST_SECONDS = 0.5
"""Between any other's looks at its lease. Hundreds may wait, and each look delays a hand-over."""
_TELL_AFTER_MS = 1000


@dataclass(eq=False)
class Pass:
    """One call's way through a limit: `take`, then `settle` with its value, then `release`."""

    _attempt: Attempt
    _use: Use

    def __post_init__(self) -> None:
        tenant = tenant_number(self._attempt.lease.record.envelope.tenant)
        self._permit = Permit(self._use.estimate, tenant)
        self._place: Permit | None = self._permit
        """What holds or asks for its place in the concurrency. None while that is lent."""
        self._lock = threading.Lock()
        self._used: int | None = None
        self._is_released = False
        self._released: Done | None = None

    @staticmethod
    def of(attempt: Attempt, uses: object) -> "Pass":
        use = Use.of(uses)
        if not attempt.outbox.has_settings(use.limiter.settings):
            raise ConfigError("uses needs a limit on this execution's store")
        return Pass(attempt, use)

    @property
    def exclusive(self) -> str | None:
        return self._use.limit.name if self._use.quota.concurrency else None

    @property
    def has_place(self) -> bool:
        place = self._place
        return bool(self.exclusive and place and place.granted.done() and not self._is_released)

    @property
    def places(self) -> int | None:
        return self._use.quota.concurrency

    async def take(self, step: OpenStep) -> None:
        """Each try of a step takes a permit of its own."""
        call, limit = step.call, self._use.limit.name
        outer = current_step.get() if self.exclusive else None
        while outer and outer.is_running:
            if outer.call.gate and outer.call.gate.exclusive == limit:
                raise ConfigError(
                    f"the step {call.name!r} is inside {outer.call.name!r}, which holds a permit "
                    f"of {limit!r}, so it could wait for ever; give uses= to only one of them"
                )
            outer = outer.outer
        if step.has_begun:
            self.__post_init__()
        branch = current_branch.set(None)  # its timeouts are not the application's
        try:
            async with Wait(current_slot.get() or self._attempt.slot, step=step) as wait:
                await self._wait(call.name, None if step.has_begun else call.origin.tasks, wait)
                if not call.is_wait:  # the steps around it take their places back when it has ended
                    wait.leave_at_once()
        except BaseException:
            self._used = 0
            self.release()
            raise
        finally:
            current_branch.reset(branch)

    async def take_unrecorded(self, call: StepCall) -> None:
        """For a call that a framework records by itself. It waits in memory."""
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
                attempt.progress.require_active()
                waiter.is_idle = permit.is_long
                if permit.is_long:
                    await self._suspend_or_tell(waiter)
            granted.result()
            waiter.is_idle = False
            if self._is_stored(name):
                await attempt.progress.recorder.set_wait(name, None)
            attempt.progress.require_active()
        except BaseException:
            granted.cancel()
            raise
        finally:
            attempt.waits.suspension.remove(waiter)
        attempt.waits.ranks[limit] = permit.rank

    async def _suspend_or_tell(self, waiter: Waiter) -> None:
        """A handler that must stay in memory says in its record what it is waiting for."""
        attempt = self._attempt
        awaited = waiter.awaited = waiter.awaited._replace(rank=self._permit.rank)
        if await attempt.waits.suspension.consider(waiter):
            await asyncio.Future()  # until the worker cancels it, as it does every branch
        if ticks() - self._permit.asked_at > _TELL_AFTER_MS and not self._is_stored(awaited.name):
            await attempt.progress.recorder.set_wait(awaited.name, awaited)

    def _is_stored(self, name: str) -> bool:
        return any(wait.name == name for wait in self._attempt.lease.record.waits)

    def lend(self) -> None:
        """Its step only waits, so another may have its place meanwhile."""
        with self._lock:
            if self._place and self.has_place:
                self._use.release(self._place, None)
                self._place = None

    async def take_back(self) -> None:
        """Its step goes on only with a place, unless the whole attempt is being stopped."""
        progress = self._attempt.progress
        with self._lock:
            if self._place is None and not self._is_released:
                self._place = Permit(0, self._permit.tenant, rank=1, is_return=True)
                self._place.granted.set_running_or_notify_cancel()
                self._use.request(self._place)
            if (place := self._place) is None or place is self._permit:
                return
        loop, is_granted = asyncio.get_running_loop(), asyncio.Event()
        place.granted.add_done_callback(lambda _: call_soon(loop, is_granted.set))
        while not place.granted.done():
            if self._is_released or progress.interruption or not progress.lease.is_open:
                return
            await wait_for(is_granted, _REST_SECONDS)
        place.granted.result()

    def settle(self, value: Any) -> None:
        """The call has been paid for, so a mistake in `actual` must not lose its value."""
        try:
            if self._use.actual and (used := self._use.actual(value)) is not None:
                self._used = token_count(used, "what actual returns")
        except Exception as error:
            limit = self._use.limit.name
            log.error("the limit %s keeps an estimate, as actual failed: %s", limit, locate(error))

    def release(self) -> None:
        """From any thread. Only the first call counts."""
        with self._lock:
            if not self._is_released:
                if self._place and self._place is not self._permit:
                    self._use.release(self._place, None)
                self._is_released = True
                self._released = self._use.release(self._permit, self._used)

    async def released(self) -> None:
        if self._released:
            await asyncio.wrap_future(self._released)


async def _is_granted_soon(granted: asyncio.Future[None], was_long: asyncio.Future[None]) -> bool:
    if not was_long.done():
        either = [granted, was_long]
        await asyncio.wait(either, timeout=_REST_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    if was_long.done() and not granted.done():
        await asyncio.wait([granted], timeout=_LOOK_SECONDS)
    return granted.done()
