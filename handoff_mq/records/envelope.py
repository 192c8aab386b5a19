"""The envelope: everything about a handoff but its state, and all that crosses the broker."""

from collections.abc import Mapping, Sequence
from itertools import compress
from operator import attrgetter, itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import cbor2

from handoff_mq.records import cbor, stored, wire
from handoff_mq.records.names import CHANNEL_NAME, HANDOFF_ID, SERVICE_NAME
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.wire import ArrayLayout

TRAIL_LENGTH = 12

HeaderValue = str | int | float | bool | bytes | None
NOTHING: Mapping[str, Any] = MappingProxyType({})


class PayloadRef(NamedTuple):
    """A reference to an immutable encoded state."""

    sha256: bytes
    size: int
    version: int
    signature: bytes = b""
    """Unused for a sent state, which its envelope's signature covers."""


NO_STATE = PayloadRef(b"", 0, 0)
"""What a publisher's envelope refers to until the function has returned."""

REFERENCE = ArrayLayout(PayloadRef, stored.REFERENCE)
_VERSION = stored.REFERENCE.index("version")
_FENCE = 10**9


class _Fields(NamedTuple):
    """The fields of `Envelope`, apart because a named tuple itself cannot hold a cache."""

    id: str
    channel: str
    key: str
    checkpoint: PayloadRef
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
    is_asked: bool = False
    """Its parent waits for it, and is nudged when it ends."""
    order: str = ""
    """A hash of its order key."""
    replaces: bool = False
    """It cancels the unfinished handoffs of that key."""
    holds: Sequence[str] = ()
    """The lines whose heads have asked it, directly or through others, and wait for it."""
    tenant: str = ""
    subject: str = ""
    """A hash of the person whose data it is."""
    key_id: bytes = b""
    """Names the data key of its state. Everything else of the handoff must be encrypted too."""
    is_fenced: bool = False
    """Version 0.2.0 added `_FENCE` to its schema version, and its signature covers that."""
    requests: Mapping[str, Any] = NOTHING
    """Signals and a cancel for the receiving service. Such an envelope is no send."""
    signature: bytes = b""
    root: str = ""
    """Its first ancestor, if that is not its parent."""
    unknown: Mapping[str, Any] = NOTHING
    """The fields of later releases, which the signature covers too."""


class Envelope(_Fields):
    """It keeps its encoding, which passes through several records unchanged."""

    _encoded = b""

    @property
    def purpose(self) -> str:
        return stored.ENVELOPE_PURPOSE

    @property
    def expires_at(self) -> int | None:
        """When the handoff dies if it is still waiting somewhere."""
        return None if self.refreshable else self.deadline

    def is_expired(self, now: int) -> bool:
        return self.deadline is not None and now >= self.deadline and not self.refreshable

    def to_map(self) -> dict[str, Any]:
        """The wire form. Optional fields are left out when they say nothing."""
        fields: dict[str, Any] = {
            stored.FORMAT_KEY: wire.FORMAT,
            "id": self.id,
            "channel": self.channel,
            "key": self.key,
            "checkpoint": REFERENCE.write(self.checkpoint),
            "sent_at": self.sent_at,
        }
        if self[_FIRST_OPTIONAL:] != _DEFAULTS:
            fields["checkpoint"][_VERSION] += _FENCE * self.is_fenced
            if self.deadline is not None:  # 0 is a deadline too
                fields["deadline"] = self.deadline
            optional = _optional_values(self)
            fields.update(compress(zip(stored.ENVELOPE_OPTIONAL, optional, strict=True), optional))
            fields.update(self.unknown)
        return fields

    @classmethod
    def from_map(cls, fields: dict[str, Any]) -> Self:
        """Read what `to_map` wrote."""
        _, id_, channel, key, reference, sent_at = _required_values(fields)
        optional = _DEFAULTS
        if len(fields) > len(_REQUIRED):
            if fields.get("fenced"):
                reference = [*reference]
                reference[_VERSION] -= _FENCE
            unknown = {key: fields[key] for key in fields if key not in _KNOWN}
            optional = *map(fields.get, _OPTIONAL_KEYS, _DEFAULTS), unknown or NOTHING
        required = id_, channel, key, REFERENCE.read(reference), sent_at
        return tuple.__new__(cls, required + optional)

    @classmethod
    def from_wire(cls, item: Any) -> Self:
        """Raises `Refused`."""
        wire.check_fields(item, "envelope", _TYPES, stored.ENVELOPE_REQUIRED)
        wire.check_reference(item["checkpoint"])
        envelope = cls.from_map(item)
        wire.require(
            HANDOFF_ID.fullmatch(envelope.id)
            and CHANNEL_NAME.fullmatch(envelope.channel)
            and (not envelope.sender or SERVICE_NAME.fullmatch(envelope.sender)),
            "the envelope's id, channel or sender is malformed",
        )
        if envelope.subject or envelope.is_fenced:
            is_sound = not envelope.subject or HANDOFF_ID.fullmatch(envelope.subject)
            problem = "the envelope's subject or version is malformed"
            wire.require(is_sound and envelope.checkpoint.version >= 0, problem)
        return envelope

    def encode(self) -> bytes:
        if not self._encoded:
            self._encoded = cbor2.dumps(self.to_map())
        return self._encoded

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """Raises `Refused`."""
        try:
            envelope = cls.from_map(cbor.loads_own(encoded))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"the stored envelope is damaged: {error!r}"
            raise Refused(Reason.UNDECODABLE, problem) from error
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
    "root": str,
    "hops": int,
    "trail": list,
    "headers": dict,
    "trace": dict,
    "sender": str,
    "asked": bool,
    "order": str,
    "replaces": bool,
    "holds": list,
    "tenant": str,
    "subject": str,
    "encrypted": bytes,
    "fenced": bool,
    "requests": dict,
    "signature": bytes,
}
_REQUIRED = (stored.FORMAT_KEY, *stored.ENVELOPE_REQUIRED)
_KNOWN = {*_REQUIRED, *stored.ENVELOPE_OPTIONAL}
_FIRST_OPTIONAL = len(stored.ENVELOPE_REQUIRED)
_KEY_OF = {name: key for key, name in stored.ENVELOPE_OPTIONAL.items()}
_OPTIONAL_KEYS = [_KEY_OF[name] for name in Envelope._fields[_FIRST_OPTIONAL:-1]]
_DEFAULTS = tuple(Envelope._field_defaults.values())
_required_values = itemgetter(*_REQUIRED)
_optional_values = attrgetter(*stored.ENVELOPE_OPTIONAL.values())
