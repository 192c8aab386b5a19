"""What to do with an envelope from a service that has a store of its own."""

from handoff_mq.inbox.rules import revives, same_send
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records import labels, wire
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, HeaderValue
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import derive_id, new_token
from handoff_mq.records.records import Records, put
from handoff_mq.records.rows import Change, Parts, Put
from handoff_mq.records.status import DeliveryStatus, Reason, Refused
from handoff_mq.records.subjects import is_erased, member, other_owner
from handoff_mq.remote.rules.follow_ups import REPORTS, FollowUp
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.waits.rules.cancelling import is_placeholder


def is_foreign(envelope: Envelope, records: Records, service: str) -> bool:
    """Whether it was sent from another store than this one."""
    if envelope.sender in ("", service):
        return False
    delivery = records.delivery
    return (
        delivery is None
        or envelope.sender in delivery.senders
        or envelope.sender != delivery.envelope.sender
        or not same_send(envelope, delivery.envelope)
    )


def require_admissible(envelope: Envelope, now: int, retention: int, max_state_bytes: int) -> None:
    """Raises `Refused` unless the state of an envelope that is new here is worth fetching."""
    is_sound = (
        envelope.id == derive_id(envelope.channel, envelope.key)
        and all(type(text) is str for text in (*envelope.trail, *envelope.headers, *envelope.holds))
        and all(type(text) is str for pair in envelope.trace.items() for text in pair)
        and all(isinstance(value, HeaderValue) for value in envelope.headers.values())
    )
    wire.require(is_sound, "the envelope's id, trail, headers or trace is malformed")
    if now - envelope.sent_at - envelope.delay > retention:
        detail = "it is older than its receiver's retention, so it may have run and been forgotten"
        raise Refused(Reason.TOO_OLD, detail)
    if envelope.is_expired(now):
        raise Refused(Reason.EXPIRED, "its receiver first saw it after the deadline")
    if (size := envelope.checkpoint.size) > max_state_bytes:
        detail = f"the state has {size:,} bytes; max_state_bytes there is {max_state_bytes:,}"
        raise Refused(Reason.OVERSIZE, detail)


def report(envelope: Envelope, now: int, receipt: Receipt | None = None) -> Put:
    """The chore that answers an envelope: with `receipt`, or else with how its handoff stands."""
    return FollowUp(envelope.id, now, envelope.sender, receipt and receipt.to_map()).put(REPORTS)


def accept_new(envelope: Envelope, parts: Parts, now: int, retention: int) -> Change:
    """The write that accepts an envelope that is new here, with the parts of its state.

    It gets a delivery here too, so that a sender in this store finds its key taken.
    """
    delivery = Delivery(envelope, DeliveryStatus.DELIVERED, now, new_token())
    delivery = delivery.changed(senders=[envelope.sender], retention=retention)
    execution = Execution.accepted(envelope, now).changed(reports=True).in_order()
    parts = {**parts, **member(envelope.subject, envelope.id), **labels.parts(envelope)}
    return Change([put(None, delivery), put(None, execution), report(envelope, now)], parts)


def accept_cancelled(
    envelope: Envelope, records: Records, now: int, retention: int, reason: str
) -> Change:
    """The write for a handoff that was cancelled before it arrived. It needs no state."""
    delivery = Delivery(envelope, DeliveryStatus.DELIVERED, now, new_token())
    delivery = delivery.changed(senders=[envelope.sender], retention=retention)
    execution = Execution.accepted(envelope, now).changed(reports=True).cancelled(now, reason)
    puts = [put(records.delivery, delivery), put(None, execution), report(envelope, now)]
    return Change(puts, member(envelope.subject, envelope.id) | labels.parts(envelope))


def difference(cipher: Cipher, received: Envelope, known: Envelope) -> str:
    """What makes it another send than the one that its key names here, if anything."""
    is_same_state = known.checkpoint.sha256 == received.checkpoint.sha256
    return other_owner(cipher, received, known) if is_same_state else "state"


def accept_known(
    envelope: Envelope, records: Records, now: int, retention: int, cipher: Cipher
) -> Change:
    """The write for an envelope whose key we hold already. Its sender always gets a receipt."""
    delivery, execution = records.delivery, records.consumer
    assert delivery is not None
    if is_erased(delivery):
        return Change([report(envelope, now, Receipt.of_erased(envelope))])
    if is_placeholder(delivery):
        return accept_cancelled(envelope, records, now, retention, delivery.detail)
    if other := "state" if delivery.sink else difference(cipher, envelope, delivery.envelope):
        raise Refused(Reason.KEY_CONFLICT, f"at its receiver, the key names a different {other}")
    puts = [report(envelope, now)]
    if envelope.sender not in delivery.senders:
        joined = Delivery(delivery.envelope, DeliveryStatus.DELIVERED, now, new_token())
        joined = joined.changed(
            senders=[*delivery.senders, envelope.sender],
            history=delivery.history,
            retention=max(retention, delivery.retention),
        )
        puts.append(put(delivery, joined))
    if execution is None:
        puts.append(put(None, Execution.accepted(envelope, now).changed(reports=True).in_order()))
    elif revives(envelope, execution):
        puts.append(put(execution, execution.replayed(now, envelope)))
    return Change(puts)
