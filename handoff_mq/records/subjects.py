"""A subject's index, and what is left of its handoffs once they are erased.

The index is a set of empty parts under the subject's hash. Each is written with the row it names.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

from handoff_mq.errors import HandoffFailed
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records import stored
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import Key, check_key, derive_id, new_token
from handoff_mq.records.records import Record, Records, nudges, put
from handoff_mq.records.rows import PartKey, Put
from handoff_mq.records.status import ERASED, DeliveryStatus, ExecutionStatus, Kind, Reason
from handoff_mq.waits.rules.cancelling import is_placeholder


def hash_of(subject: Key) -> str:
    return derive_id("", "subject", check_key(subject, "subject"))


def other_owner(cipher: Cipher, one: Envelope, other: Envelope) -> str:
    """Which of the tenant and the subject differs, if either does."""
    if one.tenant != other.tenant:
        return "tenant"
    return "" if cipher.is_same_subject(one.subject, other.subject) else "subject"


def member(subject: str, row_id: str) -> dict[PartKey, bytes]:
    """The part that lists a handoff or an obituary; nothing if it has no subject."""
    return {(subject, stored.MEMBER_PART + row_id): b""} if subject else {}


class Holding(NamedTuple):
    """Says that a handoff has staged or sent one of another subject, and so has had its state.

    It is listed in the subject's index, and under the holder too, whose pruning clears the index.
    """

    subject: str
    holder: str
    child: str
    channel: str

    @classmethod
    def in_index(cls, subject: str, name: str) -> Self:
        return cls(subject, *name.split(":", 3)[1:])

    @classmethod
    def under_holder(cls, holder: str, name: str) -> Self:
        _, subject, child, channel = name.split(":", 3)
        return cls(subject, holder, child, channel)

    def listed(self) -> dict[PartKey, bytes]:
        return {(self.subject, stored.HOLDER_PART + ":".join(self[1:])): b""}

    def parts(self) -> dict[PartKey, bytes]:
        name = stored.HOLDS_PART + ":".join([self.subject, self.child, self.channel])
        return self.listed() | {(self.holder, name): b"", (self.holder, stored.HOLDS_MARK): b""}


def holdings(holder: Envelope, staged: Iterable[Envelope]) -> dict[PartKey, bytes]:
    """The parts by which an erase finds the sends that a handoff has staged for other subjects."""
    others = (one for one in staged if one.subject not in ("", holder.subject))
    held = (Holding(one.subject, holder.id, one.id, one.channel) for one in others)
    return {key: b"" for holding in held for key in holding.parts()}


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
    ended = _cancelled(old.kind, envelope, now, old)
    if isinstance(old, Execution):
        ended = ended.changed(has_waited=old.has_waited)
    return [*puts, *nudges(old, ended)]


def tombstone_for(bare: Envelope) -> Put:
    """Takes the key of a send that has not been made."""
    return put(None, _cancelled(Kind.DELIVERY, bare, bare.sent_at, None))


def _cancelled(kind: Kind, envelope: Envelope, now: int, old: Record | None) -> Record:
    token, reason = new_token(), Reason.CANCELLED
    if kind is not Kind.DELIVERY:
        return Execution(
            kind, envelope, ExecutionStatus.CANCELLED, now, token, reason=reason, detail=ERASED
        )
    delivery = Delivery(
        envelope, DeliveryStatus.CANCELLED, now, token, reason=reason, detail=ERASED
    )
    return delivery.changed(retention=old.retention) if isinstance(old, Delivery) else delivery
