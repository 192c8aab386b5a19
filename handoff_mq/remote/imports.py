"""Accepts envelopes from services with stores of their own, and copies their states to ours."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from handoff_mq.concurrency.clock import BEAT
from handoff_mq.concurrency.retries import ENDLESS, StatementTimeout
from handoff_mq.errors import MissingKey
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads import keyring
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.quarantine import Quarantine
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.quarantine import id_for_bytes
from handoff_mq.records.records import Records, erasure
from handoff_mq.records.rows import Change
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.subjects import member
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.forwarding import RequestTaker
from handoff_mq.remote.rules.acceptance import (
    accept_known,
    accept_new,
    report,
    require_admissible,
)
from handoff_mq.remote.rules.receipt import MISSING, REFUSED, Receipt
from handoff_mq.remote.transit.port import batches
from handoff_mq.settings import Settings, redact
from handoff_mq.store.repository import Repository

log = logging.getLogger("handoff_mq")

_MISSES = 4
"""A lost copy is sent again. If it is missed this often, and for a `BEAT`, we conclude that the two
services use different transits."""
_REMEMBERED_MISSES = 1000


@dataclass(eq=False)
class Importer:
    """Copies a state into our store in the same write that accepts its envelope."""

    _repository: Repository
    _settings: Settings
    _payloads: Payloads
    _quarantine: Quarantine
    _copies: Copies

    def __post_init__(self) -> None:
        self._requests = RequestTaker(
            self._repository, self._payloads, self._copies, self._settings.retention_ms
        )
        self._rows = Direct(self._repository, ENDLESS).rows
        self._memory = asyncio.Semaphore(2)
        self._misses: dict[str, tuple[int, int]] = {}

    async def accept(self, foreign: Sequence[tuple[Envelope, Records]]) -> list[Envelope]:
        """Accept or decline each envelope, and queue a receipt for its sender.

        Returns those whose records another process changed meanwhile, for the caller to try again.
        """
        retention, max_bytes = self._settings.retention_ms, self._settings.max_state_bytes
        now = await self._repository.now(ENDLESS)
        known, new, cipher = [], [], self._payloads.cipher
        for envelope, records in foreign:
            try:
                self._payloads.signer.verify(envelope)
                if envelope.requests:
                    known.append((envelope, await self._requests.take(envelope, records)))
                elif records.delivery:
                    write = accept_known(envelope, records, now, retention, cipher)
                    known.append((envelope, write))
                else:
                    require_admissible(envelope, now, retention, max_bytes)
                    await keyring.require(self._rows, self._payloads, envelope.key_id, signs=False)
                    new.append(envelope)
            except MissingKey as lack:  # Its sender tries again, until we are given the key.
                log.error("%s: %s cannot be accepted: %s", envelope.channel, envelope.id, lack)
                waiting = Refused(Reason.CHECKPOINT_MISSING, f"at its receiver, {lack}")
                known.append((envelope, _declined(envelope, MISSING, waiting, now)))
            except Refused as refusal:
                if refusal.reason is not Reason.EXPIRED:  # an expiry is kept by the sender alone
                    await self._quarantine.keep_envelope(envelope, refusal)
                known.append((envelope, _declined(envelope, REFUSED, refusal, now)))
        again = await self._write(known)
        for batch in batches(new, lambda envelope: envelope.checkpoint.size):
            async with self._memory:
                again += await self._import(batch)
        return again

    async def _import(self, envelopes: list[Envelope]) -> list[Envelope]:
        wanted = [(envelope, envelope.checkpoint) for envelope in envelopes]
        copies = await self._copies.bring_home(Role.SENT, wanted)
        now, writes, arrived = self._repository.clock.now(), [], []
        retention = self._settings.retention_ms
        for envelope, parts in zip(envelopes, copies, strict=True):
            if parts is None:
                refusal = await self._missed(envelope, now)
                writes.append((envelope, _declined(envelope, MISSING, refusal, now)))
            else:
                writes.append((envelope, accept_new(envelope, parts, now, retention)))
                arrived.append(envelope)
                self._repository.metrics.ttl_in_use(envelope)
        try:
            again = await self._write(writes)
        except StatementTimeout as error:
            if len(envelopes) > 1:  # Find out which state is too large to write in time.
                return [again for one in envelopes for again in await self._import([one])]
            [envelope], refusal = envelopes, Refused(Reason.OVERSIZE, f"at its receiver, {error}")
            await self._quarantine.keep_envelope(envelope, refusal)
            return await self._write([(envelope, _declined(envelope, REFUSED, refusal, now))])
        await self._release_from_quarantine(arrived)
        return again

    async def _write(self, writes: list[tuple[Envelope, Change]]) -> list[Envelope]:
        applied = await self._repository.write_all([change for _, change in writes], ENDLESS)
        return [envelope for (envelope, _), done in zip(writes, applied, strict=True) if not done]

    async def _missed(self, envelope: Envelope, now: int) -> Refused:
        if len(self._misses) > _REMEMBERED_MISSES:
            del self._misses[next(iter(self._misses))]
        since, count = self._misses.get(envelope.id, (now, 0))
        self._misses[envelope.id] = since, count + 1
        detail = f"the state from {envelope.sender} "
        if not self._copies.has_transit:
            detail += "is in a transit store, and its receiver has no transit= (HANDOFF_MQ_TRANSIT)"
        else:
            detail += f"is not in its receiver's transit, {redact(self._settings.transit)}"
        if self._copies.has_transit and (count + 1 < _MISSES or now - since < 1000 * BEAT):
            log.warning("%s: %s: %s; asking for it again", envelope.channel, envelope.id, detail)
            return Refused(Reason.CHECKPOINT_MISSING, detail)
        detail += "; give both services the same transit, and it will arrive by itself"
        log.error("%s: %s: %s", envelope.channel, envelope.id, detail)
        refusal = Refused(Reason.CHECKPOINT_MISSING, detail)
        await self._quarantine.keep_envelope(envelope, refusal)
        return refusal

    async def _release_from_quarantine(self, arrived: list[Envelope]) -> None:
        """Remove the dead letters of earlier tries, when these states were not in the transit."""
        repository = self._repository
        ids = [id_for_bytes(e.channel, e.key, e.encode()) for e in arrived]
        found = zip(ids, await repository.read_all(ids, ENDLESS), strict=True)
        erasures = [
            erasure(i, {letter.kind: letter.token})._replace(
                drops=list(member(letter.envelope.subject, i))
            )
            for i, records in found
            if (letter := records.delivery)
        ]
        await repository.write_all(erasures, ENDLESS)


def _declined(envelope: Envelope, status: str, refusal: Refused, now: int) -> Change:
    return Change([report(envelope, now, Receipt.declining(envelope, status, refusal))])
