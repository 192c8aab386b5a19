"""Dead letters for bytes that belong to no handoff, so that nothing is ever just dropped."""

import hashlib

from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.names import derive_id, new_token
from handoff_mq.records.status import DeliveryStatus, Reason


def quarantined(envelope: Envelope, now: int, reason: Reason, detail: str, *owner: str) -> Delivery:
    """Its id comes from what it holds, so that the same bytes twice make one dead letter."""
    own_id = _quarantine_id(envelope.channel, envelope.key, envelope.checkpoint.sha256, *owner)
    held = Delivery(
        envelope._replace(id=own_id), DeliveryStatus.PENDING, now, new_token(), is_quarantined=True
    )
    return held.dead(now, reason, detail)


def raw_envelope(channel: str, key: str, data: bytes, now: int) -> Envelope:
    """Stands for bytes that are not a state. Version 0 marks them as such."""
    return Envelope("", channel, key, PayloadRef(hashlib.sha256(data).digest(), len(data), 0), now)


def id_for_bytes(channel: str, key: str, data: bytes) -> str:
    return _quarantine_id(channel, key, hashlib.sha256(data).digest())


def _quarantine_id(channel: str, key: str, sha256: bytes, *owner: str) -> str:
    return derive_id("", channel, key, sha256.hex(), *owner)
