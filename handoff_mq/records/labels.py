"""The labels by which a handoff can be found: its key, tenant, subject and root.

A label is an empty part of the handoff, whose name the store indexes. So it is written with the
send, and goes when the handoff is erased or pruned. Its name ends in the time of the send, which
sorts the handoffs that share it. A handoff that has none of the four has no label.

A suspended handoff has one more, since its queue is in the order of timeouts and not of age.
"""

from typing import Literal
from urllib.parse import quote

from handoff_mq.records import stored
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.names import HANDOFF_ID
from handoff_mq.records.rows import PartKey

Field = Literal["key", "tenant", "subject", "root"]

_LONGEST = 300
"""An index takes only short names. A longer value is cut, so a reader compares it again."""
_BACKWARDS = str.maketrans("0123456789abcdef", "fedcba9876543210")


def starting(field: Field, value: str) -> str:
    """How the labels begin whose values begin so."""
    return f"{stored.LABEL_PART}{field}:{quote(value, safe='')[:_LONGEST]}"


def equal_to(field: Field, value: str) -> str:
    """How the labels begin that have this value."""
    return f"{starting(field, value)}:"


def suspended_on(channel: str) -> str:
    """How the labels of a channel's suspended handoffs begin."""
    return f"{stored.LABEL_PART}suspended:{channel}:"


def while_suspended(channel: str, sent_at: int, handoff_id: str) -> PartKey:
    """A store gives labels last first, so the digits are reversed to put the oldest there."""
    return handoff_id, suspended_on(channel) + f"{sent_at:015}{handoff_id}".translate(_BACKWARDS)


def parts(envelope: Envelope) -> dict[PartKey, bytes]:
    """A key that begins with an id is one that we made up, and nobody would search for."""
    key = "" if HANDOFF_ID.match(envelope.key) else envelope.key
    if not (key or envelope.tenant or envelope.subject or envelope.parent):
        return {}
    values: dict[Field, str | None] = {
        "key": key,
        "tenant": envelope.tenant,
        "subject": envelope.subject,
        "root": envelope.root or envelope.parent,
    }
    return {
        (envelope.id, f"{equal_to(field, value)}{envelope.sent_at:015}"): b""
        for field, value in values.items()
        if value
    }
