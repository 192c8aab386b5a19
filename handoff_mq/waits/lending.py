"""Lends out what a handler holds while it waits in memory, and takes it back afterwards.

What it waits for may need the very things that it holds. There are three, and each has a keeper:

- its share of `per_tenant`, which it gives up when it is idle (`waits/idling.py`);
- its slot in the worker (`worker/slots.py`);
- the permits of the steps around the wait, at limits with a `concurrency` (`context/permits.py`).

Every wait takes them back in that order, so whoever has the last can go on. A wait may be in any
thread, and on any loop.
"""

import asyncio
import concurrent.futures
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, Self

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.branches import Doing, doings, first_busy
from handoff_mq.concurrency.clock import POLL, ticks
from handoff_mq.concurrency.lineage import current_branch
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.errors import LeaseLost
from handoff_mq.records.records import Record
from handoff_mq.steps.open_steps import OpenStep, current_step, outwards
from handoff_mq.waits.idling import Idleness, WaitReport

_OVERTIME_SECONDS = 3
"""How long code that has given up its wait still waits for a slot, before it goes on without."""
_PATIENCE_MS = 10_000
"""How long other tasks of a handler can keep it from lending to a handoff that it waits for."""


class Lender(Protocol):
    """The slot of a running handler or sink. Its methods must be called on its own loop."""

    loop: asyncio.AbstractEventLoop
    has_stepped_aside: bool
    """Whether its work was handed back to the store, to make way for what it waits for."""
    idleness: Callable[[], Idleness] | None
    """Returns the `Idleness` of its handler. A sink has none."""

    def lend(self, wait: "Wait") -> None:
        """Frees the slot for other work, and has the worker start `wait.awaited` first."""

    def take_back(self, wait: "Wait", at_once: bool = False) -> None:
        """Finishes `wait.loan` when a slot is free or, with `at_once`, whether or not one is."""


current_slot: ContextVar[Lender | None] = ContextVar("handoff_mq_slot", default=None)


class Wait:
    """One wait in memory. Put `async with` around a polling loop, and call `lend` in each round.

    Leaving the block waits for a slot again. So that timeouts keep their meaning, that lasts only
    a few seconds past `give_up` (in `ticks`) or a cancellation.
    """

    def __init__(
        self,
        slot: Lender | None,
        give_up: float = math.inf,
        step: OpenStep | None = None,
        *,
        result_of: str | None = None,
        is_for_a_handoff: bool = True,
    ) -> None:
        """Give `step` if that step waits for a permit, and `result_of` a handoff's id."""
        self.awaited: Record | None = None
        """The record that it waits for, as it was last read."""
        self.loan: concurrent.futures.Future[None]
        """Made by `lend`. It runs from when the worker's loop lends the slot until that is back."""
        self.was_cancelled = False
        self._slot = slot
        self._lender: Lender | None = None
        """The slot, once it has been asked to lend."""
        self._give_up = give_up
        self._since = ticks()
        self._result_of = result_of if give_up == math.inf and not _is_under_a_timeout() else ""
        self._is_for_a_permit = step is not None
        self._is_for_a_handoff = is_for_a_handoff and step is None
        self._around = list(outwards(step or current_step.get()))
        self._idleness: Idleness | None = None
        self._looking: asyncio.TimerHandle | None = None
        self._is_leaving = False
        self._wanted = ""
        """The limit whose permit it is taking back, once the wait itself is over."""

    def lend(self, awaited: Record | None = None) -> None:
        """Lends the slot, and calls `notice`. The worker will start `awaited` before new work."""
        self.notice()
        if (slot := self._slot) is None:
            return
        if slot.has_stepped_aside:
            raise LeaseLost("this attempt was handed back, so that what it waits for can run")
        if not self._lender:
            self._lender, self.loan = slot, concurrent.futures.Future()
        elif _token(awaited) == _token(self.awaited):
            return
        self.awaited = awaited
        call_soon(slot.loop, slot.lend, self)

    def notice(self, *, is_brief: bool = False) -> None:
        """Begins to look, a few times a second, whether permits and the tenant's share are unused.

        With `is_brief`, the wait may well be over at once, so the first look lends no permit.
        """
        if not self._looking and (self._around or self._slot):
            self._look(asyncio.current_task(), is_brief)

    def leave_at_once(self) -> None:
        """Has the block end without taking anything back, for code that needs nothing to go on."""
        self._is_leaving = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        waking = self._stop_looking()
        self.was_cancelled = kind is asyncio.CancelledError
        goes_on = kind is not GeneratorExit and not self._is_leaving
        # The loan can be cancelled only if the worker's loop has not run `Lender.lend`. The handler
        # may be what blocks that loop, so waiting for it would be a deadlock.
        slot = self._lender if self._lender and not self.loan.cancel() else None
        try:
            if goes_on and waking:
                await self._in_time(waking)
            if goes_on and slot:
                call_soon(slot.loop, slot.take_back, self)
                await self._in_time(self.loan)
        finally:
            if slot and not self.loan.done():
                call_soon(slot.loop, slot.take_back, self, True)
        if goes_on:
            await self._take_permits_back()

    def _look(self, task: asyncio.Task[Any] | None, is_brief: bool = False) -> None:
        pause = self._idleness.pause if self._idleness else POLL
        self._looking = asyncio.get_running_loop().call_later(pause, self._look, task)
        is_overdue = self._is_for_a_handoff and ticks() - self._since > _PATIENCE_MS
        for step in self._around:
            step.waiting[self], gate = task, step.call.gate
            # A step that is not yet running may just have got the permit that it is to start with.
            # It lends that only to `_take_permits_back`, which gets it again.
            if gate and gate.has_place and (step.is_running or self._wanted) and not is_brief:
                is_wanted = (gate.exclusive or "") <= self._wanted
                if not is_wanted and self._only_waits(step, is_overdue):
                    gate.lend()
        if self._slot and (make := self._slot.idleness):
            self._idleness = make()
            kinds = self._is_for_a_permit, self._is_for_a_handoff
            self._idleness.notice(self, WaitReport(task, *kinds, is_overdue, self._result_of))

    def _only_waits(self, step: OpenStep, is_overdue: bool) -> bool:
        """Whether no task of the step is busy. A blocking wait cannot see its other threads."""
        if (loop := asyncio.get_running_loop()) is bridge.background_loop():
            return True
        trunks = [one.trunk for one in self._around[: self._around.index(step) + 1] if one.trunk]
        waiting = set(step.waiting.values())
        if is_overdue:
            # The awaited handoff may need this permit, and a task that the step does not await,
            # such as a heartbeat, may last until that handoff has ended.
            return Doing.WORKING not in doings([t.task for t in trunks if t.task], waiting, {})
        tasks = {task for trunk in trunks for task in trunk.tasks_on(loop)}
        if self._is_for_a_handoff:
            return doings(tasks, waiting, {}) <= {Doing.WAITING}
        return first_busy(tasks, waiting) is None

    def _stop_looking(self) -> concurrent.futures.Future[None] | None:
        """Returns a future if the handler was idle, and must first get its tenant's share back."""
        if self._looking:
            self._looking.cancel()
        self._looking = None
        for step in self._around:
            step.waiting.pop(self, None)
        return self._idleness.wake(self) if self._idleness else None

    async def _in_time(self, back: concurrent.futures.Future[None]) -> None:
        left = 0 if self.was_cancelled else max(self._give_up - ticks(), 0) / 1000
        loop, is_back = asyncio.get_running_loop(), asyncio.Event()
        back.add_done_callback(lambda _: call_soon(loop, is_back.set))
        await wait_for(is_back, None if left == math.inf else left + _OVERTIME_SECONDS)

    async def _take_permits_back(self) -> None:
        """Takes the permits back in the order of their limits' names, and lends the later ones.

        Otherwise two nested steps could each hold the permit that the other waits for. This is a
        wait for a permit like any other, so the handler's timeout stands still.
        """
        gates = {g.exclusive: g for step in self._around if (g := step.call.gate) and g.exclusive}
        try:
            while missing := [limit for limit, gate in gates.items() if not gate.has_place]:
                self._wanted, self._is_for_a_permit = min(missing), True
                self.notice(is_brief=True)
                await gates[self._wanted].take_back()
                if not gates[self._wanted].has_place:  # its step has ended, or is being stopped
                    del gates[self._wanted]
        finally:
            if self._wanted:
                self._stop_looking()


def _is_under_a_timeout() -> bool:
    branch = current_branch.get()
    while branch and not branch.trunk.has_timeouts:
        branch = branch.trunk.caller
    return branch is not None


def _token(record: Record | None) -> int | None:
    return record.token if record else None
