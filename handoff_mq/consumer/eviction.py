"""Ends an attempt in the store without the help of its loop, which may never turn again."""

import asyncio
import logging
from collections.abc import Callable

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.consumer.runner import Runner
from handoff_mq.consumer.work import Stop, Work
from handoff_mq.execution.ending import end_attempt
from handoff_mq.execution.journal import salvage_journal, unknown_steps
from handoff_mq.model.delivery import Delivery
from handoff_mq.model.endings import Outcome
from handoff_mq.model.execution import Execution
from handoff_mq.model.status import DeliveryStatus
from handoff_mq.storage.leases import LeaseKeeper
from handoff_mq.storage.payloads import Payloads

log = logging.getLogger("handoff_mq")


async def evict(leases: LeaseKeeper, runner: Runner, work: Work, why: Stop) -> None:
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
    """While the call can still go on, the provider's "no" would be the wrong answer."""
    lease, pauses = leases.hold(unknown), poll_pauses()
    try:
        while work.is_overrunning:
            await asyncio.sleep(next(pauses))
    finally:
        lease.release()


async def until_between_steps(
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
