"""One attempt's waits. Each is a step whose function waits, so it is recorded like any other.

A wait has two entries in the journal. Its beginning fixes its time and commits its children. Its
end is the step's value, and says only how it ended: signals and results stay where they are.
`waits/rules/timeouts.py` says what happens when one times out.
"""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from handoff_mq.concurrency.clock import GRACE, POLL, ticks
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.tasks import poll_pauses, wait_for
from handoff_mq.outbox.access import Direct, Insert
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records.records import Record
from handoff_mq.records.rows import NO_PARTS, Parts
from handoff_mq.steps.call_queue import Origin, QueuedCall
from handoff_mq.steps.fingerprint import Call
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.mismatches import label
from handoff_mq.steps.open_steps import OpenStep, Result, StepCall, current_step
from handoff_mq.steps.steps import Steps
from handoff_mq.waits.cancels import cancel_each
from handoff_mq.waits.idling import MS_PER_WAIT
from handoff_mq.waits.lending import Lender, Wait
from handoff_mq.waits.past_waits import PastWaits
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.suspension import Host, Suspension, Waiter

_UNSEEN = -1
"""The ending time of a wait that nobody has looked at, as it may have ended before any other."""
_MOST_WANTED = 32
"""How many of a handler's asks name a child to start first. The worker goes through them often."""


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

    async def look(self, awaited: Awaited, past: PastWaits) -> Look: ...

    async def value(self, awaited: Awaited, ending: Any, past: PastWaits) -> Any:
        """What the call returns or raises, now and in every later attempt."""


class WaitCall(NamedTuple):
    """What the application asked for, and where it did so."""

    name: str
    subject: Subject
    made: Call
    origin: Origin
    slot: Lender | None
    is_loose: bool


class Waits:
    """Runs the waits of one attempt. It is made on the handler's first wait."""

    def __init__(self, steps: Steps, outbox: Outbox, host: Host | None) -> None:
        self.suspension = Suspension(steps.progress, steps.open, steps.trunk, host)
        self.ranks: dict[str, int] = {}
        """For each limit, the rank of its last permit, so that work that has begun goes first."""
        self._steps = steps
        self._progress = steps.progress
        self._outbox = outbox
        self._past = PastWaits(steps.progress)
        self._beginning: dict[str, Entry] = {}
        """The beginnings that this attempt has written, or is writing."""
        self._known = {wait.name: wait for wait in self._progress.lease.record.waits}
        self._next_looks = self._last_ending = self._next_check = 0.0
        self._only_waits = False
        self._wanting: set[Waiter] = set()

    async def run(self, call: WaitCall) -> Any:
        """Runs one wait as a step.

        Waits that are over return in the order in which they ended, however late we look.
        """
        replay, turns = self._steps.replay_here(), list[QueuedCall]()

        async def wait() -> Any:
            step = current_step.get()
            assert step is not None
            turns.append(replay.endings.join(_UNSEEN, call.origin))
            look = await self._wait(call, step, turns[0])
            turns.append(replay.endings.join(look.at, call.origin))
            turns[1].may_go_along = True
            replay.endings.leave(turns[0])
            await replay.until_first_to_end(turns[1], self._past.are_all_awaited)
            if isinstance(look.ending, Exception):
                raise look.ending
            return look.ending

        async def finish(ending: Any) -> Result:
            try:
                awaited = self._awaited(call)
                if not turns:  # the ending is from its record
                    await self._past.read_from(call.name)
                return Result(await call.subject.value(awaited, ending, self._past))
            except Exception as error:
                return Result(error=error)

        schema, invoke = self._progress.route.signal_type(None).schema, OpenStep.call_function
        step = StepCall(
            *(call.name, True, wait, invoke, call.made, schema, call.origin),
            is_wait=True,
            is_loose=call.is_loose,
            finish=finish,
            let_go=lambda: self._cancel_children(call.name),
        )
        if self._begun(call.name):
            self._awaited(call)
        try:
            return await self._steps.run(step)
        finally:
            for turn in turns:
                replay.endings.leave(turn)

    def _begun(self, name: str) -> Entry | None:
        return self._beginning.get(name) or self._progress.records.beginning_of(name)

    def _awaited(self, call: WaitCall) -> Awaited:
        """Returns the wait as it began. One of another kind is always a mismatch."""
        entry = self._begun(call.name)
        assert entry is not None
        if not (entry.wait and entry.wait.kind == call.subject.kind):
            why = f"{label(entry)} is recorded, and is now a call of {call.made.function}."
            self._steps.checks.stop(self._steps.replay, entry, why, may_accept=False)
        return entry.wait

    async def _cancel_children(self, name: str) -> None:
        lease, entry = self._progress.lease, self._begun(name)
        if entry and entry.wait and entry.wait.children:
            await lease.settled()
            reason = f"its parent has cancelled the ask {name!r}"
            await cancel_each(
                lease.repository(), entry.wait.child_ids(), reason, HANDLER, chain=False
            )

    async def _wait(self, call: WaitCall, step: OpenStep, unseen: QueuedCall) -> Look:
        if not self._begun(call.name):
            self._past.forget()
            if self._steps.joined.pending:
                await self._let_commit(call, step, unseen)
            await self._begin(call, step)
        awaited = self._known.get(call.name) or self._awaited(call)
        waiter = Waiter(awaited, asyncio.current_task(), call.origin.tasks)
        async with Wait(call.slot, is_for_a_handoff=awaited.kind == WaitKind.ASK) as loan:
            self.suspension.add(waiter)
            try:
                return await self._until_over(call.subject, waiter, loan, step, unseen)
            finally:
                self.suspension.remove(waiter)
                self._wanting.discard(waiter)
                if not self._progress.lease.is_open:
                    loan.leave_at_once()

    async def _let_commit(self, call: WaitCall, step: OpenStep, unseen: QueuedCall) -> None:
        """Has the handler's resources commit the steps that are still open in their transaction.

        No wait may begin on top of steps that could yet be rolled back. So the handler is suspended
        for no time, which closes its resources.
        """
        joined, now = self._steps.joined, self._progress.lease.clock.now()
        nap = Awaited(call.name, WaitKind.SLEEP.value, now, now)
        waiter = Waiter(nap, asyncio.current_task(), call.origin.tasks, is_idle=True)
        pauses, give_up = poll_pauses(), ticks() + 1000 * GRACE
        self.suspension.add(waiter)
        try:
            while await joined.still_open():
                step.replay.endings.leave(unseen)
                if await self.suspension.consider(waiter):
                    await asyncio.Future()
                if len(self._steps.open.all()) > self.suspension.count + len(step.inside):
                    give_up = ticks() + 1000 * GRACE  # other steps are still running
                if ticks() > give_up:
                    joined.refuse(f"{step.call.label} cannot begin, as")
                await asyncio.sleep(next(pauses))
        finally:
            self.suspension.remove(waiter)

    async def _begin(self, call: WaitCall, step: OpenStep) -> None:
        steps, repository = self._steps, self._progress.lease.repository()
        now = await repository.now(HANDLER)
        awaited, parts, children = await call.subject.begin(call.name, now)
        entry: Entry = steps.entry(step)._replace(
            step=None,
            at=now,
            repeat=False,
            wait=awaited,
            is_decision=awaited.kind == WaitKind.SIGNAL,
            deadlines=steps.timeouts.deadlines(call.origin),
        )
        self._known.pop(call.name, None)
        self._beginning[call.name] = entry  # the write outlives a caller that is cancelled
        goes_on = steps.open.must_go_on(step)
        try:
            await self._progress.recorder.begin_wait(entry, parts, children, despite_cancel=goes_on)
        except Exception:
            del self._beginning[call.name]
            if self._progress.notice_stop():
                self._progress.require_uninterrupted()
            raise
        steps.timeouts.keep_to(entry.deadlines, call.name, call.origin)
        deliveries = [child.delivery for child in children]
        await self._outbox.count_sent(Direct(repository, HANDLER), deliveries)

    async def _until_over(
        self, subject: Subject, waiter: Waiter, loan: Wait, step: OpenStep, unseen: QueuedCall
    ) -> Look:
        lease, pauses, began = self._progress.lease, poll_pauses(), ticks()
        await lease.settled()
        while (look := await subject.look(waiter.awaited, self._past)).ending is None:
            step.replay.endings.leave(unseen)
            self._progress.require_active()
            # While its other waits keep ending, a suspension would only lead to another replay.
            brief_ms = subject.brief_ms and subject.brief_ms + 2 * self._spacing_ms
            idle_from = max(began, self._last_ending) + brief_ms
            waiter.awaited, waiter.is_idle = look.awaited, ticks() >= idle_from
            if waiter.is_idle and step.replay.trunk.timeouts:
                self._steps.timeouts.adopt(step.call.origin)
            if await self.suspension.consider(waiter):
                await asyncio.Future()  # until the worker cancels it, as it does every branch
            if look.wanted and len(self._wanting) < _MOST_WANTED:
                self._wanting.add(waiter)
            if self._is_all_that_runs():
                loan.lend(look.wanted if waiter in self._wanting else None)
            loan.notice()
            usual = max(next(pauses), POLL * self.suspension.is_lingering)  # it will be woken
            await wait_for(waiter.news, self._pause(look.awaited, usual, idle_from))
            if self._spacing_ms > 1000 * POLL:  # much may have ended since, in any order
                step.replay.endings.put_back(unseen)
        self._last_ending = ticks()
        return look

    @property
    def _spacing_ms(self) -> int:
        return MS_PER_WAIT * self.suspension.count

    def _pause(self, awaited: Awaited, usual: float, idle_from: float) -> float:
        """Returns the seconds until the next look. Many waits look together, and share a read."""
        if self._next_looks <= (now := ticks()):
            self._next_looks = now + self._spacing_ms
        longest = usual if self._spacing_ms < 1000 * usual else (self._next_looks - now) / 1000
        coming = [idle_from - now]
        if awaited.until is not None:
            coming.append(awaited.until - self._progress.lease.clock.now())
        return min([longest, *(ms / 1000 + 0.001 for ms in coming if ms > 0)])

    def _is_all_that_runs(self) -> bool:
        """Whether only waits are open. While another branch is in a step, the slot is not lent."""
        if ticks() >= self._next_check:  # many waits ask at once
            self._next_check = ticks() + self._spacing_ms / 10
            steps = self._steps.open.all()
            around = {name for step in steps if step.call.is_wait for name in step.inside}
            busy = (s for s in steps if s.has_begun and not s.call.is_wait)
            self._only_waits = all(step.call.name in around for step in busy)
        return self._only_waits
