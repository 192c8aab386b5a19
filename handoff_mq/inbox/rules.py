"""What to do with an envelope that the broker delivers, or gives up on."""

from collections.abc import Callable

from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Records, put
from handoff_mq.records.rows import Change
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Reason, Refused
from handoff_mq.records.subjects import is_erased


def accept(
    envelope: Envelope,
    records: Records,
    now: int,
    retention: int,
    start: Callable[[Execution], Execution],
) -> Change | None:
    """The write that takes an envelope into the inbox; None for a duplicate.

    `start` may claim a new execution in the same write. Raises `Refused` for an envelope that
    this store never sent.
    """
    delivery, execution = records.delivery, records.consumer
    if envelope.requests:  # from this very store, whose mailbox has them already
        return None
    if delivery is None or delivery.sink or not same_send(envelope, delivery.envelope):
        if delivery and is_erased(delivery):
            return None
        if now - envelope.sent_at > retention:
            return None  # a late copy of a handoff that finished and was pruned
        raise Refused(
            Reason.CHECKPOINT_MISSING,
            f"this store holds no such send of {envelope.id}; "
            "a sender with another store needs the settings service and transit",
        )
    known = delivery.envelope
    if execution and execution.remote:
        return None
    if envelope.generation < known.generation or delivery.status is DeliveryStatus.DISCARDED:
        return None
    if delivery.status is DeliveryStatus.CANCELLED:
        # Now it is known that no other service has it, which the cancel had to leave open.
        cancelled = Execution.accepted(known, now).cancelled(delivery.due_at, delivery.detail)
        return None if execution else Change([put(None, cancelled)])

    puts = []
    if delivery.status is not DeliveryStatus.DELIVERED:
        puts.append(put(delivery, delivery.delivered(now)))
    if execution is None:
        puts.append(put(None, start(Execution.accepted(known, now))))
    elif revives(known, execution):
        puts.append(put(execution, execution.replayed(now, known)))
    return Change(puts) if puts else None


def revives(envelope: Envelope, execution: Execution) -> bool:
    """A replay's envelope wakes a dead execution, but never a completed or discarded one."""
    return (
        execution.status is ExecutionStatus.DEAD
        and envelope.generation > execution.envelope.generation
    )


def take_back(envelope: Envelope, records: Records, now: int) -> Delivery | None:
    """What becomes of a delivery that the broker dead-lettered; None if that no longer matters."""
    delivery = records.delivery
    if (
        delivery is None
        or delivery.status not in (DeliveryStatus.SENDING, DeliveryStatus.SENT)
        or not same_send(envelope, delivery.envelope)
        or envelope.generation < delivery.envelope.generation
    ):
        return None
    if delivery.envelope.is_expired(now) and not delivery.envelope.sender:
        return delivery.expired(now)
    publishes = delivery.exports + (delivery.status is DeliveryStatus.SENDING)
    # If there was any other copy, it may have arrived, and only its receiver can say.
    if delivery.envelope.is_expired(now) and publishes == 1:
        detail = (
            "the deadline passed while it was in the broker, and no receipt has come; "
            "that is no proof that it did not run, and a receipt would overrule this"
        )
        return delivery.changed(exports=1).dead(now, Reason.EXPIRED, detail)
    return delivery.exported().returned(now, "the broker dead-lettered it", delay=1000)


def same_send(received: Envelope, stored: Envelope) -> bool:
    return received.sent_at == stored.sent_at and received.checkpoint == stored.checkpoint
