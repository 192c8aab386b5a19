"""What a cancel writes, wherever the handoff is. The guards of that one write decide every race."""

from typing import NamedTuple

from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import new_token
from handoff_mq.records.records import Records, change, has_ended
from handoff_mq.records.rows import NO_CHANGE, Change
from handoff_mq.records.status import ERASED, DeliveryStatus, ExecutionStatus
from handoff_mq.remote.rules.follow_ups import FORWARDS, FollowUp
from handoff_mq.waits.rules.mailbox import Mailbox, stop_key
from handoff_mq.waits.rules.nudges import Nudge, Why


class Cancelling(NamedTuple):
    """The answer to a cancel, which holds if its write does."""

    has_won: bool
    write: Change | None
    is_forwarded: bool = False
    """Another service has the last word."""


def cancel(
    address: Envelope, records: Records, mailbox: Mailbox, now: int, reason: str, *, chain: bool
) -> Cancelling:
    """Decides a cancel. `address` names the handoff, in case it has yet to be sent."""
    own = _cancel_records(address, records, now, reason)
    puts, parts = [*own.puts], {}
    changes: dict[str, object] = {}
    record = records.decisive
    is_open = record is not None and not has_ended(record)
    if is_forwarded := may_run_elsewhere(records) and (is_open or chain):
        was_chain = bool(mailbox.cancel and mailbox.cancel[1])
        changes |= {"cancel": [reason, chain or was_chain], "has_cancel_won": False}
        puts.append(FollowUp(address.id, now).put(FORWARDS))
    if chain and not mailbox.stops_chain:
        changes["stops_chain"], parts[stop_key(address.id)] = True, b""
        puts.append(Nudge(address.id, now, Why.CHAIN).put())
    if changes:
        puts.insert(0, mailbox.put(address.id, now, **changes))
    return Cancelling(
        _can_stop(records, reason), Change(puts, parts, own.drops) if puts else None, is_forwarded
    )


def may_run_elsewhere(records: Records) -> bool:
    """Whether a service with a store of its own has the handoff, or may have."""
    if records.consumer:
        return records.consumer.remote
    delivery = records.delivery
    return delivery is not None and bool(delivery.envelope.sender and _publishes(delivery))


def is_placeholder(delivery: Delivery) -> bool:
    """Whether it only holds a key that was cancelled before anything was sent under it."""
    return delivery.status is DeliveryStatus.CANCELLED and delivery.envelope.checkpoint == NO_STATE


def _publishes(delivery: Delivery) -> int:
    is_out = delivery.status in (DeliveryStatus.SENDING, DeliveryStatus.SENT)
    return max(delivery.exports, is_out)


def _can_stop(records: Records, reason: str) -> bool:
    """Whether a cancel comes in time. A sink's call cannot be taken back once it has begun."""
    record = records.consumer or records.delivery
    if isinstance(record, Delivery) and (record.calling or record.status is DeliveryStatus.UNKNOWN):
        return False
    if isinstance(record, Execution) and record.ending and reason != ERASED:
        return False
    return record is None or not has_ended(record)


def _stopped(execution: Execution, now: int, reason: str) -> Execution | None:
    """Returns the execution after a cancel, or None if it is being cancelled already.

    An erase overrules an earlier cancel.
    """
    if execution.cancel and (reason != ERASED or execution.cancel.reason == ERASED):
        return None
    is_running = execution.status is ExecutionStatus.RUNNING
    if is_running and execution.due_at > now:
        return execution.told_to_stop(reason)
    if reason == ERASED:
        return execution.changed(undos=0, ending=None).cancelled(now, reason)
    if execution.entries and (is_running or not execution.is_tidy):
        return execution.woken_to_stop(now, reason)
    return execution.cancelled(now, reason)


def _cancel_records(address: Envelope, records: Records, now: int, reason: str) -> Change:
    delivery, execution = records.delivery, records.consumer
    if not _can_stop(records, reason) or (execution and execution.remote):
        return NO_CHANGE
    if execution:
        stopped = _stopped(execution, now, reason)
        return change(execution, stopped) if stopped else NO_CHANGE
    old = delivery or Delivery(address, DeliveryStatus.PENDING, now, new_token())
    cancelled = old.cancelled(now, reason)
    if may_run_elsewhere(records):  # a receipt must be able to overrule this, so no execution
        return change(delivery, cancelled.changed(exports=_publishes(old)))
    write = change(delivery, cancelled)
    if delivery and not delivery.sink:
        return write.plus(
            change(None, Execution.accepted(old.envelope, now).cancelled(now, reason))
        )
    return write
