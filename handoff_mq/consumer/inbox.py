"""Stores what the broker delivers. Once a message is in here it may be acknowledged."""

from collections.abc import Sequence

from handoff_mq.model import acceptance
from handoff_mq.model.envelope import Envelope, decode_message
from handoff_mq.model.rows import Change
from handoff_mq.model.status import Reason, Refused
from handoff_mq.model.strays import raw_envelope, stray
from handoff_mq.runtime import vault
from handoff_mq.runtime.engine import Engine
from handoff_mq.runtime.patience import ENDLESS
from handoff_mq.state.packed import Role
from handoff_mq.state.schema import Encoded
from handoff_mq.transports.port import DEAD, Address


class Inbox:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def receive(self, address: Address, body: bytes) -> int:
        """Returns how many envelopes the message held."""
        envelopes, fault = decode_message(body)
        if fault:
            if len(body) > self._engine.settings.max_message_bytes:
                fault = Refused(Reason.OVERSIZE, f"the message has {len(body):,} bytes")
            await self._keep_stray(address.name, "", body, fault)
        if address == DEAD:
            await self._take_back(envelopes)
        else:
            await self._accept(envelopes)
        return len(envelopes)

    async def _accept(self, envelopes: Sequence[Envelope]) -> None:
        ledger, retention = self._engine.ledger(), self._engine.settings.retention_ms
        while envelopes:
            found = await ledger.read_all([envelope.id for envelope in envelopes], ENDLESS)
            now = await ledger.now(ENDLESS)
            writes: list[tuple[Envelope, Change]] = []
            for envelope, records in zip(envelopes, found, strict=True):
                try:
                    if change := acceptance.accept(envelope, records, now, retention):
                        writes.append((envelope, change))
                except Refused as refusal:
                    await self._keep_stray(
                        envelope.channel, envelope.key, envelope.encode(), refusal
                    )
            applied = await ledger.write_all([change for _, change in writes], ENDLESS)
            envelopes = [e for (e, _), done in zip(writes, applied, strict=True) if not done]

    async def _take_back(self, envelopes: Sequence[Envelope]) -> None:
        ledger = self._engine.ledger()
        found = await ledger.read_all([envelope.id for envelope in envelopes], ENDLESS)
        now = await ledger.now(ENDLESS)
        moves = [
            (records.delivery, after)
            for envelope, records in zip(envelopes, found, strict=True)
            if records.delivery and (after := acceptance.take_back(envelope, records, now))
        ]
        # A write that loses a race lost it to an acceptance, an expiry or a new publish.
        await ledger.move_all(moves, ENDLESS)

    async def _keep_stray(self, channel: str, key: str, data: bytes, refusal: Refused) -> None:
        ledger = self._engine.ledger()
        now = await ledger.now(ENDLESS)
        letter = stray(raw_envelope(channel, key, data, now), now, refusal.reason, refusal.detail)
        packed = await vault.split(Encoded(letter.envelope.checkpoint, data))
        await ledger.move(None, letter, ENDLESS, packed.parts(letter.envelope.id, Role.SENT))
