"""What code gives up while it waits in memory, from any thread or loop.

That is its worker's slot, its tenant's place, and the places that its steps have at limits. They
are taken back in the order of place, slot and limit, so that whoever has the last can go on.
"""

import asyncio
import concurrent.futures
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, Self

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.branches import Doing, doings, first_busy
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import current_branch
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.errors import LeaseLost
from handoff_mq.records.records import Record
from handoff_mq.steps.open_steps import OpenStep, current_step, outwards
from handoff_mq.waits.idling import PATIENCE_MS, Idleness, Waiting

_OVERTIME_SECONDS = 3
_LOOK_SECONDS = 0.25


class Lender(Protocol):
    """The slot of a running handler or sink. Its methods are called on its own loop."""

    loop: asyncio.AbstractEventLoop
    has_stepped_aside: bool
    """Its work was handed back, to make way for what it waits for."""
    idleness: Callable[[], Idleness] | None
    """That of its handler, while it has one."""

    def lend(self, wait: "Wait", awaited: Record | None) -> None:
        """The wait has begun, or the record that it waits for has changed."""

    def take_back(self, wait: "Wait") -> None:
        """The wait is over. End it once its code may go on."""

    def take_back_now(self, wait: "Wait") -> None:
        """The wait's code has gone on, whether or not a slot was free."""


current_slot: ContextVar[Lender | None] = ContextVar("handoff_mq_slot", default=None)


class Wait:
    """Put `async with` around a polling loop, and call `lend` before each pause.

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
        """`step` is given if the wait is that step's, for a permit. `result_of` is an id."""
        self._result_of = result_of if give_up == math.inf and not _is_under_a_timeout() else ""
        self._step = step
        self._is_for_a_handoff = is_for_a_handoff and step is None
        self._since = ticks()
        self._around = list(outwards(step or current_step.get()))
        self._idleness: Idleness | None = None
        self._looking: asyncio.TimerHandle | None = None
        self.was_cancelled = False
        self._is_leaving = False
        self._wanted = ""
        """The limit at which it is taking a place back, once the wait itself is over."""
        self._slot = slot
        self._give_up = give_up
        self.awaited: Record | None = None
        # Pending until the worker's loop has lent the slot, and finished once it is back.
        self._loan: concurrent.futures.Future[None] | None = None

    def notice(self, *, is_brief: bool = False) -> None:
        """Gives up all but the slot, once nothing else is using it."""
        if not self._looking and (self._around or self._slot):
            self._look(asyncio.current_task(), is_brief)

    def _look(self, task: asyncio.Task[Any] | None, is_brief: bool = False) -> None:
        self._looking = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, task)
        for step in self._around:
            step.waiting[self], gate = task, step.call.gate
            may_lend = gate and gate.has_place and (gate.exclusive or "") > self._wanted
            if gate and may_lend and not is_brief and self._is_all_of(step):
                gate.lend()
        if make := self._slot and self._slot.idleness:
            self._idleness = make()
            kinds = self._step is not None or bool(self._wanted), self._is_for_a_handoff
            self._idleness.notice(self, Waiting(task, self._since, *kinds, self._result_of))

    def _is_all_of(self, step: OpenStep) -> bool:
        """Whether no task of the step is busy. A blocking wait cannot see its other threads."""
        if (loop := asyncio.get_running_loop()) is bridge.background_loop():
            return True
        trunks = [one.trunk for one in self._around[: self._around.index(step) + 1] if one.trunk]
        waiting = set(step.waiting.values())
        tasks = {task for trunk in trunks for task in trunk.tasks_on(loop)}
        if not self._is_for_a_handoff:
            return first_busy(tasks, waiting) is None
        # The handoff may need this place, and the other tasks may last until it has ended.
        if ticks() - self._since < PATIENCE_MS:
            return doings(tasks, waiting, {}) <= {Doing.WAITING}
        return Doing.WORKING not in doings([t.task for t in trunks if t.task], waiting, {})

    def lend(self, awaited: Record | None = None) -> None:
        """`awaited` is the record as it was just read, which the worker will start first."""
        self.notice()
        if (slot := self._slot) is None:
            return
        if slot.has_stepped_aside:
            raise LeaseLost("this attempt was handed back, so that what it waits for can run")
        if self._loan is None or _token(awaited) != _token(self.awaited):
            self._loan, self.awaited = self._loan or concurrent.futures.Future(), awaited
            call_soon(slot.loop, slot.lend, self, awaited)

    def leave_at_once(self) -> None:
        """The work is on its way out of the worker, and needs no slot for that."""
        self._is_leaving = True

    def begin(self) -> bool:
        """For the lender. False if the wait was over before the worker's loop heard of it."""
        return self._loan is not None and self._loan.set_running_or_notify_cancel()

    def end(self) -> None:
        """For the lender: the code that waited may go on."""
        assert self._loan is not None
        self._loan.set_result(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        waking = self._stop_looking()
        self.was_cancelled = kind is asyncio.CancelledError
        goes_on = kind is not GeneratorExit and not self._is_leaving
        # A handler that blocks the worker's loop has lent no slot, since that loop never ran
        # `lend`. Waiting for that loop would be a deadlock.
        slot = self._slot if self._loan and not self._loan.cancel() else None
        try:
            if goes_on and waking:
                await self._in_time(waking)
            if goes_on and slot and self._loan:
                call_soon(slot.loop, slot.take_back, self)
                await self._in_time(self._loan)
        finally:
            if slot and self._loan and not self._loan.done():
                call_soon(slot.loop, slot.take_back_now, self)
        if goes_on:
            await self._take_places_back()

    async def _take_places_back(self) -> None:
        """In the order of their limits' names, lending the later ones, so that steps inside steps
        cannot wait for each other. It is a wait for a permit, which stops the timeout."""
        gates = {g.exclusive: g for step in self._around if (g := step.call.gate) and g.exclusive}
        try:
            while missing := [limit for limit, gate in gates.items() if not gate.has_place]:
                self._wanted = min(missing)
                self.notice(is_brief=True)
                await gates[self._wanted].take_back()
                if not gates[self._wanted].has_place:  # its step has ended, or is being stopped
                    del gates[self._wanted]
        finally:
            if self._wanted:
                self._stop_looking()

    def _stop_looking(self) -> concurrent.futures.Future[None] | None:
        """Returns what gives the handler its tenant's place again, if it has none."""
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


def _is_under_a_timeout() -> bool:
    branch = current_branch.get()
    while branch and not branch.trunk.has_timeouts:
        branch = branch.trunk.caller
    return branch is not None


def _token(record: Record | None) -> int | None:
    return record.token if record else None
