"""The envelope: everything about a handoff but its state, and all that crosses the broker."""

from collections.abc import Mapping, Sequence
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import cbor2

from handoff_mq.model import cbor, wire
from handoff_mq.model.durations import describe
from handoff_mq.model.names import CHANNEL_NAME, HANDOFF_ID, SERVICE_NAME

TRAIL_LENGTH = 12

HeaderValue = str | int | float | bool | bytes | None
NOTHING: Mapping[str, Any] = MappingProxyType({})


class Checkpoint(NamedTuple):
    """A reference to an immutable encoded state."""

    sha256: bytes
    size: int
    version: int
    signature: bytes = b""
    """Unused for a sent state, which its envelope's signature covers."""


NO_STATE = Checkpoint(b"", 0, 0)
"""What a publisher's envelope refers to until the function has returned."""


class _Fields(NamedTuple):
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
    headers: Mapping[str, HeaderValue] = NOTHING
    trace: Mapping[str, str] = NOTHING
    sender: str = ""
    """The sending service, if it puts a copy of the state in a transit store."""
    signature: bytes = b""
    unknown: Mapping[str, Any] = NOTHING
    """The fields of later releases, which the signature covers too."""


class Envelope(_Fields):
    """It keeps its encoding, which passes through several records unchanged."""

    _encoded = b""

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
            "format": wire.FORMAT,
            "id": self.id,
            "channel": self.channel,
            "key": self.key,
            "checkpoint": list(self.checkpoint[:3]),
            "sent_at": self.sent_at,
        }
        if self.deadline is not None:
            fields["deadline"] = self.deadline
        if any(optional := self[6:-1]):
            fields.update(compress(zip(_OPTIONAL, optional, strict=True), optional))
        if self.unknown:
            fields.update(self.unknown)
        return fields

    @classmethod
    def from_map(cls, fields: dict[str, Any]) -> Self:
        """Read what `to_map` wrote."""
        known = fields.copy()
        del known["format"]
        if not known.keys() <= _TYPES.keys():
            known["unknown"] = {
                name: known.pop(name) for name in fields.keys() - {"format", *_TYPES}
            }
        known["checkpoint"] = Checkpoint(*known["checkpoint"])
        return cls(**known)

    @classmethod
    def from_wire(cls, item: Any) -> Self:
        """Raises `Refused`."""
        wire.check_fields(item, "envelope", _TYPES, _REQUIRED)
        wire.check_reference(item["checkpoint"])
        envelope = cls.from_map(item)
        wire.require(
            HANDOFF_ID.fullmatch(envelope.id)
            and CHANNEL_NAME.fullmatch(envelope.channel)
            and (not envelope.sender or SERVICE_NAME.fullmatch(envelope.sender)),
            "the envelope's id, channel or sender is malformed",
        )
        return envelope

    def encode(self) -> bytes:
        if not self._encoded:
            self._encoded = cbor2.dumps(self.to_map())
        return self._encoded

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        envelope = cls.from_map(cbor.loads_own(encoded))
        envelope._encoded = encoded
        return envelope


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
    "sender": str,
    "signature": bytes,
}
_REQUIRED, _OPTIONAL = Envelope._fields[:5], Envelope._fields[6:-1]
