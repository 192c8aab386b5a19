"""A handoff that is encoded and checked, and ready to be written."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self, TypedDict

from handoff_mq.errors import ConfigError, TooLarge
from handoff_mq.outbox.route import Route
from handoff_mq.payloads.chunks import CHUNKED_FROM, NO_LISTING, Listing
from handoff_mq.payloads.packed import Packed, Role
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records import durations, labels, subjects
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import Duration
from handoff_mq.records.envelope import TRAIL_LENGTH, Envelope, HeaderValue, PayloadRef
from handoff_mq.records.names import Key, check_key, derive_id, is_huge_int, new_token, shown
from handoff_mq.records.quarantine import quarantined
from handoff_mq.records.records import CHILD, to_row
from handoff_mq.records.rows import ABSENT, Change, Put
from handoff_mq.records.status import DeliveryStatus, Place, Reason
from handoff_mq.settings import DEFAULT_RETENTION_MS, Settings
from handoff_mq.state.forms import SCALARS
from handoff_mq.telemetry import tracing
from handoff_mq.telemetry.metrics import NEAR_LIMIT
from handoff_mq.waits.rules.cancelling import is_placeholder

log = logging.getLogger("handoff_mq")

Headers = Mapping[str, HeaderValue]

_SIGNATURE_FIELD_BYTES = 44


class AskOptions(TypedDict, total=False):
    """The options that an ask shares with a send. `Destination.send` describes them."""

    ttl: Duration | None
    headers: Headers | None
    new_chain: bool
    tenant: Key | None
    subject: Key | None


class SendOptions(AskOptions, total=False):
    """The options of a send, as its caller gives them."""

    deadline: datetime | None
    delay: Duration | None
    keep_first: bool


class Options(NamedTuple):
    """The options of a send, checked."""

    ttl_ms: int | None = None
    deadline: int | None = None
    delay_ms: int = 0
    headers: Headers | None = None
    keep_first: bool = False
    new_chain: bool = False
    tenant: str = ""
    subject: str = ""
    """Its plain hash."""
    order: str = ""
    """Set by `ordered`."""

    @staticmethod
    def parse(given: Mapping[str, Any], call: str, allowed: Any = SendOptions) -> "Options":
        """Checks the keywords that were given to `call`, which takes those of `allowed`."""
        if not given:
            return _DEFAULTS
        if unknown := given.keys() - allowed.__optional_keys__:
            raise TypeError(f"{call}() got an unexpected keyword argument {min(unknown)!r}")
        ttl, deadline, delay = given.get("ttl"), given.get("deadline"), given.get("delay")
        headers, tenant, subject = given.get("headers"), given.get("tenant"), given.get("subject")
        if ttl is not None and deadline is not None:
            raise ConfigError("pass ttl or deadline, not both")
        return Options(
            None if ttl is None else durations.to_ms(ttl, "ttl"),
            None if deadline is None else max(durations.from_datetime(deadline, "deadline"), 0),
            0 if delay is None else durations.to_ms(delay, "delay"),
            None if headers is None else _checked(headers),
            given.get("keep_first", False),
            given.get("new_chain", False),
            "" if tenant is None else check_key(tenant, "tenant"),
            "" if subject is None else subjects.hash_of(subject),
        )

    def stored_subject(self, cipher: Cipher, inherited: str) -> str:
        return cipher.keyed_subject(self.subject) or inherited

    def ordered(self, route: Route, state: object) -> "Options":
        """With the state's order key, of which only a hash is kept. None stands for no key."""
        if route.order_by is None or (key := route.order_by(state)) is None:
            return self
        parts: tuple[Any, ...] = key if isinstance(key, tuple) else (key,)
        texts = ["" if part in ("", None) else check_key(part, "key of order_by") for part in parts]
        return self._replace(order=derive_id("", *texts))


_DEFAULTS = Options()


def _checked(headers: Headers) -> Headers:
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        if type(name) is not str or type(value) not in SCALARS:
            raise ConfigError(
                "headers map text to text, numbers, booleans, bytes or None, "
                f"not {type(name).__name__} to {type(value).__name__}"
            )
        if is_huge_int(value):
            raise ConfigError(f"the header {shown(name)} is {shown(value)}; send it as bytes")
    return dict(headers)


class Outgoing(NamedTuple):
    """A send that is ready to be written, at once or with a completion."""

    envelope: Envelope
    packed: Packed
    due_at: int
    sink: bool
    keep_first: bool

    def delivery(self, now: int, settings: Settings, signer: Signer) -> Delivery:
        """A staged send counts as sent when it is released. Its deadline does not move."""
        envelope, max_hops = self.envelope, settings.max_hops
        due_at = self.due_at if self.due_at > now else now
        if envelope.sent_at != now or due_at > now:
            envelope = envelope._replace(sent_at=now, delay=due_at - now)
        if signer.has_keys or envelope.signature:
            envelope = signer.sign(envelope)
        delivery = Delivery(envelope, DeliveryStatus.PENDING, due_at, new_token(), sink=self.sink)
        if settings.retention_ms > DEFAULT_RETENTION_MS:
            delivery = delivery.changed(retention=settings.retention_ms)
        if envelope.hops <= max_hops:
            return delivery.placed(Place.JOINING, now) if envelope.order else delivery
        chain = " -> ".join([*envelope.trail, envelope.channel])
        detail = f"hop {envelope.hops} is past max_hops={max_hops}; the chain ends: {chain}"
        return delivery.dead(now, Reason.HOP_LIMIT, detail)

    def conflict(self, now: int, difference: str = "state, tenant or subject") -> Delivery:
        """The dead letter that keeps this state, because its key already names another send."""
        detail = f"the key already names {self.envelope.id}, which has a different {difference}"
        owner = filter(None, (self.envelope.tenant, self.envelope.subject))
        return quarantined(self.envelope, now, Reason.KEY_CONFLICT, detail, *owner)

    def change(self, delivery: Delivery) -> Change:
        """The write of a new delivery, with its state, its labels and the link from its parent."""
        envelope = delivery.envelope
        parts = self.packed.parts(envelope.id, Role.SENT) | labels.parts(envelope)
        if envelope.parent:
            parts[envelope.parent, CHILD + envelope.id] = b""
        if envelope.subject:
            parts |= subjects.member(envelope.subject, envelope.id)
        change = Change((Put(to_row(delivery), ABSENT),), parts)
        if self.packed.listing.pool:
            return change.plus(self.packed.pool_upkeep(envelope.subject, envelope.sent_at))
        return change

    def difference(self, other: Envelope) -> str:
        """What makes it another send, if anything. The other may be from before a rotation."""
        stored_hash, packed = other.checkpoint.sha256, self.packed
        is_same_state = stored_hash == self.envelope.checkpoint.sha256 or (
            packed.digest and packed.cipher.is_hash_of(stored_hash, packed.digest)
        )
        return (
            subjects.other_owner(packed.cipher, self.envelope, other) if is_same_state else "state"
        )

    def conflict_with(self, first: Delivery) -> str:
        """The difference that refuses it. A key that was cancelled beforehand names no send."""
        return "" if self.keep_first or is_placeholder(first) else self.difference(first.envelope)

    def to_list(self) -> list[Any]:
        """The form in which a journal entry holds it."""
        envelope, head, chunks = self.envelope.to_map(), self.packed.head, self.packed.chunks
        return [envelope, head, chunks, self.due_at, self.sink, self.keep_first]

    @classmethod
    def from_list(cls, fields: list[Any], cipher: Cipher) -> Self:
        envelope_map, head, chunks, due_at, sink, keep_first = fields
        envelope = Envelope.from_map(envelope_map)
        listing = Listing.read(head) if envelope.checkpoint.size >= CHUNKED_FROM else NO_LISTING
        packed = Packed(envelope.checkpoint, head, chunks, cipher, listing=listing)
        return cls(envelope, packed, due_at, sink, keep_first)


def address(
    route: Route, key: str, checkpoint: PayloadRef, now: int, parent: Envelope | None, id_: str = ""
) -> Envelope:
    envelope = Envelope(id_ or derive_id(route.name, key), route.name, key, checkpoint, now)
    if parent is None:
        return envelope
    trail = (*parent.trail, parent.channel)[-TRAIL_LENGTH:]
    return envelope._replace(
        parent=parent.id,
        root=parent.root or parent.parent or "",
        hops=parent.hops + 1,
        trail=trail,
        trace=parent.trace,
        tenant=parent.tenant,
        subject=parent.subject,
    )


def message_size(unsigned: Envelope, settings: Settings) -> int:
    """Of a broker message that holds only this envelope, once that is signed."""
    return len(unsigned.encode()) + 1 + _SIGNATURE_FIELD_BYTES * bool(settings.signing_keys)


def with_options(
    settings: Settings, route: Route, envelope: Envelope, packed: Packed, options: Options
) -> tuple[Outgoing, int]:
    """Fix the deadline, counting from `envelope.sent_at`. Also returns the message's size."""
    now, deadline = envelope.sent_at, options.deadline
    ttl_ms = route.ttl_ms if options.ttl_ms is None else options.ttl_ms
    if deadline is None and ttl_ms is not None:
        deadline = now + ttl_ms
    if deadline is not None:
        envelope = envelope._replace(deadline=deadline)
        if route.refreshable:
            envelope = envelope._replace(refreshable=True, ttl=max(deadline - now, 0))
        elif options.delay_ms and options.delay_ms >= (left := deadline - now - route.margin_ms):
            may_be_a_retry = envelope.parent and options.deadline is not None
            if not may_be_a_retry:  # A handler's send may have been in time at its first attempt.
                raise _too_late(route.name, options.delay_ms, left)
    if options.new_chain:
        envelope = envelope._replace(hops=0, trail=())
    if (trace := tracing.carrier(envelope.trace)) is not envelope.trace:
        envelope = envelope._replace(trace=trace)
    if options.headers:
        envelope = envelope._replace(headers=options.headers)
    if options.tenant:
        envelope = envelope._replace(tenant=options.tenant)
    if options.order:
        envelope = envelope._replace(order=options.order, replaces=route.replaces)
    if options.subject or envelope.subject or packed.cipher.key_id:
        envelope = envelope._replace(
            subject=options.stored_subject(packed.cipher, envelope.subject),
            key_id=packed.cipher.key_id,
        )
    if settings.transit and not route.is_sink:
        envelope = envelope._replace(sender=settings.service)
    try:
        size = message_size(envelope, settings)
    except UnicodeEncodeError:
        raise ConfigError("a header cannot hold a lone surrogate") from None
    limit = settings.max_message_bytes
    if size >= limit * NEAR_LIMIT and tracing.BAGGAGE in envelope.trace:
        log.warning("%s: %s goes without its baggage, for lack of room", route.name, envelope.id)
        envelope = envelope._replace(trace=tracing.without_baggage(envelope.trace))
        size = message_size(envelope, settings)
    if size > limit:
        raise TooLarge("envelope, with its key and headers,", size, limit, "max_message_bytes")
    return Outgoing(
        envelope, packed, now + options.delay_ms, route.is_sink, options.keep_first
    ), size


def _too_late(channel: str, delay_ms: int, left_ms: int) -> ConfigError:
    delay, left = map(durations.describe, (delay_ms, max(left_ms, 0)))
    return ConfigError(
        f"this send to {channel!r} would expire unhandled: its delay is {delay}, and it must start "
        f"within {left}; pass a ttl or deadline that includes the delay"
    )
