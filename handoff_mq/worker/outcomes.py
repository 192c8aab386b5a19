"""Amends the outcome of an attempt by what its steps have done."""

from handoff_mq.context.attempt import Attempt
from handoff_mq.ordering.rules.order import Deadlock
from handoff_mq.records.endings import How, Outcome
from handoff_mq.steps import finishing, joined, mismatches
from handoff_mq.steps.causes import causes, comes_of
from handoff_mq.worker.work import Exit, Stop, Work


def with_steps(outcome: Outcome, attempt: Attempt, ended: Exit, work: Work) -> Outcome:
    """Adds which step has failed, and whether a cancel would find anything to do."""
    steps = attempt.steps
    failed = [entry.step for entry in steps.setbacks.behind(ended.error) if not entry.inside]
    failed += steps.interrupted if ended.stop is Stop.TIMEOUT else []
    has_unwound = not (work.is_overrunning or work.late_error or attempt.trunk.branches)
    is_tidy = steps.is_live and not (steps.has_clean_up or finishing.unknown_after_cancel(steps))
    is_tidy &= not ended.stop or (ended.stop is Stop.SUSPENDED and has_unwound)
    is_tidy &= outcome.how not in (How.REFUSED, How.OUTAGE)
    is_tidy &= not attempt.lease.record.is_winding_up
    return outcome._replace(is_tidy=is_tidy, failed_step=next(filter(None, failed), ""))


def unless_futile(outcome: Outcome, attempt: Attempt, error: BaseException) -> Outcome:
    """Makes a dead letter at once of an error that a retry would only meet again."""
    steps = attempt.steps
    if standing := [entry for entry in steps.setbacks.behind(error) if entry.stands]:
        why = mismatches.why_final(standing[0], attempt.lease.record.envelope.id)
        return outcome._replace(
            how=How.FUTILE, detail=outcome.detail.replace("\n", f" ({why})\n", 1)
        )
    is_deadlock = any(isinstance(cause, Deadlock) for cause in causes(error))
    is_futile = is_deadlock or comes_of(error, steps.progress.futile)
    return outcome._replace(how=How.FUTILE) if is_futile else outcome


async def unless_rolled_back(outcome: Outcome, attempt: Attempt) -> Outcome:
    """Fails a suspension or a cancel's clean-up if the writes of its steps were not committed."""
    steps = attempt.steps
    if not steps.joined.pending or outcome.how not in (How.SUSPENDED, How.CANCELLED):
        return outcome
    lost = await steps.joined.uncommitted()
    if outcome.how is How.CANCELLED:
        lost = [step.call.name for step in steps.clean_ups if step.call.name in lost]
    if not lost:
        return outcome
    return Outcome(How.FUTILE, joined.rolled_back(lost[0], outcome.how.name.lower()))
