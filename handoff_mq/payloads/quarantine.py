"""Keeps what a broker delivered and we cannot use, as dead letters with their bytes."""

from collections.abc import Callable
from typing import Any, TypeVar

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.rules.signing import digest
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.quarantine import quarantined, raw_envelope
from handoff_mq.records.records import Records
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.subjects import member
from handoff_mq.records.wire import decode_message
from handoff_mq.state.schema import Encoded
from handoff_mq.store.repository import Repository

T = TypeVar("T")


class Quarantine:
    """Lets a bad message be acknowledged without being lost, and without touching any handoff."""

    def __init__(self, repository: Repository, payloads: Payloads, max_message_bytes: int) -> None:
        self._repository = repository
        self._payloads = payloads
        self._max_message_bytes = max_message_bytes

    async def readable(self, channel: str, body: bytes, read: Callable[[Any], T]) -> list[T]:
        """A message's sound items. If it holds anything else, the whole message is kept."""
        items, fault = decode_message(body, read)
        if fault:
            if len(body) > self._max_message_bytes:
                fault = Refused(Reason.OVERSIZE, f"the message has {len(body):,} bytes")
            await self.keep(channel, "", body, fault)
        return items

    async def keep(
        self, channel: str, key: str, data: bytes, refusal: Refused, subject: str = ""
    ) -> None:
        now = await self._repository.now(ENDLESS)
        envelope = raw_envelope(channel, key, data, now)._replace(subject=subject)
        letter = quarantined(envelope, now, refusal.reason, refusal.detail)
        packed = await self._payloads.pack_copy(Encoded(envelope.checkpoint, data))
        parts = packed.parts(letter.envelope.id, Role.SENT) | member(subject, letter.envelope.id)
        await self._repository.move(None, letter, ENDLESS, parts)

    async def keep_envelope(self, envelope: Envelope, refusal: Refused) -> None:
        await self.keep(
            envelope.channel, envelope.key, envelope.encode(), refusal, envelope.subject
        )

    def require_genuine(self, envelope: Envelope, records: Records) -> None:
        """Refuses a forged envelope before it touches any record, so it cannot end the handoff.

        An envelope that is just as its sender stored it goes on. The shim refuses that one, as the
        handoff's own dead letter, which its sender can see.
        """
        try:
            self._payloads.signer.verify(envelope)
        except Refused:
            if records.delivery is None or digest(records.delivery.envelope) != digest(envelope):
                raise
