"""Writes the end of an attempt that has not completed an execution."""

from collections.abc import Sequence

from handoff_mq.concurrency.retries import RetryBudget
from handoff_mq.records.endings import How, Outcome, Policy, decide
from handoff_mq.records.execution import Execution
from handoff_mq.records.rows import NO_PARTS, PartKey
from handoff_mq.records.status import DeliveryStatus, Kind
from handoff_mq.steps.journal import Entry, keys_of
from handoff_mq.steps.step_records import reruns
from handoff_mq.store.leases import Lease, R
from handoff_mq.telemetry.metrics import Count

_FAILURES = (How.FAILED, How.FUTILE, How.NOT_DELIVERED, How.TIMED_OUT)


async def end_attempt(
    lease: Lease[R],
    outcome: Outcome,
    policy: Policy,
    budget: RetryBudget,
    forgotten: Sequence[Entry] = (),
    kept: Sequence[Entry] = (),
) -> R | None:
    """Writes the outcome. Returns the record as it now stands, or None if the lease was lost.

    The same write drops the `forgotten` journal entries, so that their steps run again, even in
    front of a decision among the `kept` ones.
    """
    lease.close()
    while True:
        running = await lease.settled()
        record, parts = lease.rider(running) if lease.rider else (running, NO_PARTS)
        drops: list[PartKey] = []
        if isinstance(record, Execution):
            drops = keys_of(record, forgotten)
            again = reruns(record.reruns, forgotten, kept)
            record = record.changed(entries=record.entries - len(forgotten), reruns=again)
        ended = decide(record, outcome, policy, lease.clock.now())
        lease.expects_change = True
        if await lease.repository().move(running, ended, budget, parts, drops):
            # For an unknown delivery, what has ended is a question to the provider.
            if outcome.how in _FAILURES and running.status is not DeliveryStatus.UNKNOWN:
                failed = Count.PUBLISHER_FAILED if running.kind is Kind.PUBLISHER else Count.FAILED
                lease.repository().metrics.count(failed, running.envelope.channel)
            return ended
        if not await lease.is_cancelled() or lease.record.token == running.token:
            return None
