"""One attempt's waits. Each is a step whose function waits, so it is recorded like any other.

A wait has two entries in the journal. Its beginning fixes its time and commits its children. Its
end is the step's value, and says only how it ended: signals and results stay where they are.
"""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.spawning import Origin
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.execution.fingerprint import Fingerprint
from handoff_mq.execution.journal import Entry
from handoff_mq.execution.lending import Lender, Wait
from handoff_mq.execution.open_steps import OpenStep, StepCall
from handoff_mq.execution.steps import Steps
from handoff_mq.execution.suspension import Host, Suspension, Tasks, Waiter
from handoff_mq.execution.turns import Line, Rank, Turn
from handoff_mq.model.records import Record
from handoff_mq.model.rows import NO_PARTS, Parts
from handoff_mq.model.status import Reason, Refused
from handoff_mq.model.waits import Awaited
from handoff_mq.outbox.access import Direct, Insert
from handoff_mq.outbox.writer import Outbox


class Beginning(NamedTuple):
    """What is written when a wait is first reached."""

    awaited: Awaited
    parts: Parts = NO_PARTS
    children: Sequence[Insert] = ()


class Look(NamedTuple):
    """What one look at a wait has found."""

    awaited: Awaited
    ending: Any = None
    """Plain data that says how it ended, the step's error, or None while it goes on."""
    at: int = 0
    """When it ended."""
    wanted: Record | None = None
    """A child that this worker should start first, if it can."""


class Subject(Protocol):
    """What one call waits for: a signal, a time or children."""

    @property
    def kind(self) -> str: ...

    @property
    def brief_ms(self) -> int:
        """For how long it is worth staying in memory."""

    async def begin(self, name: str, now: int) -> Beginning: ...

    async def look(self, awaited: Awaited) -> Look: ...

    async def value(self, awaited: Awaited, ending: Any) -> Any:
        """What the call returns or raises, now and in every later attempt."""


class WaitCall(NamedTuple):
    """What the application asked for, and where it did so."""

    name: str
    subject: Subject
    fingerprint: Fingerprint
    origin: Origin
    tasks: Tasks | None
    slot: Lender | None


class Waits:
    """Made on a handler's first wait."""

    def __init__(
        self, steps: Steps, outbox: Outbox, entries: Sequence[Entry], host: Host | None
    ) -> None:
        self.suspension = Suspension(steps.progress, steps.open, host)
        self.ranks: dict[str, int] = {}
        """For each limit, the rank of its first step, so that work that has begun goes first."""
        self._steps = steps
        self._progress = steps.progress
        self._outbox = outbox
        self._begun = {entry.wait.name: entry for entry in entries if entry.wait}
        self._ended_at = {e.step: e.position for e in entries if e.step in self._begun}
        self._known = {wait.name: wait for wait in self._progress.lease.record.waits}
        self._line: Line = {}

    async def run(self, call: WaitCall) -> Any:
        turn = Turn(self._line)

        async def wait() -> Any:
            turn.move(Rank.UNSEEN)
            look = await self._wait(call, step, turn)
            await turn.until_first()
            if isinstance(look.ending, Exception):
                raise look.ending
            return look.ending

        schema, invoke = self._progress.route.signal_type(None).schema, OpenStep.call_function
        step = StepCall(call.name, True, wait, invoke, call.fingerprint, schema, call.origin, True)
        if call.name in self._begun:
            self._require_same_kind(call)
        try:
            if call.name in self._ended_at:
                turn.move(Rank.RECORDED, self._ended_at.pop(call.name))
                await turn.until_first()
            ending = await self._steps.run(step)
            return await call.subject.value(self._require_same_kind(call), ending)
        finally:
            turn.leave()

    def _require_same_kind(self, call: WaitCall) -> Awaited:
        """The record of another kind of step is no answer, however lenient the consumer is."""
        entry = self._begun.get(call.name)
        if not (entry and entry.wait and entry.wait.kind == call.subject.kind):
            detail = f"the step {call.name!r} is recorded, and not as {call.fingerprint.function}"
            self._progress.doom(Refused(Reason.STEP_MISMATCH, detail))
        return entry.wait

    async def _wait(self, call: WaitCall, step: StepCall, turn: Turn) -> Look:
        if entry := self._begun.get(call.name):
            await self._steps.compare(entry, step)
        else:
            await self._begin(call)
        awaited = self._known.get(call.name) or self._require_same_kind(call)
        waiter = Waiter(awaited, asyncio.current_task(), call.tasks)
        async with Wait(call.slot) as loan:
            self.suspension.add(waiter)
            try:
                look = await self._until_over(call.subject, waiter, loan, turn)
                turn.move(Rank.ENDED, look.at)
                return look
            finally:
                self.suspension.remove(waiter)
                if not self._progress.lease.is_open:
                    loan.leave_at_once()

    async def _begin(self, call: WaitCall) -> None:
        repository = self._progress.lease.repository()
        now = await repository.now(HANDLER)
        awaited, parts, children = await call.subject.begin(call.name, now)
        entry = Entry(0, None, now, repeat=False, call=call.fingerprint, wait=awaited)
        self._known.pop(call.name, None)
        self._begun[call.name] = entry  # the write outlives a caller that is cancelled
        goes_on = self._steps.open.must_go_on(self._steps.current())
        try:
            await self._progress.recorder.begin_wait(entry, parts, children, despite_cancel=goes_on)
        except Exception:
            del self._begun[call.name]
            self._progress.require_uninterrupted()
            raise
        deliveries = [child.delivery for child in children]
        await self._outbox.count_sent(Direct(repository, HANDLER), deliveries)

    async def _until_over(self, subject: Subject, waiter: Waiter, loan: Wait, turn: Turn) -> Look:
        lease, pauses, idle_from = self._progress.lease, poll_pauses(), ticks() + subject.brief_ms
        await lease.settled()
        while (look := await subject.look(waiter.awaited)).ending is None:
            turn.leave()
            self._progress.require_active()
            await self._steps.record_cut_offs()
            waiter.awaited, waiter.is_idle = look.awaited, ticks() >= idle_from
            if await self.suspension.consider(waiter):
                await asyncio.Future()  # until the worker cancels it, as it does every branch
            if self._is_all_that_runs():
                loan.lend(look.wanted)
            await asyncio.sleep(self._pause(look.awaited, next(pauses), idle_from))
        return look

    def _pause(self, awaited: Awaited, longest: float, idle_from: float) -> float:
        coming = [idle_from - ticks()]
        if awaited.until is not None:
            coming.append(awaited.until - self._progress.lease.clock.now())
        return min([longest, *(ms / 1000 + 0.001 for ms in coming if ms > 0)])

    def _is_all_that_runs(self) -> bool:
        """While another branch is in a step, the slot is in use and is not lent."""
        if len(steps := self._steps.open.all()) == self.suspension.count:
            return True
        around = {name for step in steps if step.call.is_wait for name in step.inside}
        return all(step.call.is_wait or step.call.name in around for step in steps)
