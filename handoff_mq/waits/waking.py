"""Wakes the suspended executions whose waits are over, and cancels children.

It acts on nudges. A nudge is a chore that says to look at one handoff, and is written with whatever
may have ended its wait. One for a running execution is dropped. That loses nothing, because the
write that suspends an execution leaves a nudge of its own, which is seen later.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from handoff_mq.concurrency.clock import BEAT, GRACE
from handoff_mq.concurrency.retries import ENDLESS, HANDLER, LockTimeout, RetryBudget
from handoff_mq.ordering import cycles
from handoff_mq.ordering.rules.order import held_by
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Records, change
from handoff_mq.records.rows import Row
from handoff_mq.records.status import ExecutionStatus, Reason, Refused
from handoff_mq.store.chores import Again, Duty, claim_and_do
from handoff_mq.store.repository import Repository
from handoff_mq.waits import joins
from handoff_mq.waits.cancels import cancel_children
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.nudges import NUDGES, Nudge, Why
from handoff_mq.waits.signals import Signals

FIRST_CHECK_MS, _LONGEST_CHECK_MS = 10_000, 3_600_000
"""A child whose record is found damaged leaves no nudge, so a parent's children are checked too."""
_WAITS_PER_MS = 50
"""A record with many waits is dear to read. A pause after it lets more nudges share the next."""
_UNLESS_LOCKED = RetryBudget(outage=HANDLER.outage, lock=0.1)
"""An application's open transaction must not hold up the nudges of other handoffs."""


class Waker:
    """Carries out nudges, in every worker and relay."""

    def __init__(self, repository: Repository, payloads: Payloads, lease_ms: int) -> None:
        self.duty = Duty(lambda queue, is_due: is_due and queue == NUDGES, self._do)
        self._repository = repository
        self._signals = Signals(Direct(repository, ENDLESS), payloads)
        self._claim_ms = min(lease_ms, int(1000 * GRACE))

    async def _do(self, _: Sequence[Queue]) -> Again:
        return await claim_and_do(
            self._repository,
            Nudge,
            NUDGES,
            self._see_to_all,
            claim_ms=self._claim_ms,
            durable=False,
        )

    async def _see_to_all(self, nudges: Mapping[Row, Nudge]) -> dict[Row, int | None]:
        by_handoff: defaultdict[str, dict[Row, Nudge]] = defaultdict(dict)
        for row, nudge in nudges.items():
            by_handoff[nudge.handoff][row] = nudge
        times = await asyncio.gather(*(self._see_to(*one) for one in by_handoff.items()))
        return {row: at for some in times for row, at in some.items()}

    async def _see_to(self, handoff_id: str, nudges: dict[Row, Nudge]) -> dict[Row, int | None]:
        """Carries out one handoff's nudges. Returns when each is due again, if at all."""
        repository, whys = self._repository, {nudge.why for nudge in nudges.values()}
        try:
            if whys & {Why.CHAIN, Why.CANCELLED}:
                chain = Why.CHAIN in whys
                await cancel_children(repository, handoff_id, _UNLESS_LOCKED, chain=chain)
            records = await self._wake(handoff_id, whys, {nudge.child for nudge in nudges.values()})
            if whys & {Why.SUSPENDED, Why.IDLE} and records.consumer:
                await self._break_cycles(records.consumer)
        except LockTimeout:
            return dict.fromkeys(nudges, repository.clock.now() + int(1000 * BEAT))
        if records.consumer and (ms := len(records.consumer.waits) // _WAITS_PER_MS):
            await asyncio.sleep(ms / 1000)
        now = repository.clock.now()
        return {row: _next_check(nudge, records, now) for row, nudge in nudges.items()}

    async def _wake(
        self, handoff_id: str, whys: Collection[str], ended: Collection[str]
    ) -> Records:
        """Wakes the execution if one of its waits is over. Returns the resulting records."""
        repository = self._repository
        at_all = Why.FAILURE in whys or Why.SUSPENDED in whys
        while True:
            records = await repository.read(handoff_id, ENDLESS)
            old = records.consumer
            if not (old and old.queue.is_local(ExecutionStatus.SUSPENDED)):
                return records
            # The nudge of an only child says that its ask is over, so then nothing need be read.
            is_over = any(w.children == 1 and w.child_ids()[0] in ended for w in old.waits)
            looks = [self._still_open(old, w, at_all=at_all) for w in old.waits if not is_over]
            waits = [wait for wait in await asyncio.gather(*looks) if wait]
            if len(waits) < len(old.waits):
                new = old.woken(repository.clock.now())
            elif tuple(waits) != old.waits:
                new = old.still_suspended(waits)
            else:
                return records
            if await repository.write(change(old, new), _UNLESS_LOCKED):
                return records._replace(consumer=new)

    async def _break_cycles(self, of: Execution) -> None:
        """Ends any deadlock that the execution is in, which takes one that holds up a line."""
        repository, envelope = self._repository, of.envelope
        if held_by(envelope) and cycles.awaited_by(of):
            while cycle := await cycles.find(repository, envelope.id):
                dead = cycle.victim.dead(repository.clock.now(), Reason.DEADLOCK, cycle.detail)
                await repository.write(change(cycle.victim, dead), _UNLESS_LOCKED)

    async def _still_open(self, of: Execution, wait: Awaited, *, at_all: bool) -> Awaited | None:
        """The wait as it now stands, or None if it is over."""
        if wait.kind == WaitKind.ASK:
            join = await joins.look(self._repository, wait, _UNLESS_LOCKED, at_all=at_all)
            return join.awaited if join.failures is None else None
        if wait.kind != WaitKind.SIGNAL:
            return wait
        try:
            signal = await self._signals.read(of.envelope.id, wait.name)
        except Refused:
            return None  # the worker that wakes it makes a dead letter of the damage
        return None if signal and signal.token != wait.set_aside else wait


def _next_check(nudge: Nudge, records: Records, now: int) -> int | None:
    """Returns when the nudge is due again, or None if it is spent.

    The nudge that a suspension left goes on checking the children, ever more rarely. It also falls
    due at their timeout, since they may hold all the slots that their parent could wake in.
    """
    later = now + min(max(3 * (now - nudge.since), FIRST_CHECK_MS), _LONGEST_CHECK_MS)
    execution = records.consumer
    if nudge.why == Why.IDLE:
        return later if execution and execution.is_idle else None
    if not (nudge.why == Why.SUSPENDED and execution and execution.suspended_at == nudge.since):
        return None
    asks = [wait for wait in execution.waits if wait.kind == WaitKind.ASK]
    if not asks or execution.status is not ExecutionStatus.SUSPENDED:
        return None
    return min([later, *(wait.until for wait in asks if wait.until is not None)])
