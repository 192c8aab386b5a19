"""Stores what the broker delivers. Once a message is in here it may be acknowledged."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.inbox import rules as acceptance
from handoff_mq.payloads.quarantine import Quarantine
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.status import Refused
from handoff_mq.remote.imports import Importer
from handoff_mq.remote.rules.acceptance import is_foreign
from handoff_mq.settings import Settings
from handoff_mq.store.repository import Repository
from handoff_mq.telemetry.metrics import Count
from handoff_mq.worker.dispatcher import Dispatcher


@dataclass(eq=False)
class Inbox:
    """Turns envelopes into executions. A duplicate changes nothing, and a bad one is kept."""

    _repository: Repository
    _settings: Settings
    _quarantine: Quarantine
    _importer: Importer
    _dispatcher: Dispatcher | None

    async def receive(self, channel: str, body: bytes) -> int:
        """Stores the envelopes of one message, and returns how many it held."""
        waiting = envelopes = await self._quarantine.readable(channel, body, Envelope.from_wire)
        while waiting:
            waiting = await self._accept(channel, waiting)
        self._repository.metrics.count(Count.CONSUMED, channel, len(envelopes))
        return len(envelopes)

    async def _accept(self, channel: str, envelopes: Sequence[Envelope]) -> list[Envelope]:
        """Stores them in one batch. Returns those that lost a race, and must be tried again."""
        repository, retention = self._repository, self._settings.retention_ms
        found = await repository.read_all([envelope.id for envelope in envelopes], ENDLESS)
        if self._dispatcher:
            new = [records for records in found if records.consumer is None]
            await self._dispatcher.make_room(channel, len(new))
        now = await repository.now(ENDLESS)
        ours, changes, foreign, refused = [], [], [], []
        with self._dispatcher.arrivals(now) if self._dispatcher else nullcontext() as arrivals:
            start = arrivals.claim if arrivals else lambda execution: execution
            for envelope, records in zip(envelopes, found, strict=True):
                if envelope.sender and is_foreign(envelope, records, self._settings.service):
                    foreign.append((envelope, records))
                    continue
                try:
                    self._quarantine.require_genuine(envelope, records)
                    if change := acceptance.accept(envelope, records, now, retention, start):
                        ours.append(envelope)
                        changes.append(change)
                except Refused as refusal:
                    refused.append((envelope, refusal))
            if arrivals:
                arrivals.preload()
            applied = await repository.write_all(changes, ENDLESS)
            if arrivals:
                arrivals.start(compress(changes, applied))
        for envelope, why in refused:
            await self._quarantine.keep_envelope(envelope, why)
        again = [envelope for envelope, done in zip(ours, applied, strict=True) if not done]
        return again + await self._importer.accept(foreign) if foreign else again
