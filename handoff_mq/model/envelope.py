"""The envelope: everything about a handoff but its state, and all that crosses the broker."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import cbor2

from handoff_mq.model import cbor
from handoff_mq.model.durations import LAST_MOMENT, describe
from handoff_mq.model.names import CHANNEL_NAME, HANDOFF_ID
from handoff_mq.model.status import Reason, Refused

FORMAT = 1
TRAIL_LENGTH = 12

HeaderValue = str | int | float | bool | bytes | None
_EMPTY: Mapping[str, Any] = MappingProxyType({})


class Checkpoint(NamedTuple):
    """A reference to an immutable encoded state."""

    sha256: bytes
    size: int
    version: int


NO_STATE = Checkpoint(b"", 0, 0)
"""What a publisher's envelope refers to until the function has returned."""


class Envelope(NamedTuple):
    id: str
    channel: str
    key: str
    checkpoint: Checkpoint
    sent_at: int
    deadline: int | None = None
    generation: int = 0
    refreshable: bool = False
    ttl: int = 0
    """How long a refreshed state stays fresh."""
    delay: int = 0
    """How long after `sent_at` it was first due."""
    parent: str | None = None
    hops: int = 0
    trail: Sequence[str] = ()
    """The last channels of the chain that led here, oldest first."""
    headers: Mapping[str, HeaderValue] = _EMPTY
    trace: Mapping[str, str] = _EMPTY

    @property
    def expires_at(self) -> int | None:
        """When the handoff dies if it is still waiting somewhere."""
        return None if self.refreshable else self.deadline

    def is_expired(self, now: int) -> bool:
        return self.expires_at is not None and now >= self.expires_at

    def staleness(self, now: int, margin: int = 0) -> str | None:
        """Why it is too late to act, or None while it is not."""
        if self.deadline is None or now + margin < self.deadline:
            return None
        if now >= self.deadline:
            return f"the deadline passed {describe(now - self.deadline)} ago"
        return f"{describe(self.deadline - now)} left, less than the margin of {describe(margin)}"

    def to_map(self) -> dict[str, Any]:
        """The wire form. Optional fields are left out when they say nothing."""
        fields: dict[str, Any] = {
            "format": FORMAT,
            "id": self.id,
            "channel": self.channel,
            "key": self.key,
            "checkpoint": list(self.checkpoint),
            "sent_at": self.sent_at,
        }
        if self.deadline is not None:
            fields["deadline"] = self.deadline
        for name, value in zip(self._fields[6:], self[6:], strict=True):
            if value:
                fields[name] = value
        return fields

    @classmethod
    def from_map(cls, fields: dict[str, Any]) -> Self:
        """Read what `to_map` wrote. Fields added by later releases are passed over."""
        known = {name: value for name, value in fields.items() if name in _TYPES}
        known["checkpoint"] = Checkpoint(*known["checkpoint"])
        return cls(**known)

    def encode(self) -> bytes:
        return cbor2.dumps(self.to_map())


_TYPES: dict[str, type] = {
    "id": str,
    "channel": str,
    "key": str,
    "checkpoint": list,
    "sent_at": int,
    "deadline": int,
    "generation": int,
    "refreshable": bool,
    "ttl": int,
    "delay": int,
    "parent": str,
    "hops": int,
    "trail": list,
    "headers": dict,
    "trace": dict,
}
_REQUIRED = frozenset(Envelope._fields[:5])


def encode_message(encoded_envelopes: Sequence[bytes]) -> bytes:
    """A broker message: a CBOR array of envelopes."""
    count = len(encoded_envelopes)
    head = bytes([0x80 + count]) if count < 24 else b"\x99" + count.to_bytes(2)
    return head + b"".join(encoded_envelopes)


def decode_message(body: bytes) -> tuple[list[Envelope], Refused | None]:
    """The envelopes in a broker message, and what is wrong with the rest of it, if anything."""
    try:
        items = cbor.loads(body)
    except Refused as refusal:
        return [], refusal
    if type(items) is not list or not items:
        return [], Refused(Reason.UNDECODABLE, "the message is not an array of envelopes")
    envelopes, fault = [], None
    for item in items:
        if problem := _problem(item):
            fault = Refused(Reason.UNDECODABLE, problem)
        else:
            envelopes.append(Envelope.from_map(item))
    return envelopes, fault


def _problem(item: Any) -> str | None:
    if type(item) is not dict or type(item.get("format")) is not int:
        return "the message holds something that is not an envelope"
    if item["format"] != FORMAT:
        return f"the envelope is not in format {FORMAT}; a newer release may read it"
    if not item.keys() >= _REQUIRED:
        return f"the envelope lacks {', '.join(sorted(_REQUIRED - item.keys()))}"
    for name in item.keys() & _TYPES.keys():
        expected, value = _TYPES[name], item[name]
        if type(item[name]) is not expected or (expected is int and not 0 <= value <= LAST_MOMENT):
            return f"the envelope's {name} is not a valid {expected.__name__}"
    if not (HANDOFF_ID.fullmatch(item["id"]) and CHANNEL_NAME.fullmatch(item["channel"])):
        return "the envelope's id or channel is malformed"
    reference = item["checkpoint"]
    if [type(part) for part in reference] != [bytes, int, int] or not (
        len(reference[0]) == 32 and 0 <= reference[1] < 2**53 and 0 < reference[2] < 2**31
    ):
        return "the envelope's checkpoint reference is malformed"
    return None
