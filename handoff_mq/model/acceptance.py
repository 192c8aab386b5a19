"""What to do with an envelope that the broker delivers, or gives up on."""

from handoff_mq.model.delivery import Delivery
from handoff_mq.model.envelope import Envelope
from handoff_mq.model.execution import Execution
from handoff_mq.model.records import Records, put
from handoff_mq.model.rows import Change
from handoff_mq.model.status import DeliveryStatus, ExecutionStatus, Reason, Refused


def accept(envelope: Envelope, records: Records, now: int, retention: int) -> Change | None:
    """The write that takes an envelope into the inbox; None for a duplicate.

    Raises `Refused` for an envelope that this store never sent.
    """
    delivery, execution = records.delivery, records.consumer
    if delivery is None or delivery.sink or not _same_send(envelope, delivery.envelope):
        if now - envelope.sent_at > retention:
            return None  # a late copy of a handoff that finished and was pruned
        raise Refused(
            Reason.CHECKPOINT_MISSING,
            f"this store holds no such send of {envelope.id}; "
            "do the sender and the receiver have the same store?",
        )
    known = delivery.envelope
    if envelope.generation < known.generation or delivery.status is DeliveryStatus.DISCARDED:
        return None

    puts = []
    if delivery.status is not DeliveryStatus.DELIVERED:
        puts.append(put(delivery, delivery.delivered(now)))
    if execution is None:
        puts.append(put(None, Execution.accepted(known, now)))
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
        or not _same_send(envelope, delivery.envelope)
        or envelope.generation < delivery.envelope.generation
    ):
        return None
    if delivery.envelope.is_expired(now):
        return delivery.expired(now)
    return delivery.returned(now, "the broker dead-lettered it", delay=1000)


def _same_send(received: Envelope, stored: Envelope) -> bool:
    return received.sent_at == stored.sent_at and received.checkpoint == stored.checkpoint
