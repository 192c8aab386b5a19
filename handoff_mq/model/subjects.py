"""A subject's index, and what is left of its handoffs once they are erased.

The index is a set of empty parts under the subject's hash. Each is written with the row it names.
"""

from handoff_mq.errors import HandoffFailed
from handoff_mq.model import stored
from handoff_mq.model.cancelling import is_placeholder
from handoff_mq.model.delivery import Delivery
from handoff_mq.model.envelope import NO_STATE, Envelope
from handoff_mq.model.execution import Execution
from handoff_mq.model.names import Key, check_key, derive_id, new_token
from handoff_mq.model.records import Record, Records, nudges, put
from handoff_mq.model.rows import PartKey, Put
from handoff_mq.model.status import ERASED, DeliveryStatus, ExecutionStatus, Kind, Reason


def hash_of(subject: Key) -> str:
    return derive_id("", "subject", check_key(subject, "subject"))


def member(subject: str, row_id: str) -> dict[PartKey, bytes]:
    """The part that lists a handoff or an obituary; nothing if it has no subject."""
    return {(subject, stored.MEMBER_PART + row_id): b""} if subject else {}


def is_erased(delivery: Delivery) -> bool:
    return is_placeholder(delivery) and not delivery.envelope.key


def require_not_erased(parent: Records) -> None:
    """A thread cannot be stopped, and must not bring its subject back by sending."""
    for record in (one for one in parent if one):
        told = record.cancel.reason if isinstance(record, Execution) and record.cancel else ""
        if ERASED in (record.detail, told):
            raise HandoffFailed(Reason.CANCELLED, ERASED)


def tombstones(records: Records, now: int) -> list[Put]:
    """Cancelled records that hold nothing but the id, so that no duplicate runs.

    Whoever waits for the handoff, or is behind it in a line, is told in the same write.
    """
    old = records.decisive
    assert old is not None
    envelope = old.envelope
    bare = Envelope(envelope.id, envelope.channel, "", NO_STATE, now, parent=envelope.parent)
    puts = [
        put(record, _cancelled(kind, bare, now, record))
        for kind, record in zip(
            (Kind.PUBLISHER, Kind.DELIVERY, Kind.CONSUMER), records, strict=True
        )
        if record or kind is Kind.DELIVERY
    ]
    ended = _cancelled(old.kind, envelope, now, old)._replace(needs=old.needs)
    return [*puts, *nudges(old, ended)]


def _cancelled(kind: Kind, envelope: Envelope, now: int, old: Record | None) -> Record:
    token, reason = new_token(), Reason.CANCELLED
    if kind is not Kind.DELIVERY:
        return Execution(kind, envelope, ExecutionStatus.CANCELLED, now, token, reason, ERASED)
    delivery = Delivery(
        envelope, DeliveryStatus.CANCELLED, now, token, reason=reason, detail=ERASED
    )
    return delivery._replace(retention=old.retention) if isinstance(old, Delivery) else delivery
